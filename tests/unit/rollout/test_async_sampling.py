import copy

import pytest
import torch
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.sampler_contract import CONTEXT, SamplerContract, max_logprob_gap, nudge

from rollgrove.model.detokenizer import Detokenizer
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.replica import BuiltinBackend, SamplerReplica
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams


class TestBuiltinEngine(SamplerContract):
    weight_loading_method = SamplerReplica, "load_weights"

    @pytest.fixture
    def make_backend(self):
        def backend(learner, spec, detokenizer, compute):
            sampler_context = SamplerContext(
                detokenizer, MemoryBudgets(1000, 20 * CONTEXT, False), Workload(200, 1000, 8, 8)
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


def request_state_of(prompt, samples, high_priority=False):
    return RequestState(
        GenerationRequest(prompt, samples, SamplingParams(6), (0,), high_priority),
        Detokenizer(tiny_tokenizer(), frozenset()),
    )


def test_a_groups_waiting_samples_never_read_its_old_prompt():
    model = tiny_model(hidden_size=256, intermediate_size=256)  # wide enough for packed copies of the weights
    engine, state, old = engine_of(model, 26, 8), request_state_of([4, 5, 6, 7], 8), copy.deepcopy(model)
    assert engine.step([state], 0).tokens < 8
    nudge(model, 0.02)
    engine.weights_changed()
    while state.unfinished:
        engine.step([], 1)
    completions = [sample.trajectory for sample in state.samples]
    partial, on_policy = (
        [completion for completion in completions if completion.versions[0] == version] for version in (0, 1)
    )
    assert partial and all(completion.versions == [0, 1, 1, 1, 1, 1] for completion in partial)
    assert (
        max_logprob_gap(model, on_policy, prompt=[4, 5, 6, 7])
        < 1e-4
        < 0.01
        < max_logprob_gap(old, on_policy, prompt=[4, 5, 6, 7])
    )


def test_a_high_priority_request_goes_first_even_with_one_slot():
    engine, states = (
        engine_of(tiny_model(), 10, 4),
        [request_state_of([4, 5], 4), request_state_of([6], 2, high_priority=True)],
    )
    engine.step(states[:1], 0)
    engine.step(states[1:], 0)
    while states[1].unfinished:
        engine.step([], 0)
    assert states[0].unfinished == 3
    while states[0].unfinished:
        engine.step([], 0)
