import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_tokenizer
from support.paths import TESTS
from support.project import assert_same_run, configure, signal_at

import rollgrove
from rollgrove import InputError, Interrupted, RunError
from rollgrove.errors import Diverged
from rollgrove.learner import driver
from rollgrove.learner.optimizer import Optimizer
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model import weights as weights_module
from rollgrove.model.loading.source import ModelSource
from rollgrove.preflight import inputs
from rollgrove.rollout.builtin.cpu.engine import CpuEngine

MANY_FEATURES = [
    "data.eval=test.jsonl",
    "eval={every: 2, temperature: 1}",
    "algorithm.kl_coef=0.05",
    "train={steps: 5, prompts_per_step: 4, prompts_per_update: 3, schedule: cosine, warmup_steps: 1}",
    "checkpoint={every: 2, keep: 1}",
]


@pytest.fixture(scope="module")
def train_unbroken(tmp_path_factory):
    """A function that trains a project's config.yaml into `unbroken`. Tests with the same config share one run."""
    finished = {}

    def train(project):
        config = (project.path / "config.yaml").read_text().replace(str(project.path), "")
        if config not in finished:
            finished[config] = project.train(f"output={tmp_path_factory.mktemp('unbroken')}").path
        (project.path / "unbroken").symlink_to(finished[config])

    return train


@pytest.mark.slow
def test_a_kill_at_every_write_resumes_to_the_same_run(project, warm_start):
    configure(project, *MANY_FEATURES, "train.steps=3")
    project.train("output=unbroken")
    subprocess.run([sys.executable, "-P", TESTS / "support/copy_at_writes.py"], check=True)
    folders = list(project.path.glob("killed-*"))
    assert len(folders) > 40

    def content(folder):
        """The heartbeat in the lock and the lines of the log don't affect a resume."""
        paths = [path for path in sorted(folder.rglob("*")) if path.name not in (".lock", "rollgrove.log")]
        return tuple((path.relative_to(folder), path.is_file() and path.read_bytes()) for path in paths)

    for folder in {content(folder): folder for folder in folders}.values():
        project.train(f"output={folder.name}")
        assert_same_run(project, folder.name)


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_command(project, signum, warm_start, train_unbroken):
    configure(project, *MANY_FEATURES, "train.steps=30", "reward.workers=1")
    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step  3/"))
        workers = warm_start.program_of(process).children()
        warm_start.program_of(process).send_signal(signum)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == (-signum if signum == signal.SIGKILL else 128 + signum)
    assert "Traceback" not in errors
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    if signum != signal.SIGKILL:
        summary = json.loads((project.path / "run/summary.json").read_text())
        assert summary["stop_reason"] == "interrupted" and 3 <= summary["steps"] < 30
    project.train()
    train_unbroken(project)
    assert_same_run(project, "run")


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [
        (CpuEngine, "step", 2, 0),  # in the first evaluation
        (CpuEngine, "step", 15, 1),  # sampling for step 2
        (CpuEngine, "step", 21, 2),  # in the evaluation of step 2
        (LearnerWorker, "train", 4, 3),  # before the weights move
        (Optimizer, "step", 5, 3),  # between two updates, so the step is finished first
    ],
)
def test_a_signal_in_any_phase_keeps_all_finished_steps(
    project, monkeypatch, owner, method, call, saved, train_unbroken
):
    configure(project, *MANY_FEATURES)
    train_unbroken(project)
    handler = signal.getsignal(signal.SIGTERM)
    signal_at(monkeypatch, owner, method, call)
    with pytest.raises(Interrupted, match="SIGTERM"):
        project.train()
    assert signal.getsignal(signal.SIGTERM) is handler
    assert json.loads((project.path / "run/summary.json").read_text())["steps"] == saved
    rollgrove.train("run/config.yaml")
    assert_same_run(project, "run")


def test_resume_keeps_the_budgets_when_free_memory_changes(project, monkeypatch):
    def budgets():
        return json.loads((project.path / "run/run.json").read_text())["plan"]["budgets"]

    find = inputs.find_hardware
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "find_hardware", lambda config: replace(find(config), free_bytes=600_000))
        project.train("train.steps=1")
    tight = budgets()
    project.train("train.steps=2")
    assert budgets() == tight
    shutil.rmtree("run")
    project.train("train.steps=1")
    assert budgets() != tight


def test_a_finished_run_can_be_repeated_lengthened_and_moved(project, capsys):
    project.train("train.steps=4", "output=unbroken")
    project.train()
    assert "Nothing was trained" not in capsys.readouterr().out
    project.train()
    assert "Nothing was trained" in capsys.readouterr().out.splitlines()[-1]
    shutil.move("train.jsonl", "moved.jsonl")
    project.train("train.steps=4", "data.train=moved.jsonl", "checkpoint.keep=5", "train.prompts_per_update=2")
    assert_same_run(project, "run")
    with pytest.raises(InputError, match="already trained 4 steps"):
        project.train("train.steps=3", "data.train=moved.jsonl")


def test_a_bf16_checkpoint_trains_at_a_low_learning_rate_as_in_fp32(project):
    folder = save_tiny(project.path / "half", dtype=torch.bfloat16)
    tiny_model().bfloat16().float().save_pretrained(save_tiny(project.path / "full"))
    for steps in (2, 4):
        project.train(f"model.path={folder}", "train.lr=1e-6", f"train.steps={steps}")
    project.train("model.path=full", "train.lr=1e-6", "train.steps=4", "output=unbroken")
    assert_same_run(project, "run")
    weights = project.weights("run")
    assert (weights != weights.bfloat16().float()).float().mean() > 0.9


def test_a_changed_experiment_is_refused_naming_the_keys(project):
    project.train()
    before = (project.path / "run/config.yaml").read_text()
    with pytest.raises(InputError, match=r"seed was 0 and is now 1; train\.lr was 0\.001 and is now 0\.5"):
        project.train("seed=1", "train.lr=0.5")
    project.write_rows("train.jsonl", project.lines("train.jsonl")[::-1])
    with pytest.raises(InputError, match=r"data\.train has other rows"):
        project.train()
    assert (project.path / "run/config.yaml").read_text() == before


def test_a_run_that_never_trained_can_be_corrected(project):
    with pytest.raises(RunError):
        project.train(reward=lambda completion: 1 / 0)
    assert project.train("train.lr=0.5").summary["steps"] == 2


def test_resuming_with_kl_needs_the_same_starting_model(project):
    model = tiny_model()
    project.train("algorithm.kl_coef=0.1", model=model, tokenizer=tiny_tokenizer())
    with pytest.raises(InputError, match="not those that this run started from"):
        project.train("algorithm.kl_coef=0.1", "train.steps=3", model=model, tokenizer=tiny_tokenizer())


def test_checkpoints_are_also_saved_by_time(project):
    run = project.train("train.steps=3", "checkpoint={every: 0, minutes: 1e-9, keep: null}")
    assert len(list((run.path / "checkpoints").iterdir())) == 3


def test_a_full_disk_leaves_the_earlier_checkpoint(project, monkeypatch, train_unbroken):
    configure(project, "train.steps=3", "checkpoint={every: 1, keep: 1}")
    save = weights_module.save_file

    def filling(tensors, path, metadata):
        if "000002" not in str(path):
            return save(tensors, path, metadata)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(weights_module, "save_file", filling)
        project.train()
    assert [path.name for path in (project.path / "run/checkpoints").iterdir()] == ["step-000001"]
    project.train()
    train_unbroken(project)
    assert_same_run(project, "run")


def test_a_checkpoint_in_many_files(project, monkeypatch):
    project.train("train.steps=3", "output=unbroken")
    monkeypatch.setattr(driver, "FILE_BYTES", 20_000)
    assert len(list(project.train().path.glob("checkpoints/*/*.safetensors"))) > 5
    project.train("train.steps=3")
    assert_same_run(project, "run")


def test_a_damaged_or_newer_checkpoint_is_refused(project):
    checkpoint = project.train().path / "checkpoints/step-000002"
    os.truncate(checkpoint / "tensors-0000.safetensors", 1000)
    with pytest.raises(InputError, match=r"step-000002 is damaged.*no intact checkpoint.*another output.*model\.path="):
        project.train("train.steps=3")
    (checkpoint / "state.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer rollgrove"):
        project.train("train.steps=3")


@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "saved"),
    [
        (Optimizer, "begin", 5, torch.OutOfMemoryError, ["step-000002"]),  # before step 3 moves the weights
        (Optimizer, "begin", 6, torch.OutOfMemoryError, []),  # after that
        (CpuEngine, "step", 14, Diverged, []),
    ],
)
def test_a_failure_saves_the_last_step_only_if_its_weights_are_intact(
    project, monkeypatch, owner, method, call, error, saved
):
    original, calls = getattr(owner, method), itertools.count(1)

    def failing(*arguments):
        if next(calls) == call:
            raise error("injected")
        return original(*arguments)

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(RunError, match="injected"):
        project.train("train.steps=5", "train.prompts_per_update=1")
    assert [path.name for path in project.path.glob("run/checkpoints/*")] == saved


@pytest.mark.parametrize("method", ["load", "export_auxiliary_files"])
def test_a_signal_before_or_after_the_loop_is_not_lost(project, monkeypatch, method):
    signal_at(monkeypatch, ModelSource, method, 1 if method == "load" else 2)  # the first export is tokenizer/
    with pytest.raises(Interrupted):
        project.train()
    assert (project.path / "run/model").exists() == (method != "load")
