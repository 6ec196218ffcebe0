import copy

import pytest
import torch
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.sampler_contract import CONTEXT, SamplerContract, gap, nudge

from rollgrove.plan.budgets import Budgets, Workload
from rollgrove.rollout.builtin.cpu.engine import TreeEngine
from rollgrove.rollout.builtin.replica import Replica, ReplicaFleet
from rollgrove.rollout.builtin.sampler import Workshop
from rollgrove.rollout.requests import Job, Vocabulary
from rollgrove.types import Request, Sampling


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
