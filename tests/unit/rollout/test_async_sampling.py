import copy

import pytest
import torch
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.sampler_contract import CONTEXT, SamplerContract, gap, nudge

from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.builtin.replica import BuiltinBackend, SamplerReplica
from rollgrove.rollout.builtin.sampler import SamplerContext
from rollgrove.rollout.requests import Detokenizer, RequestState
from rollgrove.types import GenerationRequest, SamplingParams


class TestBuiltinEngine(SamplerContract):
    delivery = SamplerReplica, "load_weights"

    @pytest.fixture
    def fleet_for(self):
        def backend(learner, spec, vocabulary, compute):
            sampler_context = SamplerContext(
                vocabulary, MemoryBudgets(1000, 20 * CONTEXT, False), Workload(200, 1000, 8, 8)
            )

            async def start(_):
                return SamplerReplica(
                    spec.model, spec.capabilities, torch.float32, torch.device("cpu"), sampler_context, compute
                )

            async def send(replicas, dtypes):
                for replica in replicas:
                    await replica.load_weights(await learner.gather_weights(dtypes))

            return BuiltinBackend(2, start, send, learner, spec.model, torch.float32)

        return backend


def engine_of(model, cache_tokens, samples):
    policy, _ = choose_policy(model, torch.float32, 100)
    return CpuEngine(policy, MemoryBudgets(100, cache_tokens, False), Workload(4, 6, samples, 2), samples)


def job_of(prompt, samples, urgent=False):
    return RequestState(
        GenerationRequest(prompt, samples, SamplingParams(6), (0,), urgent), Detokenizer(tiny_tokenizer(), frozenset())
    )


def test_a_groups_waiting_samples_never_read_its_old_prompt():
    model = tiny_model(hidden_size=256, intermediate_size=256)  # wide enough for packed copies of the weights
    engine, job, old = engine_of(model, 26, 8), job_of([4, 5, 6, 7], 8), copy.deepcopy(model)
    assert engine.step([job], 0).tokens < 8
    nudge(model, 0.02)
    engine.refresh()
    while job.unfinished:
        engine.step([], 1)
    completions = [sample.trajectory for sample in job.samples]
    partial, fresh = (
        [completion for completion in completions if completion.versions[0] == version] for version in (0, 1)
    )
    assert partial and all(completion.versions == [0, 1, 1, 1, 1, 1] for completion in partial)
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
