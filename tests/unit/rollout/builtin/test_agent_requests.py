"""What agents and `rollgrove serve` need from the engines: prefix reuse, full batches, cancellation and streaming."""

import asyncio
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.components import choose_policy
from support.models import tiny_model, tiny_tokenizer
from support.sampler_contract import nudge

from rollgrove import InputError
from rollgrove.data.rendering import common_prefix_length
from rollgrove.model.cuda.inputs import PAGE_TOKENS
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.builtin.cpu.prefix_cache import PrefixCache
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams
from rollgrove.utils.runtime import Runtime, gather

NEVER_STOPS = Detokenizer(tiny_tokenizer(), frozenset())
WORKLOAD = Workload(4000, 700, 8, 8, multi_turn=True)
SYSTEM = np.random.default_rng(0).integers(4, 24, 140).tolist()
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def turn(tokens, limit, number=0, **sampling):
    return GenerationRequest(tokens, 1, SamplingParams(limit, **sampling), (0, number), previous_turn_tokens=0)


@torch.no_grad()
def logprob_error(model, request, completion):
    (expected,) = reference.logprobs(model, [(request.tokens, completion.tokens)], request.sampling.temperature or 1)
    return (expected.cpu() - torch.tensor(completion.logprobs)).abs().max()


def count_tokens(policy):
    """Return a list that gets the number of tokens of each forward pass."""
    passes = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    return passes


@pytest.fixture
def model(engine, request):
    if engine == "cuda":
        request.getfixturevalue("quick_kernels")
        return tiny_model().cuda()
    return tiny_model("olmo-hybrid" if engine == "fallback" else "llama")


def run(model, scenario, workload=WORKLOAD, cache_tokens=20_000):
    """Run `async scenario(sampler)`."""
    runtime = Runtime()
    context = SamplerContext(NEVER_STOPS, MemoryBudgets(100, cache_tokens, False), workload)
    return runtime.run(scenario(BuiltinSampler(choose_policy(model, torch.float32, 200)[0], context, runtime.compute)))


def cpu_engine(model, cache_tokens, workload=WORKLOAD):
    """Return an engine, and the list that counts its tokens."""
    policy = choose_policy(model, torch.float32, 200)[0]
    passes = count_tokens(policy)
    return CpuEngine(policy, MemoryBudgets(100, cache_tokens, False), workload, 1), passes


def step_until_done(engine, requests, after_step=lambda output: None):
    arrivals = states = [RequestState(request, NEVER_STOPS) for request in requests]
    while any(state.unfinished for state in states):
        after_step(engine.step(arrivals, 0))
        arrivals = []
    return [state.samples[0].trajectory for state in states]


def tokens_in_memory(engine):
    batch = [engine.cache.prompts[0].keys, engine.cache.completions[0].keys]
    return engine.prefix_cache.num_tokens + sum(keys.shape[0] * keys.shape[2] for keys in batch)


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=20), st.sampled_from([4, 15, 1000]))
def test_the_prefix_cache_against_a_list_of_sequences(sequences, max_tokens):
    def kv_of(tokens, start, stop):
        # As in a model, a token's KV depends on all tokens before it.
        states = torch.tensor([hash(tuple(tokens[: index + 1])) for index in range(start, stop)]).view(1, -1, 1)
        return [(states, -states)]

    cache = PrefixCache(max_tokens)
    for index, tokens in enumerate(sequences):
        length, pieces = cache.get(np.array(tokens))
        longest = max((common_prefix_length(tokens, earlier) for earlier in sequences[:index]), default=0)
        assert length == longest if max_tokens == 1000 else length <= longest
        if length:
            for side, expected in enumerate(kv_of(tokens, 0, length)[0]):
                assert torch.equal(torch.cat([piece[0][side] for piece in pieces], 1), expected)

        cache.put(np.array(tokens), lambda start, stop, tokens=tokens: kv_of(tokens, start, stop))
        assert cache.get(np.array(tokens))[0] == min(len(tokens), max_tokens)
        assert cache.num_tokens <= max_tokens
    prefixes = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    assert max_tokens < 1000 or cache.num_tokens == len(prefixes)


@pytest.mark.parametrize("engine", ["cpu", ON_GPU])
def test_twenty_turns_and_their_forks_compute_each_token_once(engine, model, monkeypatch):
    prefills = []
    prefill = ModelRunner.prefill

    def counting_prefill(self, cache, schedule, max_tokens):
        prefills.extend(len(item.tokens) - item.start for item in schedule.prefills)
        prefill(self, cache, schedule, max_tokens)

    monkeypatch.setattr(ModelRunner, "prefill", counting_prefill)

    async def scenario(sampler):
        passes = count_tokens(sampler.policy)
        results = []

        async def reply(tokens):
            request = turn(tokens, 3, len(results))
            (completion,) = await sampler.generate(request)
            results.append((request, completion))
            return tokens + completion.tokens

        history = SYSTEM
        for number in range(20):
            history = await reply([*history, 4 + number, 5])
            await asyncio.sleep(0.001)  # the sampler is idle while the agent runs its tool
        await reply([*history[:170], 3, 3])  # a fork from an earlier turn
        await reply([*SYSTEM, 2, 2])  # a summary, or another episode
        await gather(reply([*history, *SYSTEM[:70], last]) for last in (6, 7, 7))  # parallel calls
        return results, sum(passes)

    results, computed = run(model, scenario)
    assert max(logprob_error(model, *result) for result in results) < 1e-4
    sequences = [[*request.tokens, *completion.tokens[:-1]] for request, completion in results]
    if engine == "cpu":
        distinct = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
        # Two of the parallel calls are equal, but each decodes its own completion.
        assert len(distinct) <= computed <= len(distinct) + 2
    else:  # Only full pages are cached.
        assert prefills[0] == len(SYSTEM) + 1
        assert max(prefills[1:20]) < PAGE_TOKENS + 5 and sum(prefills[1:]) < 25 * PAGE_TOKENS


@pytest.mark.parametrize("family", ["gemma2", "gpt-oss"])
def test_reused_prefixes_with_windows_soft_caps_and_sinks(family):
    model = tiny_model(family)
    engine, _ = cpu_engine(model, 20_000)
    for tails in ([[5], [5], [5, 6], [7]], [[5, 6, 8], []]):
        requests = [turn(SYSTEM[:40] + tail, 3, number) for number, tail in enumerate(tails)]
        for request, completion in zip(requests, step_until_done(engine, requests), strict=True):
            assert logprob_error(model, request, completion) < 1e-4


def test_kv_of_older_weights_is_never_reused():
    model = tiny_model()
    engine, _ = cpu_engine(model, 20_000)
    running = RequestState(turn(SYSTEM, 4), NEVER_STOPS)
    engine.step([running], 0)
    nudge(model, 0.05)
    engine.weights_changed()
    while running.unfinished:
        engine.step([], 1)
    request = turn([*SYSTEM, *running.samples[0].trajectory.tokens, 5], 3)
    assert logprob_error(model, request, *step_until_done(engine, [request])) < 1e-4


def test_short_turns_fill_the_batch_although_their_limits_are_long():
    engine, _ = cpu_engine(tiny_model(), 3 * WORKLOAD.longest_sequence)
    states = [RequestState(turn([*SYSTEM[:50], *divmod(n, 8)], 700, n), NEVER_STOPS) for n in range(40)]
    engine.step(states, 0)
    assert engine.step([], 0).tokens == 40


def test_turns_that_outgrow_the_cache_are_preempted_and_sample_the_same(monkeypatch):
    monkeypatch.setattr("rollgrove.rollout.builtin.cpu.scheduler._TURN_RESERVE_TOKENS", 4)
    model = tiny_model()
    workload = Workload(140, 40, 8, 1, multi_turn=True)
    requests = [turn(SYSTEM[n : n + length], 40 - n, n) for n, length in enumerate([3, 9, 30, 5, 140, 60, 7, 8])]
    requests.append(GenerationRequest([4, 5], 7, SamplingParams(9), (1,)))  # a single-turn task in the same run
    expected = step_until_done(cpu_engine(model, 20_000, workload)[0], requests)

    engine, _ = cpu_engine(model, 540, workload)
    batches = []

    def check(output):
        assert tokens_in_memory(engine) <= 540
        batches.append(set(output.samples))

    completions = step_until_done(engine, requests, check)
    assert [completion.tokens for completion in completions] == [completion.tokens for completion in expected]
    assert max(logprob_error(model, *result) for result in zip(requests, completions, strict=True)) < 1e-4
    # Some sample has left the batch, and has come back.
    assert any((batches[n] - batches[n + 1]) & set().union(*batches[n + 1 :]) for n in range(len(batches) - 1))


def test_turns_that_arrive_one_by_one_share_prefills():
    engine, passes = cpu_engine(tiny_model(), 40_000)
    states = [RequestState(turn([4, *divmod(n, 8)], 100, n), NEVER_STOPS) for n in range(46)]
    engine.step(states[:16], 0)
    passes.clear()
    for state in states[16:]:
        engine.step([state], 0)
    assert len(passes) == 30 + 5 and all(state.samples[0].trajectory.tokens for state in states)


@pytest.mark.parametrize("engine", ["cpu", "fallback", ON_GPU])
def test_mixed_settings_streaming_and_failures_leave_other_requests_alone(engine, model):
    options = [{"temperature": 0}, {"temperature": 1.4, "top_k": 3}, {"top_p": 0.6}, {"top_k": 2**70}, {"stop": ("a",)}]
    requests = [turn(SYSTEM[: 5 + n], 17 + n, n, **sampling) for n, sampling in enumerate(options)]
    streamed = []

    def hang_up(_):
        raise ConnectionError

    async def scenario(sampler):
        alone = [await sampler.generate(request) for request in requests]
        bad = [turn([], 3), turn([4], 0), turn([4], 3, top_k=0), turn([4], 3, temperature=1e-44), turn([4] * 4600, 200)]
        calls = [sampler.generate(turn([4], 600), hang_up), *map(sampler.generate, bad)]
        calls += [sampler.generate(requests[0], streamed.append), *map(sampler.generate, requests[1:])]
        assert engine != "cuda" or sampler.policy.features.graphs
        return alone, await asyncio.gather(*calls, return_exceptions=True), sampler.tokens_generated

    alone, results, generated = run(model, scenario)
    assert [type(error) for error in results[:6]] == [ConnectionError, *[InputError] * 5] and generated < 300
    for request, (expected,), (completion,) in zip(requests, alone, results[6:], strict=True):
        assert completion.tokens == expected.tokens and logprob_error(model, request, completion) < 1e-4
    assert len(streamed) > 1 and streamed[-1] == alone[0][0].tokens
    assert all(before == after[: len(before)] != after for before, after in itertools.pairwise(streamed))


@pytest.mark.parametrize("engine", ["cpu", "fallback", ON_GPU])
def test_cancelled_requests_leave_the_batch_and_the_queue(engine, model):
    other = turn(SYSTEM[:9], 20, 1)

    async def scenario(sampler):
        started = asyncio.Event()
        running = asyncio.create_task(sampler.generate(turn(SYSTEM, 600), lambda _: started.set()))
        survivor = asyncio.create_task(sampler.generate(other))
        queued = [asyncio.create_task(sampler.generate(turn([5], 600, n))) for n in range(5)]
        await started.wait()
        for task in (running, *queued):
            task.cancel()
        (completion,) = await survivor
        generated = sampler.tokens_generated

        # The engine also outlives a request that was the only one.
        engine_before = sampler._engine
        started.clear()
        only = asyncio.create_task(sampler.generate(turn(SYSTEM, 600), lambda _: started.set()))
        await started.wait()
        only.cancel()
        await sampler._engine_task
        assert sampler._engine is engine_before and (engine == "fallback" or not engine_before._scheduler.running)
        return completion, generated, sampler.tokens_generated - generated

    completion, first, second = run(model, scenario, Workload(140, 600, 3, 1, multi_turn=True), cache_tokens=1200)
    assert len(completion.tokens) == 20 and logprob_error(model, other, completion) < 1e-4
    assert first < 120 and second < 40
