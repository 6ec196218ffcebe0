import pytest
import torch
from support.project import skew_the_sampler

from rollgrove import RunError
from rollgrove.learner.optimizer import Optimizer


def test_a_small_logprob_gap_warns(project, monkeypatch, capsys):
    skew_the_sampler(monkeypatch, 0.01)
    run = project.train("train.steps=3")
    assert [record["logprob_gap"] for record in run.metrics] == pytest.approx([0, 0.01, 0.02], abs=1e-5)
    assert capsys.readouterr().err.count("more than rounding in fp32 explains") == 1
    assert [(record["step"], record["kind"]) for record in project.lines("run/warnings.jsonl")] == [(2, "logprob_gap")]


def test_a_large_logprob_gap_stops_the_run_unless_the_limit_is_moved(project, monkeypatch):
    skew_the_sampler(monkeypatch, 0.5)
    with pytest.raises(RunError, match=r"step 2 .* differ by 0\.5 .* train\.max_logprob_gap"):
        project.train("checkpoint.every=1")
    assert [path.name for path in (project.path / "run/checkpoints").iterdir()] == ["step-000001"]
    assert not (project.path / "run/model").exists()
    assert project.train("train.max_logprob_gap=1").summary["steps"] == 2


def test_gradients_that_stay_not_finite_stop_the_run(project, monkeypatch, capsys):
    step = Optimizer.step

    def poisoned(self, lr):
        next(iter(self.weights.values())).grad.fill_(torch.nan)
        return step(self, lr)

    monkeypatch.setattr(Optimizer, "step", poisoned)
    with pytest.raises(RunError, match="no gradient has been finite for 3 steps"):
        project.train("train.steps=9")
    assert "not finite, and not applied" in capsys.readouterr().err


def test_constant_rewards_get_a_warning_with_samples(project, capsys):
    run = project.train("train.steps=6", reward=lambda completion: 0.0)
    warning = capsys.readouterr().err
    assert warning.count("learns nothing") == 1 and "rollout.max_new_tokens" in warning and "=' -> '" in warning
    assert all(record["grad_norm"] == 0 and record["logprob_gap"] < 1e-5 for record in run.metrics)
