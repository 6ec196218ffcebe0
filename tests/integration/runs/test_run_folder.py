import fcntl
import logging
import os
import shutil
import socket
import subprocess
import threading
import time

import pytest
import torch
from support.models import tiny_model, tiny_tokenizer
from support.reference import flat_weights

import rollgrove
from rollgrove import InputError
from rollgrove.runs import lock


def test_a_trained_model_without_checkpoints_is_not_overwritten(project):
    shutil.rmtree(project.train().path / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        project.train()


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "run.json"])
def test_a_foreign_folder_is_left_alone(project, name):
    (project.path / "run").mkdir()
    (project.path / "run" / name).write_text('{"format": 1}')
    with pytest.raises(InputError, match="new or empty folder"):
        project.train()
    assert [path.name for path in (project.path / "run").iterdir()] == [name]
    with pytest.raises(InputError, match="not a folder"):
        project.train(f"output=run/{name}/inside")


def test_two_live_runs_cannot_share_a_folder(project):
    (project.path / "run").mkdir()
    with lock.locked(project.path / "run"), pytest.raises(InputError, match=f"live run .* process {os.getpid()}"):
        project.train()
    assert project.train().summary["steps"] == 2


def test_another_hosts_lock_counts_only_while_it_has_a_heartbeat(project, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.1)
    (project.path / "run").mkdir()
    path = project.path / "run" / lock.LOCK_NAME
    dead = threading.Event()
    path.write_text("node7, process 1, 0")

    def write_heartbeats():
        with path.open("r+", buffering=1) as file:
            while not dead.wait(0.01):
                os.pwrite(file.fileno(), f"node7, process 1, {time.monotonic_ns()}".encode(), 0)

    thread = threading.Thread(target=write_heartbeats)
    thread.start()
    try:
        with pytest.raises(InputError, match="node7"):
            project.train()
    finally:
        dead.set()
        thread.join()
    assert project.train().summary["steps"] == 2


def test_the_default_output_is_new_except_after_a_slurm_requeue(project, monkeypatch):
    assert project.train("output=null").path != project.train("output=null").path
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    first = project.train("output=null").path
    assert first == project.train("output=null").path != project.train("output=null", "seed=1").path


def test_another_model_object_does_not_resume_and_is_left_alone(project):
    first, second = tiny_model(), tiny_model(seed=1)
    project.train(model=first, tokenizer=tiny_tokenizer())
    with pytest.raises(InputError, match="not those that this run started from"):
        project.train(model=second, tokenizer=tiny_tokenizer())
    assert torch.equal(flat_weights(second), flat_weights(tiny_model(seed=1)))
    for steps, model in ((3, first), (4, tiny_model())):
        assert project.train(f"train.steps={steps}", model=model, tokenizer=tiny_tokenizer()).summary["steps"] == steps


def test_lambdas_are_told_apart_by_their_code(project, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    paths = [project.train("output=null", reward=lambda completion, k=k: len(completion) % k).path for k in (2, 3, 2)]
    assert paths[0] == paths[2] != paths[1]
    assert "code has changed" not in capsys.readouterr().out
    project.train(f"output={paths[0]}", reward=lambda completion: 1)
    assert "code has changed" in capsys.readouterr().out


def test_a_copied_run_resumes_in_its_new_folder(project):
    shutil.copytree(project.train().path, "fork")
    assert rollgrove.train("fork/config.yaml", ["train.steps=3"]).path == project.path / "fork"
    assert len(project.lines("run/metrics.jsonl")) == 2


@pytest.mark.parametrize("config", ["config.yaml", "run"])
def test_a_whole_project_can_move(project, model_folder, monkeypatch, capsys, config):
    settings = ["model.path=start", "data.eval=test.jsonl"]
    shutil.copytree(model_folder, "start")
    project.train(*settings, "train.steps=3", "output=uninterrupted")
    project.train(*settings)
    moved = type(project)(project.path.rename(f"{project.path}-moved"))
    monkeypatch.chdir(moved.path)
    overrides = [] if config == "run" else settings  # a run folder has them in its saved config
    run = rollgrove.train(config, [*overrides, "train.steps=3"])
    assert "changed" not in capsys.readouterr().out and run.summary["eval_reward_before"] is not None
    assert moved.weights("run").equal(moved.weights("uninterrupted"))
    shutil.copytree(model_folder, "another/start")
    with pytest.raises(InputError, match=r"model\.path was"):
        rollgrove.train("run", ["model.path=another/start"])


def test_a_lock_that_the_file_server_keeps_for_a_dead_host(project, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    (project.path / "run").mkdir()
    with (project.path / "run" / lock.LOCK_NAME).open("w") as stale:
        fcntl.flock(stale, fcntl.LOCK_EX)
        print("node7, process 1, 0", file=stale, flush=True)
        assert project.train().summary["steps"] == 2


def test_waiting_for_a_lock_and_saving_are_logged(project, monkeypatch, caplog):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.01)
    (project.path / "run").mkdir()
    (project.path / "run" / lock.LOCK_NAME).write_text("node7, process 1, 0")
    with caplog.at_level(logging.INFO, logger="rollgrove.runs"):
        project.train()
    for phrase in ("for a heartbeat", "node7, process 1 is no longer active", "step-000002", "exported"):
        assert phrase in caplog.text


def test_the_folder_of_a_killed_run_on_this_host_is_taken_over_without_waiting(tmp_path, monkeypatch):
    with subprocess.Popen(["true"]) as process:
        pass
    (tmp_path / lock.LOCK_NAME).write_text(f"{socket.gethostname()}, process {process.pid}, 000000000007")
    monkeypatch.setattr(lock, "_has_heartbeat", lambda *_: pytest.fail("it waited for a heartbeat"))
    with lock.locked(tmp_path):
        assert f"process {os.getpid()}," in (tmp_path / lock.LOCK_NAME).read_text()
