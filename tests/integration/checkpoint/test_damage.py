"""Damaged files in a run folder are found, and cost no more than the steps since the checkpoint before."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support.damage import DAMAGES, file_contents, names_in, write_zeros, write_zeros_at_start
from support.models import tiny_model
from support.paths import TESTS
from support.project import assert_same_run, configure

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.checkpoint.state import write_tensors
from rollgrove.errors import RanksLost
from rollgrove.learner import driver
from rollgrove.model import weights
from rollgrove.monitor.report.content import run_content
from rollgrove.monitor.report.page import write_report
from rollgrove.monitor.report.reported_run import open_run
from rollgrove.runs import files
from rollgrove.runs.folder import RunFolder
from rollgrove.utils import checksums


@pytest.mark.parametrize("settings", [[], ["algorithm.name=ppo", "model.lora.rank=2"]], ids=["full", "lora and critic"])
def test_damage_to_any_file_resumes_from_the_checkpoint_before(project, monkeypatch, capsys, settings):
    monkeypatch.setattr(driver, "FILE_BYTES", 20_000)
    configure(project, *settings, "checkpoint.every=1")
    project.train("train.steps=4", "output=unbroken")
    newest = project.train().path / "checkpoints/step-000002"
    paths = sorted(newest.iterdir())
    assert {"state.json", "checksums.json", "tensors-0000.safetensors"} <= {path.name for path in paths}
    for path in paths:
        content = path.read_bytes()
        for damage in DAMAGES:
            damage(path)
            assert RunFolder(project.path / "run").latest_checkpoint().step == 1, (path.name, damage)
            path.write_bytes(content)
    assert RunFolder(project.path / "run").latest_checkpoint().step == 2

    write_zeros(newest / "tensors-0000.safetensors")
    damaged = file_contents(newest)
    project.train("train.steps=4")
    assert_same_run(project, "run")
    assert "step-000002 is damaged: tensors-0000.safetensors does not match" in capsys.readouterr().err
    assert [warning["kind"] for warning in project.lines("run/warnings.jsonl")] == ["damage"]
    assert names_in("run/checkpoints") == ["damaged-step-000002", "step-000003", "step-000004"]
    assert file_contents(Path("run/checkpoints/damaged-step-000002")) == damaged


def test_a_restart_after_a_lost_rank_skips_a_damaged_checkpoint(project, monkeypatch):
    configure(project, "train.steps=3", "checkpoint.every=1")
    project.train("output=unbroken")
    train = driver.LearnerDriver.train
    losses = []

    def lose_a_rank(learner):
        newest = Path("run/checkpoints/step-000002")
        if newest.exists() and len(losses) < 2:
            write_zeros(newest / "tensors-0000.safetensors")
            losses.append(newest)
            # New ranks would start with the initial weights. Here the learner is in this process.
            learner._initial_model.model.load_state_dict(tiny_model().state_dict())
            raise RanksLost("injected")

    async def losing_a_rank(self, *arguments):
        lose_a_rank(self)
        return await train(self, *arguments)

    monkeypatch.setattr(driver.LearnerDriver, "train", losing_a_rank)
    project.train()
    assert_same_run(project, "run")
    assert names_in("run/checkpoints")[:2] == ["damaged-2-step-000002", "damaged-step-000002"]


def test_the_checksum_is_of_what_was_meant_to_be_written(tmp_path, monkeypatch):
    tensors = {"b": torch.rand(40, 30).T, "a": torch.tensor(3.0), "c": torch.rand(9).bfloat16()}
    assert checksums.first_mismatch(tmp_path, write_tensors(tmp_path, 0, tensors)) is None
    save_file = weights.save_file

    def faulty_disk(tensors, path, metadata):
        save_file(tensors, path, metadata)
        write_zeros(path)

    monkeypatch.setattr(weights, "save_file", faulty_disk)
    assert "does not match" in checksums.first_mismatch(tmp_path, write_tensors(tmp_path, 1, tensors))


def test_resuming_verifies_only_the_newest_checkpoint_and_only_once(project, monkeypatch):
    project.train("checkpoint.every=1")
    monkeypatch.setattr(checksums, "_CLOCK_RESOLUTION_SECONDS", 0)
    file_digest = checksums.hashlib.file_digest
    read = []
    monkeypatch.setattr(
        checksums.hashlib, "file_digest", lambda file, kind: read.append(file.name) or file_digest(file, kind)
    )
    project.train("train.steps=3")
    assert [name.partition("checkpoints/")[2] for name in read if "tensors-" in name] == [
        "step-000002/tensors-0000.safetensors"
    ]


@pytest.mark.parametrize("name", ["state.json", "tensors-0000.safetensors"])
@pytest.mark.parametrize("damage", DAMAGES[-2:])
def test_a_cut_off_or_missing_file_is_found_in_format_1(tmp_path, name, damage):
    shutil.copytree(TESTS / "stored/49cc34d/sync", tmp_path, dirs_exist_ok=True)
    shutil.copytree(tmp_path / "checkpoints/step-000002", tmp_path / "checkpoints/step-000003")
    assert RunFolder(tmp_path).latest_checkpoint().step == 3
    damage(tmp_path / "checkpoints/step-000003" / name)
    assert RunFolder(tmp_path).latest_checkpoint().step == 2


def test_damaged_logs_and_exports_do_not_block_a_resume(project, capsys):
    configure(project, "train.steps=3")
    run = project.train()
    trained = project.weights("run")
    write_zeros(run.model_path / "model.safetensors")
    with pytest.raises(InputError, match=r"model is damaged.*rollgrove train"):
        rollgrove.evaluate("run")

    write_zeros(run.path / "metrics.jsonl")
    damaged = (run.path / "metrics.jsonl").read_bytes()
    (run.path / "trackers.json").write_bytes(bytes(40))
    assert [record["step"] for record in project.train().metrics] == [1, 3]
    warnings = capsys.readouterr().err
    for phrase in ("metrics.jsonl has damaged lines", "has lost 1 step, from step 2", "trackers.json is damaged"):
        assert phrase in warnings
    assert (run.path / "damaged-metrics.jsonl").read_bytes() == damaged
    assert project.weights("run").equal(trained)
    RunFolder(run.path).verify_export(run.model_path)

    write_zeros(run.path / "run.json")
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        project.train()


def test_the_report_shows_the_intact_lines_of_damaged_logs(tmp_path):
    shutil.copytree(TESTS / "stored/49cc34d/sync", tmp_path / "run")
    write_zeros_at_start(tmp_path / "run/metrics.jsonl")
    (tmp_path / "run/warnings.jsonl").write_bytes(bytes(40) + b"\n")
    run = open_run(tmp_path / "run")
    content = run_content(run, [run], 1e6, verify_checkpoints=False)
    assert content["step"] == 2
    assert [note.partition(" has damaged")[0] for note in content["omitted"]] == ["metrics.jsonl", "warnings.jsonl"]


def test_a_full_disk_gets_a_cure_that_exists(tmp_path, monkeypatch):
    def no_space(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copytree(TESTS / "stored/49cc34d/sync", tmp_path / "run")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(RunError, match="Make room on that disk"):
        files.write_text(tmp_path / "summary.json", json.dumps({}))
    assert names_in(tmp_path) == ["run"]
    with pytest.raises(InputError, match=r"No space left.*rollgrove report \S+ --output FILE"):
        write_report([tmp_path / "run"], tmp_path / "run/report.html")
