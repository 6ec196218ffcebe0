"""The paged engine on a GPU, against tests/support/reference.py."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from support import reference
from support.components import choose_policy, sample, uneven_groups
from support.models import EOS, FAST, TOKENS, tiny_model, tiny_tokenizer
from support.sampler_contract import nudge

from rollgrove import RunError
from rollgrove.model.cuda import linear
from rollgrove.model.cuda.inputs import PAGE_TOKENS
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.fallback_policy import FallbackPolicy
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cuda.graphs import DecodeGraphs
from rollgrove.rollout.builtin.cuda.kv_cache import PagedKVCache
from rollgrove.rollout.builtin.cuda.model_runner import ModelRunner
from rollgrove.rollout.builtin.cuda.scheduler import Scheduler
from rollgrove.rollout.builtin.engines import SamplerContext
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.types import GenerationRequest, SamplingParams
from rollgrove.utils.runtime import Runtime, gather

pytestmark = pytest.mark.gpu
LONG = [4 + number * 7 % 20 for number in range(150)]


def errors(model, requests, groups):
    """Return the absolute error of every token's log-prob."""
    found = []
    for request, completions in zip(requests, groups, strict=True):
        pairs = [(request.tokens, completion.tokens) for completion in completions]
        with torch.no_grad():
            expected = torch.cat(reference.logprobs(model, pairs, request.sampling.temperature or 1.0)).cpu()
        found.append(
            torch.tensor([logprob for completion in completions for logprob in completion.logprobs]) - expected
        )
    return torch.cat(found).abs()


def tokens_of(groups):
    return [[completion.tokens for completion in group] for group in groups]


def across_pages(new_tokens=20, samples=3, **sampling):
    """Prompts that end around page boundaries, and share their first pages."""
    lengths = 1, PAGE_TOKENS - 3, PAGE_TOKENS, PAGE_TOKENS + 1, 150
    return [
        GenerationRequest(LONG[:length], samples, SamplingParams(new_tokens, **sampling), (length,))
        for length in lengths
    ]


def count_calls(monkeypatch, owner, name):
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))
    return calls


@pytest.mark.parametrize("family", FAST)
def test_logprobs_of_every_family(family, quick_kernels):
    model = tiny_model(family).cuda()
    requests = across_pages(8, 2, temperature=0.8)
    assert errors(model, requests, sample(model, requests, prefill_tokens=100)).max() < 1e-4
    assert 0 < errors(model, requests, sample(model, requests, dtype=torch.bfloat16)).mean() < 0.05


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("qwen3", torch.bfloat16, 0.15), ("gemma2", torch.float32, 1e-4), ("gpt-oss", torch.float32, 1e-4)],
)
def test_logprobs_through_the_triton_kernels(family, dtype, tolerance):
    model = tiny_model(family).cuda()
    requests = [GenerationRequest(LONG[: PAGE_TOKENS - 1], 2, SamplingParams(4, 0.8, top_p=0.9), (0,))]
    assert errors(model, requests, sample(model, requests, dtype=dtype, stop_ids=())).max() < tolerance


def test_a_planted_wrong_page_is_seen(quick_kernels, monkeypatch):
    def from_the_last_prompt(cache, pairs, copy_pages=PagedKVCache.copy_pages):
        copy_pages(cache, [(pairs[-1][0], target) for _, target in pairs])

    monkeypatch.setattr(PagedKVCache, "copy_pages", from_the_last_prompt)
    model = tiny_model().cuda()
    requests = [GenerationRequest(LONG[n : n + 70], 2, SamplingParams(4), (n,)) for n in (0, 1)]
    assert errors(model, requests, sample(model, requests)).max() > 0.01


def test_samples_depend_on_their_stream_alone(quick_kernels, monkeypatch):
    model = tiny_model().cuda()
    requests = across_pages(70, 2, top_k=12)[::2]
    together = sample(model, requests, stop_ids=())
    assert all(len({tuple(completion.tokens) for completion in group}) == 2 for group in together)
    assert tokens_of(sample(model, requests[1:2], stop_ids=())) == tokens_of(together)[1:2]
    # Admit without foresight, so that the cache overflows.
    monkeypatch.setattr("rollgrove.rollout.builtin.cuda.length_forecast.Forecast.peak_growth", lambda _: 0)
    releases = count_calls(monkeypatch, Scheduler, "_release")
    preempted = sample(model, requests, stop_ids=(), cache_tokens=8 * PAGE_TOKENS, prefill_tokens=50)
    assert len(releases) > 6 and tokens_of(preempted) == tokens_of(together)
    assert errors(model, requests, preempted).max() < 1e-4
    # In bf16, keys from a prefill are rounded differently, which can change a draw.
    releases.clear()
    in_bf16 = sample(model, requests, stop_ids=(), cache_tokens=8 * PAGE_TOKENS, dtype=torch.bfloat16)
    assert len(releases) > 6 and errors(model, requests, in_bf16).mean() < 0.05


def test_requests_with_different_settings_share_a_batch(quick_kernels):
    model = tiny_model().cuda()
    settings = [SamplingParams(5, 0.0), SamplingParams(19, 1.3, top_k=2), SamplingParams(9, top_p=0.01)]
    requests = [GenerationRequest([4, 5 + n], 3, sampling, (n,)) for n, sampling in enumerate(settings)]
    groups = sample(model, requests, stop_ids=())
    assert errors(model, requests, groups).max() < 1e-4
    for request, group, most_likely in zip(requests, groups, (1, 2, 1), strict=True):
        for completion in group:
            tokens = torch.tensor([[*request.tokens, *completion.tokens]]).cuda()
            allowed = model(tokens).logits[0, 1:-1].topk(most_likely).indices
            assert len(completion.tokens) == request.sampling.max_new_tokens
            assert (allowed == tokens[0, 2:, None]).any(1).all()


def test_stop_tokens_strings_and_limits_cut_at_the_exact_token(quick_kernels):
    model = tiny_model().cuda()
    (whole,) = sample(model, [GenerationRequest([4, 5], 40, SamplingParams(40, 2.0), (0,))], stop_ids=())
    (cut,) = sample(model, [GenerationRequest([4, 5], 40, SamplingParams(21, 2.0, stop=("b",)), (0,))])
    endings = set()
    for full, completion in zip(whole, cut, strict=True):
        stops = [n + 1 for n, token in enumerate(full.tokens[:21]) if token == EOS or TOKENS[token] in ("b", "ab")]
        assert completion.tokens == full.tokens[: min([*stops, 21])] and len(completion.logprobs) == len(
            completion.tokens
        )
        assert completion.finish_reason == ("stop" if stops else "length")
        endings.add("eos" if completion.tokens[-1] == EOS else completion.finish_reason)
    assert endings == {"eos", "stop", "length"}


def run_with_sampler(model, scenario, dtype=torch.bfloat16, workload=None, on_retry=None, cache_tokens=10_000):
    """Run `async scenario(sampler)` on a sampler that reads the model's own weights."""
    runtime = Runtime()
    policy = choose_policy(model, dtype, 200)[0]
    budgets = MemoryBudgets(1000, cache_tokens, False)
    vocabulary = Detokenizer(tiny_tokenizer(), frozenset())
    sampler_context = SamplerContext(vocabulary, budgets, workload or Workload(150, 20, 3, 5), on_retry=on_retry)
    return runtime.run(scenario(BuiltinSampler(policy, sampler_context, runtime.compute)))


def errors_after_updates(monkeypatch):
    """The mean error in each of three steps, with the graphs that were captured and the caches that are still held."""
    model = tiny_model("qwen2").cuda()
    requests = across_pages(6)[-2:]
    found = []
    captures = count_calls(monkeypatch, DecodeGraphs, "_capture")
    caches = []
    blockers = []
    allocate = ModelRunner.allocate_cache

    def allocate_elsewhere(runner, pages):
        cache = allocate(runner, pages)
        blockers.append(cache.layers[0].keys.fill_(torch.nan))  # so the next one can't have this address
        caches.append(weakref.ref(cache.layers[0].values))
        return cache

    async def scenario(sampler):
        for version in (1, 2, 3):
            found.append(errors(model, requests, await gather(map(sampler.generate, requests))).mean())
            await sampler.release_memory()
            assert not any(cache() is not None for cache in caches)
            nudge(model, 0.05)
            await sampler.update_weights(version)

    monkeypatch.setattr(ModelRunner, "allocate_cache", allocate_elsewhere)
    gc.disable()  # the learner needs the memory at once
    try:
        run_with_sampler(model, scenario)
    finally:
        gc.enable()
    return found, len(captures), len(caches)


def test_graphs_last_across_weight_updates_and_new_caches(quick_kernels, monkeypatch):
    found, captures, caches = errors_after_updates(monkeypatch)
    assert max(found) < 0.05 and (captures, caches) == (1, 3)


def test_planted_stale_weights_in_a_graph_are_seen(quick_kernels, monkeypatch):
    old_copies = []

    def not_in_place(old, master):
        old_copies.append(old)
        return master.to(torch.bfloat16)

    monkeypatch.setattr(linear, "_refreshed", not_in_place)
    assert errors_after_updates(monkeypatch)[0][-1] > 0.1


def test_a_graph_that_differs_from_the_eager_step_stops_the_run(quick_kernels):
    model = tiny_model().cuda()
    calls = itertools.count()

    def depends_on_python(_module, _inputs, output):
        return output * (1 + next(calls) % 2) if torch.is_inference_mode_enabled() else output

    model.model.norm.register_forward_hook(depends_on_python)
    with pytest.raises(RunError, match=r"as a CUDA graph.*rollout\.cuda_graphs=false"):
        sample(model, across_pages(2))


def test_no_garbage_is_collected_during_a_capture(quick_kernels):
    model = tiny_model().cuda()
    states = []
    model.model.norm.register_forward_hook(
        lambda *_: states.append((torch.cuda.is_current_stream_capturing(), gc.isenabled()))
    )
    sample(model, across_pages(2)[:1])
    assert set(states) == {(False, True), (True, False)} and gc.isenabled()


def test_logits_that_are_not_finite_stop_the_run(quick_kernels):
    model = tiny_model().cuda()

    async def scenario(sampler):
        model.lm_head.weight.detach()[3] = torch.nan
        await sampler.generate(GenerationRequest([4, 5], 2, SamplingParams(3), (0,)))

    with pytest.raises(RunError, match="diverged"):
        run_with_sampler(model, scenario)


def fail(monkeypatch, owner, name, calls):
    """Run out of memory in these calls, after they have done their work."""
    method = getattr(owner, name)
    numbers = itertools.count(1)

    def failing(*args, **kwargs):
        result = method(*args, **kwargs)
        if next(numbers) in calls:
            # A capture allocates outside torch's allocator.
            raise RuntimeError("CUDA error: out of memory") if name == "_step" else torch.OutOfMemoryError("injected")
        return result

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("family", "owner", "name", "calls"),
    [
        ("llama", ModelRunner, "allocate_cache", [1, 2]),
        ("llama", ModelRunner, "prefill", [1]),
        ("llama", ModelRunner, "_step", [2]),  # during the capture
        ("llama", ModelRunner, "decode", [2]),
        ("olmo-hybrid", FallbackPolicy, "next_logits", [9]),
    ],
)
def test_running_out_of_memory_is_retried_with_the_same_samples(
    family, owner, name, calls, quick_kernels, monkeypatch, caplog
):
    caplog.set_level("INFO", logger="rollgrove.rollout.builtin.cuda.engine")
    model = tiny_model(family).cuda()
    requests = across_pages(20, 2)[1::3]
    notices = []

    async def scenario(sampler):
        return await gather(map(sampler.generate, requests))

    async def scenario_with_faults(sampler):
        fail(monkeypatch, owner, name, calls)
        return await scenario(sampler)

    expected = run_with_sampler(model, scenario, torch.float32)
    groups = run_with_sampler(model, scenario_with_faults, torch.float32, on_retry=notices.append)
    assert tokens_of(groups) == tokens_of(expected) and errors(model, requests, groups).max() < 1e-4
    assert len(notices) == 1 and "set rollout.cache_tokens to" in notices[0]
    if owner is not FallbackPolicy:  # which runs in another engine
        assert "retry 1 with" in caplog.text and "sampling succeeded at retry" in caplog.text


@pytest.mark.parametrize("on_retry", [None, print], ids=["on a rank", "in one process"])
def test_memory_that_never_suffices_is_an_error(on_retry, quick_kernels, monkeypatch):
    fail(monkeypatch, ModelRunner, "allocate_cache", range(100) if on_retry else [1])
    with pytest.raises(torch.OutOfMemoryError):
        run_with_sampler(tiny_model().cuda(), lambda sampler: sampler.generate(across_pages()[0]), on_retry=on_retry)


def test_a_prompt_is_computed_once_for_its_group(quick_kernels):
    model = tiny_model().cuda()
    fed = []
    requests = [
        GenerationRequest(group.prompt.tokens, 6, SamplingParams(1), (n,)) for n, group in enumerate(uneven_groups())
    ]

    async def scenario(sampler):
        embeddings = sampler._policy.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
        await gather(map(sampler.generate, requests))

    run_with_sampler(copy.deepcopy(model), scenario, workload=Workload(11, 1, 6, 5))
    assert fed[1] == sum(len(request.tokens) - 1 for request in requests) and set(fed[2:]) == {32}
