"""Whole runs of supervised fine-tuning."""

import json
import math

import pytest
import torch
import yaml
from support.project import assert_same_run, invoke, signal_at
from support.reference import logprobs, relative_error
from support.sft_runs import ROWS, assistant_turns, plain_loss, save_sft_model
from transformers import AutoModelForCausalLM

import rollgrove
from rollgrove.learner.worker import LearnerWorker
from rollgrove.orchestrator.sft import DemonstrationBatches
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.metric_names import find_metric_names
from rollgrove.preflight.user_objects import UserObjects

# Without momentum or clipping, AdamW's first moment is the last update's gradient.
ONE_GRADIENT = "train={steps: 1, prompts_per_step: 4, max_grad_norm: null, betas: [0, 0.9]}"
REWARDS = ["reward={functions: 'rewards.py:digits', workers: 0}", "rollout.max_new_tokens=4"]


@pytest.fixture
def model(project):
    """The initial model of a project that is set up for SFT."""
    project.write_rows("train.jsonl", ROWS)
    project.write_rows("test.jsonl", ROWS[1:3])
    project.write_rows("other.jsonl", ROWS[3:])
    config = {
        "output": "run",
        "model": {"path": "tiny", "device": "cpu"},
        "data": {"train": "train.jsonl", "eval": "test.jsonl", "shuffle": False},
        "algorithm": {"name": "sft"},
        "train": {"steps": 3, "prompts_per_step": 2, "lr": 1e-3},
    }
    (project.path / "config.yaml").write_text(yaml.safe_dump(config))
    return save_sft_model(project.path / "tiny")


def close_to(loss, rel=1e-5):
    return pytest.approx(loss.item(), rel=rel)


def gradient_error(project, model):
    plain_loss(model, ROWS).backward()
    expected = torch.cat([weight.grad.flatten() for _, weight in sorted(model.named_parameters())])
    return relative_error(project.saved("run", "exp_avg"), expected)


def expected_names(run):
    return find_metric_names(load_inputs(run.config, UserObjects(), training=True))


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_the_loss_and_the_gradient_are_those_of_a_padded_batch(project, model, micro_batch_tokens):
    run = project.train(ONE_GRADIENT, f"train.micro_batch_tokens={micro_batch_tokens}")
    before, step = run.metrics
    assert "in 5 sequences" in str(rollgrove.plan_training("run"))
    assert before["eval/loss"] == close_to(plain_loss(model, ROWS[1:3]))
    assert step["loss"] == close_to(plain_loss(model, ROWS))
    assert step["tokens/trained"] == sum(len(turn) for _, turn in assistant_turns(ROWS))
    assert gradient_error(project, model) < 1e-5
    assert step["eval/loss"] == close_to(plain_loss(AutoModelForCausalLM.from_pretrained(run.model_path), ROWS[1:3]))
    assert set(step) - {"step"} == set(expected_names(run).all())
    assert not {"clip_fraction", "logprob_gap", "time/sync"} & set(step)


@pytest.mark.gpu
def test_a_gpu_has_the_plain_loss_and_gradient(project, model, quick_kernels):
    run = project.train(ONE_GRADIENT, "model.device=cuda")
    assert run.metrics[1]["loss"] == close_to(plain_loss(model, ROWS), rel=0.01)
    assert gradient_error(project, model) < 0.03
    assert rollgrove.evaluate(run).scores["loss"] == pytest.approx(run.metrics[1]["eval/loss"], rel=1e-3)


def test_several_updates_make_one_pass_each_and_report_the_mean_of_all_tokens(project, model, monkeypatch):
    passes = []
    monkeypatch.setattr(LearnerWorker, "_before_forward_pass", lambda _: passes.append(torch.is_grad_enabled()))
    run = project.train(ONE_GRADIENT, "train.prompts_per_update=1", "train.lr=1e-12", "data.eval=null")
    assert passes == [True] * 4
    assert run.metrics[0]["loss"] == close_to(plain_loss(model, ROWS))


def test_a_resumed_run_is_the_same_run(project, model, monkeypatch):
    settings = [*REWARDS, "data.shuffle=true", "eval.every=1"]
    project.train(*settings, "output=unbroken")
    with monkeypatch.context() as patch:
        signal_at(patch, DemonstrationBatches, "_batch", call=3)
        with pytest.raises(rollgrove.Interrupted):
            project.train(*settings)
    assert "resuming after step 2" in str(rollgrove.plan_training("run"))
    run = rollgrove.train("run")
    assert_same_run(project, "run")

    last = run.metrics[-1]
    assert [name for name in last if name not in expected_names(run)] == ["step"]
    scores = rollgrove.evaluate(run).scores
    assert scores == {key[5:]: pytest.approx(value) for key, value in last.items() if key.startswith("eval/")}


def test_lora_learns_and_the_lowest_held_out_loss_is_kept(project, model, capsys):
    settings = ["model.lora.rank=2", "train={lr: 0.03, steps: 4}", "eval.every=1", "checkpoint.keep_best=eval/loss"]
    run = project.train(*settings, "data.eval=[test.jsonl, other.jsonl]")
    losses = {record["step"]: record["eval/loss"] for record in run.metrics}
    assert run.best_step == min(losses, key=losses.get) > 0
    assert run.metrics[0]["eval/set/other/loss"] == close_to(plain_loss(model, ROWS[3:]))

    evaluation = rollgrove.evaluate("run:best")
    scores = evaluation.scores
    (best,) = [record for record in run.metrics if record["step"] == run.best_step]
    assert scores == {key[5:]: pytest.approx(value) for key, value in best.items() if key.startswith("eval/")}
    assert f"set other: {best['eval/set/other/loss']:.4f}" in capsys.readouterr().out
    notes = " ".join(rollgrove.compare([run, evaluation.path]).notes)
    assert "no paired difference" in notes and "older rollgrove" not in notes


def test_each_task_has_its_own_losses(project, model):
    project.write_rows("train.jsonl", ROWS[:3])
    tasks = [
        {"name": "chat", "weight": 3, "data": {"train": "train.jsonl", "eval": "test.jsonl"}},
        {
            "name": "brief",
            "data": {"train": "other.jsonl", "eval": "other.jsonl"},
            "reward": {"functions": ["rewards.py:digits"], "workers": 0},
            "rollout": {"max_new_tokens": 3},
        },
    ]
    run = project.train(ONE_GRADIENT, "data=null", "data.shuffle=false", f"tasks={json.dumps(tasks)}")
    before, step = run.metrics
    assert step["tasks/chat/loss"] == close_to(plain_loss(model, ROWS[:3]))
    assert step["tasks/brief/loss"] == close_to(plain_loss(model, ROWS[3:]))
    assert before["tasks/chat/eval/loss"] == close_to(plain_loss(model, ROWS[1:3]))
    assert before["eval/loss"] == close_to(plain_loss(model, ROWS[1:]))
    assert gradient_error(project, model) < 1e-5
    assert [name for name in step if name not in expected_names(run)] == ["step"]
    scores = rollgrove.evaluate(run).scores
    assert scores["tasks/chat/eval/loss"] == pytest.approx(step["tasks/chat/eval/loss"])
    assert (scores["tasks/brief/eval/reward"], scores["prompts"]) == (step["tasks/brief/eval/reward"], 1)


@pytest.mark.parametrize("source", ["run", "evaluation"])
def test_rejection_sampling_trains_on_the_stored_tokens_that_pass(project, model, source):
    project.write_rows("prompts.jsonl", [{"prompt": f"{number}+1="} for number in range(4)])
    config = {"model": {"path": "tiny", "device": "cpu"}, "data": {"train": "prompts.jsonl"}}
    settings = [*REWARDS, "rollout.max_new_tokens=12", "output=sampled"]
    if source == "run":
        rollgrove.train(config, [*settings, "train.steps=1", "rollout.samples_per_prompt=4"])
        samples = project.samples("sampled")
    else:
        rollgrove.evaluate(config, [*settings, "eval={samples_per_prompt: 4, temperature: 1}"])
        samples = project.lines("sampled/samples.jsonl")
    passed = [(sample["prompt_tokens"], sample["tokens"]) for sample in samples if sample["reward"] >= 0.01]
    assert 0 < len(passed) < len(samples)

    run = project.train("data={train: sampled, min_reward: 0.01}", "train={steps: 1, prompts_per_step: 16}")
    assert run.metrics[1]["prompts"] == len(passed)
    assert run.metrics[1]["loss"] == close_to(-torch.cat(logprobs(model, passed)).mean())


def test_a_loss_that_is_not_finite_is_a_warning_and_then_an_error(project, model, monkeypatch):
    compute = LearnerWorker._logprobs
    monkeypatch.setattr(LearnerWorker, "_logprobs", lambda *arguments: compute(*arguments) * math.nan)
    with pytest.raises(rollgrove.RunError, match="no gradient has been finite for 3 steps"):
        project.train()
    warnings = [each for each in project.lines("run/warnings.jsonl") if each["kind"] == "not_finite"]
    assert [warning["step"] for warning in warnings] == [0, 1, 2]
    assert "the held-out loss is nan" in warnings[0]["message"]


def test_the_plan_counts_rows_and_no_sampling(project, model):
    plan = rollgrove.plan_training("config.yaml", ["train.lr=1e-6"])
    counts = [plan[key] for key in ("generated_per_step", "trained_per_step", "samplers", "memory_sampling")]
    assert counts == [0, 2, 0, 0]
    assert (plan["budgets"]["cache_tokens"], plan["budgets"]["reuse_tokens"]) == (0, 0)
    assert any("SFT usually needs more" in notice for notice in plan["notices"])

    with_rewards = rollgrove.plan_training("config.yaml", REWARDS)
    assert with_rewards["budgets"]["cache_tokens"] > 0 == with_rewards["budgets"]["reuse_tokens"]
    assert not any("train.lr" in notice for notice in with_rewards["notices"])
    assert (
        rollgrove.plan_training("config.yaml", ["train.prompts_per_step=4"])["memory_learning"]
        > plan["memory_learning"]
    )


def test_try_shows_the_trained_turns(project, model):
    result = invoke("try", "config.yaml")
    assert result.exit_code == 0
    assert "That makes 7 in all." in result.stdout
    assert not (project.path / "run").exists()
