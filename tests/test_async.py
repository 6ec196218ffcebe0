"""Sampling ahead of learning, in one process."""

import asyncio
import copy
import gc
import json
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from contract import CONTEXT, SamplerContract, gap, nudge
from parts import Recording, choose_policy, group_of, stale_groups
from reference import PlainTrainer, relative_error
from test_resume import configure
from test_training import skew_the_sampler
from tiny import save_tiny, tiny_model, tiny_tokenizer

from rollgrove import InputError, RunError
from rollgrove.algorithms.importance import bounded, importance_ratios
from rollgrove.learner.trainer import Trainer
from rollgrove.model.memory import Budgets, Workload
from rollgrove.model.weights import checksum
from rollgrove.rollout.engine import TreeEngine
from rollgrove.rollout.jobs import Job, Vocabulary
from rollgrove.rollout.replica import Replica, ReplicaFleet
from rollgrove.rollout.sampler import Workshop
from rollgrove.types import Request, Sampling, Trajectory

SLOW_REWARD = """
import asyncio

async def slow(completion, row):
    await asyncio.sleep(0.15 if int(row["answer"]) % 3 == 0 else 0)
    return sum(map(str.isdigit, completion)) / max(1, len(completion))
"""


class TestBuiltinEngine(SamplerContract):
    delivery = Replica, "load"

    @pytest.fixture
    def fleet_for(self):
        def fleet(learner, blueprint, vocabulary, compute):
            workshop = Workshop(vocabulary, Budgets(1000, 20 * CONTEXT, False), Workload(200, 1000, 8, 8))

            async def start(_):
                return Replica(blueprint.model, blueprint.route, torch.float32, torch.device("cpu"), workshop, compute)

            async def send(replicas, dtypes):
                for replica in replicas:
                    await replica.load(await learner.weights(dtypes))

            return ReplicaFleet(2, start, send, learner, blueprint.model, torch.float32)

        return fleet


def engine_of(model, cache_tokens, samples):
    policy, _ = choose_policy(model, torch.float32, 100)
    return TreeEngine(policy, Budgets(100, cache_tokens, False), Workload(4, 6, samples, 2), samples)


def job_of(prompt, samples, urgent=False):
    return Job(Request(prompt, samples, Sampling(6), (0,), urgent), Vocabulary(tiny_tokenizer(), frozenset()))


def test_a_groups_waiting_samples_never_read_its_old_prompt():
    model = tiny_model(hidden_size=256, intermediate_size=256)  # wide enough for packed copies of the weights
    engine, job, old = engine_of(model, 26, 8), job_of([4, 5, 6, 7], 8), copy.deepcopy(model)
    assert engine.step([job], 0).tokens < 8
    nudge(model, 0.02)
    engine.refresh()
    while job.unfinished:
        engine.step([], 1)
    replies = [sample.trajectory for sample in job.samples]
    partial, fresh = ([reply for reply in replies if reply.versions[0] == version] for version in (0, 1))
    assert partial and all(reply.versions == [0, 1, 1, 1, 1, 1] for reply in partial)
    assert gap(model, fresh, prompt=[4, 5, 6, 7]) < 1e-4 < 0.01 < gap(old, fresh, prompt=[4, 5, 6, 7])


def test_an_urgent_job_goes_first_even_with_one_slot():
    engine, jobs = engine_of(tiny_model(), 10, 4), [job_of([4, 5], 4), job_of([6], 2, urgent=True)]
    engine.step(jobs[:1], 0)
    engine.step(jobs[1:], 0)
    while jobs[1].unfinished:
        engine.step([], 0)
    assert jobs[0].unfinished == 3
    while jobs[0].unfinished:
        engine.step([], 0)


def test_importance_weights_by_hand():
    old, sampled = torch.tensor([0.3, 0.1, 0.2]).log(), torch.tensor([0.1, 0.4, 0.2]).log()
    ratios = importance_ratios(old, sampled, None)
    assert ratios.tolist() == pytest.approx([3, 0.25, 1])
    assert importance_ratios(old, sampled, [2, 1]).tolist() == pytest.approx([0.75, 0.75, 1])
    assert bounded(ratios, "truncate", 0.5, 2)[0].tolist() == pytest.approx([2, 0.5, 1])
    assert [part.tolist() for part in bounded(ratios, "mask", 0.5, 2)] == [[0, 0, 1], [True, True, False]]
    assert importance_ratios(torch.tensor([100.0, -100.0]), torch.zeros(2), None).isfinite().all()


@pytest.mark.parametrize("budget", [1, 1000])
@pytest.mark.parametrize(
    ("settings", "weigh"),
    [
        (["rollout.max_staleness=1"], lambda ratios: ratios.clamp(max=2)),
        (["algorithm={importance: mask, importance_min: 0.5}"], lambda r: r * ((r >= 0.5) & (r <= 2))),
        (["algorithm={importance: truncate, importance_level: sequence}"], lambda r: r.prod().clamp(max=2) + 0 * r),
    ],
)
def test_the_decoupled_gradient(settings, weigh, budget):
    model, groups = tiny_model(), stale_groups()
    plain = PlainTrainer(model, kl_coef=0.2, weigh=weigh)
    ours = Recording(model, [*settings, "algorithm.kl_coef=0.2"], budget=budget)
    plain.step([groups], 1e-3)
    metrics = ours.step([groups])
    assert relative_error(ours.gradients[0], plain.gradients[0]) < 1e-5
    assert metrics["importance/max"] > 2 and 0 < metrics["importance/out_of_bounds"] < 0.5


def test_only_samples_that_began_under_the_present_weights_count_for_the_gap():
    groups, probe = stale_groups(), group_of([4, 5], [[6, 7]], [0.0])
    groups[0].trajectories[3].versions[5:] = [1] * 11
    assert Recording(tiny_model()).step([groups], version=1)["logprob_gap"] is None
    assert Recording(tiny_model()).step([groups], version=0, probe=probe)["logprob_gap"] < 1
    probe.trajectories[0].versions = [1, 1]
    assert Recording(tiny_model()).step([groups], version=1, probe=probe)["logprob_gap"] > 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_adds_up_over_shards_and_sees_one_bit_or_a_wrong_order(dtype):
    weight = torch.randn(7, 7).to(dtype)
    whole = checksum(weight, dtype)
    assert whole == sum(checksum(weight[first : first + 3].float(), dtype, first) for first in (0, 3, 6, 9))
    flipped = weight.clone()
    flipped.view(torch.int16)[3, 2] ^= 1
    assert all(checksum(other, dtype) != whole for other in (flipped, weight.flip(0), weight.T.contiguous()))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("bound", [1, 3])
def test_no_token_is_older_than_the_bound_and_no_slow_prompt_is_dropped(project, bound, family):
    (project.path / "slow.py").write_text(SLOW_REWARD)
    settings = f"rollout.max_staleness={bound}", "rollout.max_new_tokens=40", "reward.functions=slow.py:slow"
    run = project.train(*settings, "train.steps=9", f"model.path={save_tiny(project.path / 'm', family)}")
    project.assert_each_visit_trained_once("run")
    samples = project.samples("run")
    assert {line["step"] - 1 - version for line in samples for version in line["versions"]} == set(range(bound + 1))
    assert max(line["staleness/max"] for line in run.metrics) == bound
    assert all(line["logprob_gap"] < 1e-4 and line["importance/mean"] > 0.5 for line in run.metrics)
    assert all({"time/learner_idle", "time/sampler_idle", "staleness/mean"} <= line.keys() for line in run.metrics)


def test_stragglers_go_on_under_the_next_weights(project):
    project.train("rollout={max_staleness: 2, max_new_tokens: 300, samples_per_prompt: 16}", "train.steps=6")
    assert any(len(set(line["versions"])) > 1 for line in project.samples("run"))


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
    project.assert_each_visit_trained_once("run")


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
    assert {v for line in project.lines(f"run/eval/step-{steps:06}.jsonl") for v in line["versions"]} == {steps}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sync_that_does_nothing_stops_the_run_however_small_the_update(project, monkeypatch, precision):
    load = Replica.load_now
    monkeypatch.setattr(Replica, "load_now", lambda self, bucket: self.tokens_generated or load(self, bucket))
    with pytest.raises(RunError, match=r"sync after step 1 failed.* checksum"):
        project.train("rollout.max_staleness=1", "train.lr=1e-9", f"model.precision={precision}")
    monkeypatch.setattr(Replica, "load_now", load)
    project.train("rollout.max_staleness=1", "train.lr=1e-9", f"model.precision={precision}")
    project.assert_each_visit_trained_once("run")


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
def test_killed_twice_with_slow_prompts_each_visit_is_trained_once(project):
    (project.path / "slow.py").write_text(SLOW_REWARD)
    configure(project, "reward.functions=slow.py:slow", "rollout.max_staleness=2", "train.epochs=10")
    command = [sys.executable, "-m", "rollgrove", "train", "config.yaml", "checkpoint.every=3"]
    for step in (4, 11):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith(f"step {step:2}/"))
            time.sleep(0.02)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        state = json.loads(max(project.path.glob("run/checkpoints/step-*/state.json")).read_text())
        assert state["state"]["pending_visits"] == list(range(2 * state["step"], 2 * state["step"] + 4))
    assert project.train().summary["prompt_visits"] == 60
    project.assert_each_visit_trained_once("run")


def test_one_process_never_imports_ray(project):
    script = "import rollgrove, sys; rollgrove.train('config.yaml', ['rollout.max_staleness=1'])"
    script += "; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.slow
def test_memory_levels_off_when_the_learner_is_the_slower(project, monkeypatch):
    train, alive = Trainer.train, []

    def slow(trainer, share, lesson):
        time.sleep(0.01)
        if lesson.version % 100 == 99:
            gc.collect()
            alive.append(Counter(type(each) for each in gc.get_objects()))
        return train(trainer, share, lesson)

    monkeypatch.setattr(Trainer, "train", slow)
    sizes = "rollout={max_staleness: 2, samples_per_prompt: 2, max_new_tokens: 3}", "checkpoint.every=0"
    project.train("train.steps=302", *sizes)
    assert 0 < alive[2][Trajectory] <= alive[0][Trajectory] + 12
    assert alive[2][torch.Tensor] < alive[0][torch.Tensor] + 50 and alive[2][asyncio.Task] < 30
