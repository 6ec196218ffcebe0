"""A requeued SLURM job finds its folders, and the runs of one job stay apart."""

import functools
import json
import os
import re
import runpy
import shutil
import sys

import pytest
from support.paths import TESTS

import rollgrove
from rollgrove.preflight.checks import run_preflight
from rollgrove.preflight.user_objects import collect_user_objects
from rollgrove.runs import slurm

SETTING = 0


def reads_global(completion):
    return len(completion) + SETTING


def holding(value):
    return lambda completion: len(completion) + value


@pytest.fixture
def job(project, monkeypatch):
    class Job:
        def start(self, process, restarts=0, argv=("train.py",)):
            monkeypatch.setenv("SLURM_JOB_ID", "42")
            monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
            monkeypatch.setattr(slurm, "_PROCESS_TOKEN", process)
            monkeypatch.setattr(sys, "argv", list(argv))

        def run(self, reward, setting=0, steps_done=2, stop_reason="interrupted"):
            """Choose the folder as training does, and leave in it what a run of `steps_done` steps would."""
            monkeypatch.setitem(globals(), "SETTING", setting)
            objects = collect_user_objects(None, None, {}, reward)
            config = rollgrove.load_config("config.yaml", ["output=null"], objects.overrides)
            preflight = run_preflight(config, objects)
            preflight.folder.begin(config, preflight.as_json(), None)
            preflight.folder.write_summary({"steps": steps_done, "stop_reason": stop_reason})
            self.notices = " ".join(preflight.notices)
            return preflight.folder.path

    return Job()


def test_a_global_that_differs_at_each_start_does_not_move_the_folder(project, job, monkeypatch, capsys):
    job.start("first")
    first = project.train("output=null", "train.steps=1", reward=reads_global)
    job.start("second", restarts=1)
    monkeypatch.setitem(globals(), "SETTING", 1)
    second = project.train("output=null", reward=reads_global)
    printed = capsys.readouterr().out
    assert second.path == first.path and "resuming after step 1" in printed and "changed" not in printed
    assert list(json.loads((second.path / "run.json").read_text())["plan"]["code_digests"]) == ["reads_global"]
    job.start("third", restarts=1)
    assert job.run(reads_global, setting=2) == first.path and "read other values" in job.notices


def test_runs_that_differ_in_a_global_keep_their_own_folders(job):
    job.start("first")
    folders = [job.run(reads_global, setting) for setting in (1, 2)]
    job.start("another command", argv=["train.py", "3"])
    folders.append(job.run(reads_global, setting=3))
    assert len(set(folders)) == 3
    job.start("requeued", restarts=1)
    assert [job.run(reads_global, setting) for setting in (1.5, 2.5)] == folders[:2]


def test_a_sweep_takes_over_neither_a_failed_run_nor_one_with_other_variables(job, monkeypatch):
    job.start("first")
    folders = [job.run(reads_global, setting=1, steps_done=1, stop_reason="failed"), job.run(reads_global, setting=2)]
    assert folders[0] != folders[1]
    shutil.rmtree(folders[0])
    monkeypatch.setenv("SETTING", "3")
    job.start("second")
    assert job.run(reads_global, setting=3) != folders[1]


def test_runs_that_hold_other_objects_keep_their_own_folders(job):
    values = [max, min, re.compile("a"), re.compile("b"), re.compile("a").match, re.compile("b").match, {1}, {2}]
    values += [rollgrove.rewards.exact, rollgrove.rewards.math]
    job.start("first")
    assert len({job.run(holding(value)) for value in values}) == len(values)


def test_runs_that_differ_in_their_functions_keep_their_own_folders(job):
    rewards = [holding(1), holding(2), lambda completion: 1, lambda completion: 2]
    rewards += [functools.partial(lambda completion, k: k, k=k) for k in (1, 2)]
    job.start("first")
    folders = [job.run(reward, steps_done=1) for reward in rewards]
    assert len(set(folders)) == len(rewards)
    job.start("requeued", restarts=1)
    assert job.run(holding(2)) == folders[1]
    assert job.run(holding(3)) not in folders and f"unfinished run in runs/{folders[0].name}" in job.notices


def test_the_only_run_of_a_job_resumes_although_its_closure_differs(job):
    job.start("first")
    folder = job.run(holding(1), steps_done=1)
    job.start("requeued", restarts=1)
    assert job.run(holding(2)) == folder


@pytest.mark.parametrize(
    ("stored", "model", "script"),
    [
        ("slurm-49cc34d", "49cc34d", "write_slurm.py"),
        ("slurm-tools-49cc34d", "prompts-49cc34d", "write_slurm_tools.py"),
    ],
    ids=["same prompts", "prompts that now have tools"],
)
def test_a_job_of_the_first_release_finds_the_folder_of_each_run(tmp_path, monkeypatch, capsys, stored, model, script):
    shutil.copytree(TESTS / "stored" / stored, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    shutil.copytree(TESTS / "stored" / model / "start", tmp_path / "start")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    names = json.loads((tmp_path / "folders.json").read_text())
    for position, name in enumerate(names):  # git does not keep the order in which the files were written
        os.utime(tmp_path / "runs" / name / "run.json", (position, position))

    train_job = runpy.run_path(str(TESTS / "stored" / script))["train_job"]
    assert train_job(steps=2) == names
    printed = capsys.readouterr().out
    assert printed.count("resuming after step 1") == 2 and "changed" not in printed
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert train_job(steps=3) == names
    assert capsys.readouterr().out.count("resuming after step 2") == 2
