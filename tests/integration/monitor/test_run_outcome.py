"""What summary.json and a run's own report say about the way in which it ended."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.damage import write_zeros
from support.project import invoke, signal_at
from support.run_folders import report_content, reported_outcome
from support.secret_values import IN_CONFIG, IN_ENVIRONMENT, IN_URL

from rollgrove import InputError, RunError, load_config
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.errors import Interrupted
from rollgrove.learner.driver import LearnerDriver
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.loading.source import ModelSource
from rollgrove.runs import lock
from rollgrove.runs.folder import RunFolder


def raising(error):
    def injected_fault(*_, **__):
        raise error

    return injected_fault


def position(outcome):
    return outcome["status"], outcome["step"], outcome["phase"], outcome["checkpointStep"]


def test_a_failure_while_loading_is_saved_without_secrets_and_a_later_success_clears_it(project, monkeypatch):
    def reward(completion, api_key):
        return len(completion)

    monkeypatch.setenv("MY_SERVICE_TOKEN", IN_ENVIRONMENT)
    rewards = {"function": reward, "kwargs": {"api_key": IN_CONFIG}}
    error = MemoryError(f"{IN_CONFIG} {IN_ENVIRONMENT} https://me:{IN_URL}@localhost/model")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ModelSource, "load", raising(error))
        project.train(reward=rewards)
    outcome = reported_outcome("run")
    assert position(outcome) == ("failed", 0, "loading the model", None)
    assert outcome["error"].startswith("MemoryError: <secret>") and "in injected_fault" in outcome["traceback"]
    saved = "".join(path.read_text() for path in Path("run").rglob("*") if path.is_file())
    assert not [secret for secret in (IN_CONFIG, IN_ENVIRONMENT, IN_URL) if secret in saved]

    project.train("train.lr=0.01", reward=rewards)
    outcome = reported_outcome("run")
    assert position(outcome) == ("finished", None, None, 2) and outcome["error"] is outcome["traceback"] is None


def test_a_failed_export_and_a_failed_resume_keep_the_steps(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(LearnerDriver, "export", raising(OSError(28, "No space left on device")))
        project.train()
    outcome = reported_outcome("run")
    assert position(outcome) == ("failed", 2, "writing the model", 2) and "No space left" in outcome["error"]

    stored = [Path("run", name).read_text() for name in ("run.json", "config.yaml", "metrics.jsonl")]
    monkeypatch.setattr(ModelSource, "load", raising(InputError("the weights are gone")))
    with pytest.raises(InputError):
        project.train("train.steps=3")
    outcome = reported_outcome("run")
    assert position(outcome) == ("failed", 2, "loading the model", 2) and "weights are gone" in outcome["error"]
    assert stored == [Path("run", name).read_text() for name in ("run.json", "config.yaml", "metrics.jsonl")]
    assert len(report_content("run/report.html")[0]["sampleSteps"]) == 2


def test_a_resume_that_fails_while_loading_does_not_offer_a_damaged_checkpoint(project, monkeypatch):
    project.train("checkpoint={every: 1, keep: 2}")
    write_zeros(Path("run/checkpoints/step-000002/tensors-0000.safetensors"))
    monkeypatch.setattr(ModelSource, "load", raising(MemoryError()))
    with pytest.raises(MemoryError):
        project.train("train.steps=3")
    assert position(reported_outcome("run")) == ("failed", 1, "loading the model", 1)


def test_credentials_that_only_the_code_of_a_reward_holds_are_not_saved(project):
    token = "sk-" + "Ab1" * 12
    calls = []

    def reward(completion):
        calls.append(completion)
        if len(calls) == 1 or Path("run/rollouts").exists():
            raise ConnectionError(f"https://me:{IN_URL}@localhost/v1 refused the key {token}")
        return len(completion)

    with pytest.raises(RunError):
        project.train(reward=reward)
    for name in ("summary.json", "warnings.jsonl", "rollouts/step-000001.jsonl", "report.html"):
        text = Path("run", name).read_text()
        assert "refused the key" in text and token not in text and IN_URL not in text, name


def test_the_report_of_a_trl_program_says_how_such_a_program_resumes(project):
    args = GRPOConfig("out", max_steps=1, num_generations=2, max_completion_length=2, use_cpu=True, report_to="none")
    rows = [{"prompt": "1+1="}] * 4
    model = load_config("config.yaml").model.path
    GRPOTrainer(model, lambda completions, **_: list(map(len, completions)), args, rows).train()
    (report,) = Path("out").glob("rollgrove/*/report.html")
    assert "resume_from_checkpoint=True" in report_content(report)[0]["outcome"]["howToResume"]


@pytest.mark.parametrize("error", [InputError("other weights"), Interrupted(signal.SIGTERM)])
def test_a_finished_run_stays_finished_if_a_new_start_is_refused_or_stopped(project, monkeypatch, error):
    summary = project.train("train.steps=1").summary
    monkeypatch.setattr(ModelSource, "load", raising(error))
    with pytest.raises(type(error)):
        project.train()
    assert json.loads(Path("run/summary.json").read_text()) == summary


def test_a_signal_while_loading(project, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        project.train()
    outcome = reported_outcome("run")
    assert position(outcome) == ("interrupted", 0, "loading the model", None) and outcome["signal"] == "SIGTERM"


def test_the_cause_is_on_disk_before_the_last_checkpoint_is_saved(project, monkeypatch):
    save = LearnerDriver.save
    summaries = []

    def look_and_save(learner, folder):
        summaries.append(json.loads(Path("run/summary.json").read_text()))
        return save(learner, folder)

    monkeypatch.setattr(LearnerDriver, "save", look_and_save)
    signal_at(monkeypatch, LearnerWorker, "train", 2)
    with pytest.raises(Interrupted):
        project.train("train.steps=5", "checkpoint.every=0")
    assert [(summary["signal"], summary["checkpoint_step"]) for summary in summaries] == [("SIGTERM", None)]
    assert position(reported_outcome("run")) == ("interrupted", 2, "training", 1)


def test_an_immediate_exit_is_recorded(project, monkeypatch):
    def press_ctrl_c_twice(*_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(LearnerWorker, "train", press_ctrl_c_twice)
    with pytest.raises(Interrupted):
        project.train()
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["stop_reason"], summary["signal"], summary["stopped_at_step"]) == ("interrupted", "SIGINT", 1)


def test_a_summary_that_cannot_be_written_does_not_hide_the_error(project, monkeypatch):
    monkeypatch.setattr(RunFolder, "write_summary", raising(RunError("the disk is full")))
    with pytest.raises(RunError, match="ZeroDivisionError"):
        project.train(reward=lambda completion: 1 / 0)


def test_the_report_command_explains_a_folder_that_has_only_a_lock(tmp_path):
    (tmp_path / lock.LOCK_NAME).write_text(f"host, process {os.getpid()}, 7")
    result = invoke("report", str(tmp_path))
    assert result.exit_code == 2 and "killed while it did" in result.stderr
