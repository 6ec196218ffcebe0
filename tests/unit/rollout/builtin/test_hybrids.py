"""Recurrent states in both engines: forks, small caches, later turns, preemption and weight updates."""

import numpy as np
import pytest
import torch
from support import reference
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.sampler_contract import nudge

from rollgrove.model.cuda.inputs import PAGE_TOKENS
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.recurrent.sizes import tokens_per_state
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.scheduler import CpuScheduler
from rollgrove.rollout.builtin.cuda.scheduler import Scheduler
from rollgrove.rollout.builtin.engines import EngineFactory, SamplerContext
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

NEVER_STOPS = Detokenizer(tiny_tokenizer(), frozenset())
TEXT = np.random.default_rng(0).integers(4, 24, 400).tolist()
EPISODES = Workload(400, 40, 2, 2, multi_turn=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("quick_kernels")
    return request.param


class Sampler:
    """An engine that checks the log-probs of what it samples, and counts the tokens that it prefills."""

    def __init__(self, device, workload, cache_tokens=100_000, family="qwen3.5"):
        self.model = tiny_model(family).to(device)
        policy, reason = choose_policy(self.model, torch.float32, 500)
        assert reason is None
        self.passes = []
        policy.model.model.register_forward_pre_hook(lambda _, __, keywords: self._count(keywords), with_kwargs=True)
        context = SamplerContext(NEVER_STOPS, MemoryBudgets(100, cache_tokens, False), workload)
        self.engine = EngineFactory(policy, context).new_engine(group([4], workload.samples_per_prompt, 1))

    def _count(self, keywords):
        if type(keywords["layout"]).__name__ in ("PrefillLayout", "ExtendLayout"):
            self.passes.append(keywords["input_ids"].numel())

    def finish(self, states, arrivals):
        while any(state.unfinished for state in states):
            self.engine.step(arrivals, 0)
            arrivals = []

    def run(self, *requests):
        """Return the last request's tokens with its last completion, and the number of prefilled tokens."""
        self.passes.clear()
        states = [RequestState(request, NEVER_STOPS) for request in requests]
        self.finish(states, states)
        for state in states:
            assert self.error(state) < 1e-4
        return [*requests[-1].tokens, *states[-1].samples[-1].trajectory.tokens], sum(self.passes)

    @torch.no_grad()
    def error(self, state):
        pairs = [(state.request.tokens, sample.trajectory.tokens) for sample in state.samples]
        expected = torch.cat(reference.logprobs(self.model, pairs, state.request.sampling.temperature)).cpu()
        return (expected - torch.tensor([p for each in state.samples for p in each.trajectory.logprobs])).abs().max()


def group(tokens, samples, limit):
    """At a low temperature, the samples part only after some tokens."""
    return GenerationRequest(tokens, samples, SamplingParams(limit, 0.3), (len(tokens),))


def turn(tokens, limit=3, number=0):
    return GenerationRequest(tokens, 1, SamplingParams(limit), (number,), previous_turn_tokens=0)


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
def test_a_group_computes_its_prompt_once(device, family):
    lengths = 1, 2, PAGE_TOKENS, PAGE_TOKENS + 1, 2 * PAGE_TOKENS + 1, 150
    requests = [group(TEXT[n : n + length], 3, 3 + 4 * n) for n, length in enumerate(lengths)]
    _, prefilled = Sampler(device, Workload(150, 23, 3, 6), family=family).run(*requests)
    assert sum(lengths) - len(lengths) - 1 <= prefilled <= sum(lengths)


@pytest.mark.parametrize("states", [0, 6])
def test_states_count_against_the_cache_and_late_samples_still_share_the_prompt(device, states):
    state_tokens = tokens_per_state(tiny_model("qwen3.5").config, 4)
    sampler = Sampler(device, Workload(150, 5, 6, 2), cache_tokens=155 + states * state_tokens)
    _, prefilled = sampler.run(group(TEXT[:150], 6, 5), group(TEXT[1:140], 6, 4))
    assert prefilled <= 289 + (10 * 21 if device == "cuda" else 0)  # on a GPU, each repeats the last partial page
    if device == "cpu":
        held = len(sampler.engine.cache.states.rows) + len(sampler.engine.cache.states.prompts)
    else:
        held = len(sampler.engine._cache.states._states) - 1
    assert 2 <= held <= max(2, states)


def test_later_turns_start_from_a_kept_state(device):
    sampler = Sampler(device, EPISODES)
    slack = PAGE_TOKENS if device == "cuda" else 0  # a GPU keeps states only after full pages of a prompt
    history, _ = sampler.run(turn(TEXT[:200]))
    assert sampler.run(turn(history + TEXT[:9]))[1] <= 10 + slack
    assert sampler.run(turn(TEXT[:200], number=1))[1] <= 1 + slack

    # A request that parts where no state was kept starts over, and leaves a state there for the next one.
    assert sampler.run(turn([*TEXT[:140], 0, 1]))[1] >= 141
    assert sampler.run(turn([*TEXT[:140], 1, 1]))[1] <= 2 + slack

    nudge(sampler.model, 0.02)
    sampler.engine.weights_changed()
    assert sampler.run(turn(history + TEXT[:9]))[1] >= len(history) + 8


def test_turns_that_arrive_together_share_their_prefixes(device):
    sampler = Sampler(device, Workload(400, 40, 2, 4, multi_turn=True))
    prompts = [TEXT[:150], TEXT[:150], TEXT[:149], [*TEXT[:140], 0], [*TEXT[:140], 1], [*TEXT[:70], 0], TEXT[:151]]
    _, prefilled = sampler.run(*(turn(tokens, number=number) for number, tokens in enumerate(prompts)))
    assert prefilled == 154 if device == "cpu" else prefilled < sum(map(len, prompts)) * 0.6
    sampler.run(turn([*TEXT[:149], 0]), turn([*TEXT[:100], 1]), turn([*TEXT[:140], 0, 0]), turn([*TEXT[:140], 2]))


def test_preempted_turns_continue_from_the_right_state(device, monkeypatch):
    # Admit without foresight, so that the cache overflows.
    monkeypatch.setattr("rollgrove.rollout.builtin.cuda.length_forecast.Forecast.peak_growth", lambda _: 0)
    monkeypatch.setattr("rollgrove.rollout.builtin.cpu.scheduler._TURN_RESERVE_TOKENS", 2)
    owner, method = (CpuScheduler, "_remove_running") if device == "cpu" else (Scheduler, "_release")
    removals = []
    remove = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given, **named: removals.append(1) or remove(*given, **named))
    sampler = Sampler(device, Workload(40, 36, 1, 4, multi_turn=True), cache_tokens=300, family="lfm2")
    sampler.run(*(turn(TEXT[number : number + 40], 36, number) for number in range(4)))
    assert len(removals) > (0 if device == "cpu" else 4)


def test_a_running_sample_keeps_its_state_through_a_weight_update_and_nobody_reuses_it(device):
    sampler = Sampler(device, EPISODES)
    state = RequestState(turn(TEXT[:70], 20), NEVER_STOPS)
    sampler.engine.step([state], 0)
    sampler.engine.weights_changed()
    sampler.finish([state], [])
    assert sampler.error(state) < 1e-4
    assert sampler.run(turn(TEXT[:70] + state.samples[0].trajectory.tokens))[1] >= 89
