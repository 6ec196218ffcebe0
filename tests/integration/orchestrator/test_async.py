"""Asynchronous training in one process: rollouts run ahead of the learner."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from support.models import save_tiny
from support.project import configure, skew_the_sampler

from rollgrove import InputError, RunError
from rollgrove.learner.worker import LearnerWorker
from rollgrove.rollout.builtin.replica import SamplerReplica
from rollgrove.types import Trajectory

SLOW_REWARD = """
import asyncio

async def slow(completion, row):
    await asyncio.sleep(0.15 if int(row["answer"]) % 3 == 0 else 0)
    return sum(map(str.isdigit, completion)) / max(1, len(completion))
"""


@pytest.mark.parametrize("family", ["llama", "olmo-hybrid"])
@pytest.mark.parametrize("bound", [1, 3])
def test_no_token_is_older_than_the_bound_and_no_slow_prompt_is_dropped(project, bound, family):
    (project.path / "slow.py").write_text(SLOW_REWARD)
    settings = f"rollout.max_staleness={bound}", "rollout.max_new_tokens=40", "reward.functions=slow.py:slow"
    run = project.train(*settings, "train.steps=9", f"model.path={save_tiny(project.path / 'm', family)}")
    project.assert_each_draw_trained_once("run")
    samples = project.samples("run")
    assert {record["step"] - 1 - version for record in samples for version in record["versions"]} == set(
        range(bound + 1)
    )
    assert max(record["staleness/max"] for record in run.metrics) == bound
    assert all(record["logprob_gap"] < 1e-4 and record["importance/mean"] > 0.5 for record in run.metrics)
    assert all({"time/learner_idle", "time/sampler_idle", "staleness/mean"} <= record.keys() for record in run.metrics)


def test_partial_rollouts_continue_with_the_next_weights(project):
    project.train("rollout={max_staleness: 2, max_new_tokens: 300, samples_per_prompt: 16}", "train.steps=6")
    assert any(len(set(record["versions"])) > 1 for record in project.samples("run"))


def test_later_steps_are_sampled_and_scored_while_one_waits(project):
    scored, released = [], asyncio.Event()

    async def waits_for_step_3(completion, prompt):
        scored.append(prompt)
        if len(set(scored)) == 3:
            released.set()
        await released.wait()
        return len(completion)

    settings = "train={steps: 3, prompts_per_step: 1}", "reward.timeout_s=5"
    assert project.train(*settings, "rollout.max_staleness=2", reward=waits_for_step_3).summary["failed_rewards"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("bound", [0, 2])
def test_64_prompts_for_50_epochs(project, bound):
    project.write_rows("train.jsonl", [{"prompt": f"{number}="} for number in range(64)])
    sizes = f"rollout={{max_staleness: {bound}, samples_per_prompt: 2, max_new_tokens: 2}}", "train.prompts_per_step=48"
    summary = project.train("train.epochs=50", *sizes, "checkpoint.every=0").summary
    assert (summary["prompt_visits"], summary["stop_reason"]) == (3200, "train.epochs=50")
    project.assert_each_draw_trained_once("run")


def test_it_learns(project):
    evaluation = "data.eval=test.jsonl", "eval={temperature: 1, samples_per_prompt: 8}"
    run = project.train("train.steps=30", "train.lr=5e-3", "rollout.max_staleness=2", *evaluation)
    assert run.summary["eval_reward_before"] < 0.6 < 0.9 < run.summary["eval_reward_after"]


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_slow_last_evaluation_is_recorded_and_has_the_last_weights(project, steps):
    async def slow(completion, prompt):
        await asyncio.sleep(0.3 * prompt.startswith("6789"))
        return len(completion)

    run = project.train(f"train.steps={steps}", "rollout.max_staleness=2", "data.eval=test.jsonl", reward=slow)
    assert run.summary["eval_reward_after"] == run.metrics[-1]["eval/reward"] is not None
    assert {v for record in project.lines(f"run/eval/step-{steps:06}.jsonl") for v in record["versions"]} == {steps}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sync_that_does_nothing_stops_the_run_however_small_the_update(project, monkeypatch, precision):
    load = SamplerReplica._copy_weights
    monkeypatch.setattr(
        SamplerReplica, "_copy_weights", lambda self, bucket: self.tokens_generated or load(self, bucket)
    )
    with pytest.raises(RunError, match=r"sync after step 1 failed.* checksum"):
        project.train("rollout.max_staleness=1", "train.lr=1e-9", f"model.precision={precision}")
    monkeypatch.setattr(SamplerReplica, "_copy_weights", load)
    project.train("rollout.max_staleness=1", "train.lr=1e-9", f"model.precision={precision}")
    project.assert_each_draw_trained_once("run")


def test_a_wrong_sampler_is_seen_even_if_every_trained_token_is_stale(project, monkeypatch):
    skew_the_sampler(monkeypatch, 0.5)
    with pytest.raises(RunError, match=r"in step 2 .* differ by 0\.5"):
        project.train("rollout.max_staleness=3")


def test_weights_that_are_mostly_out_of_bounds_get_a_warning(project, capsys):
    project.train("rollout.max_staleness=2", "train={steps: 5, lr: 0.01}", "algorithm.importance_min=0.999")
    assert "importance weights are out of bounds" in capsys.readouterr().err


def test_the_bound_is_part_of_the_experiment(project):
    project.train("rollout.max_staleness=1")
    project.train("rollout.max_staleness=1", "algorithm.importance=truncate")
    with pytest.raises(InputError, match=r"rollout\.max_staleness was 1"):
        project.train("rollout.max_staleness=2")


@pytest.mark.slow
def test_killed_twice_with_slow_prompts_each_prompt_draw_is_trained_once(project, warm_start):
    (project.path / "slow.py").write_text(SLOW_REWARD)
    configure(project, "reward.functions=slow.py:slow", "rollout.max_staleness=2", "train.epochs=10")
    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml", "checkpoint.every=3"]
    for step in (4, 11):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith(f"step {step:2}/"))
            time.sleep(0.02)
            warm_start.program_of(process).kill()
        assert process.returncode == -signal.SIGKILL
        state = json.loads(max(project.path.glob("run/checkpoints/step-*/state.json")).read_text())
        assert state["state"]["pending_visits"] == list(range(2 * state["step"], 2 * state["step"] + 4))
    assert project.train().summary["prompt_visits"] == 60
    project.assert_each_draw_trained_once("run")


def test_one_process_never_imports_ray(project):
    script = "import rollgrove, sys; rollgrove.train('config.yaml', ['rollout.max_staleness=1'])"
    script += "; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.slow
def test_memory_levels_off_when_the_learner_is_the_slower(project, monkeypatch):
    train, alive = LearnerWorker.train, []

    def slow(worker, rank_batch, step_params):
        time.sleep(0.01)
        if step_params.weight_version % 100 == 99:
            gc.collect()
            alive.append(Counter(type(obj) for obj in gc.get_objects()))
        return train(worker, rank_batch, step_params)

    monkeypatch.setattr(LearnerWorker, "train", slow)
    sizes = "rollout={max_staleness: 2, samples_per_prompt: 2, max_new_tokens: 3}", "checkpoint.every=0"
    project.train("train.steps=302", *sizes)
    assert 0 < alive[2][Trajectory] <= alive[0][Trajectory] + 12
    assert alive[2][torch.Tensor] < alive[0][torch.Tensor] + 50 and alive[2][asyncio.Task] < 30
