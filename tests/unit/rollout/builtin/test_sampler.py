from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.components import choose_policy, sample
from support.models import EOS, TOKENS, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollgrove import RunError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.rollout.builtin.cpu.engine import CpuEngine
from rollgrove.rollout.builtin.cpu.kv_cache import fit_capacity
from rollgrove.rollout.builtin.sampling import sample_tokens
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams

PROMPTS = [[4, 5, 6, 7, 8, 9, 10], [4, 5, 11], [12], [4, 5, 11]]


def requests(sampling, samples=6, seed=0):
    return [GenerationRequest(prompt, samples, sampling, (seed, number)) for number, prompt in enumerate(PROMPTS)]


def tokens_of(groups):
    return [[completion.tokens for completion in group] for group in groups]


def sample_each_row(logits, sampling):
    rows = range(len(logits))
    return sample_tokens(logits.clone(), sampling, rows, [np.random.default_rng(row) for row in rows])


@pytest.mark.parametrize("options", [{"temperature": 0.5}, {"temperature": 1.5}, {"top_k": 5}, {"top_p": 0.7}])
def test_a_logprob_is_over_the_whole_vocabulary_at_the_temperature(options):
    model, sampling = tiny_model(), SamplingParams(10, **options)
    for prompt, group in zip(PROMPTS, sample(model, requests(sampling)), strict=True):
        expected = reference.logprobs(
            model, [(prompt, completion.tokens) for completion in group], sampling.temperature
        )
        for completion, logprobs in zip(group, expected, strict=True):
            assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_k": 10_000}, [0.4, 0.3, 0.2, 0.1]),
        ({"top_p": 0.75}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 3 / 7, 0, 0]),
        ({"temperature": 0.0}, [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(options, expected):
    token_ids, draws = [299, 3, 4, 130], 10_000  # within one bucket and across buckets
    logits = torch.full((draws, 300), -torch.inf)
    logits[:, token_ids] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    seen = Counter(sample_each_row(logits, SamplingParams(1, **options))[0])
    assert set(seen) == {token for token, share in zip(token_ids, expected, strict=True) if share}
    assert [seen[token] / draws for token in token_ids] == pytest.approx(expected, abs=0.02)


def test_a_nucleus_of_thousands_of_tokens():
    logits = torch.linspace(0, -1, 4000).repeat(2000, 1)
    last_inside = int((logits[0].softmax(0).cumsum(0) < 0.8).sum())
    assert last_inside - 30 < max(sample_each_row(logits, SamplingParams(1, top_p=0.8))[0]) <= last_inside


def test_rounding_does_not_change_what_is_drawn():
    logits, noise = torch.randn(2, 500, 50_000, generator=torch.Generator().manual_seed(0))
    assert sample_each_row(logits, SamplingParams(1))[0] == sample_each_row(logits + 1e-5 * noise, SamplingParams(1))[0]


@pytest.mark.slow
def test_samples_depend_on_their_stream_alone():
    model, sampling = tiny_model(), SamplingParams(80)
    together = tokens_of(sample(model, requests(sampling)))
    assert together == tokens_of(sample(model, requests(sampling), cache_tokens=87, prefill_tokens=1))
    assert together == tokens_of(sample(model, requests(sampling), cache_tokens=500))
    assert together == [tokens_of(sample(model, [request]))[0] for request in requests(sampling)]
    assert [group[:2] for group in together] == tokens_of(sample(model, requests(sampling, samples=2)))
    assert together != tokens_of(sample(model, requests(sampling, seed=1)))
    assert together[1] != together[3]
    assert all(len(set(map(tuple, group))) > 1 for group in together)


def test_completions_that_outgrow_the_first_cache():
    model = tiny_model()
    for prompt, group in zip(PROMPTS, sample(model, requests(SamplingParams(150), 2), stop_ids=()), strict=True):
        (expected,) = reference.logprobs(model, [(prompt, group[1].tokens)])
        assert group[1].logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_requests_with_different_settings_share_a_batch():
    model = tiny_model()
    mixed = [
        GenerationRequest([4, 5], 3, SamplingParams(5, 0.0), (0,)),
        GenerationRequest([6], 3, SamplingParams(9, 1.3, top_k=4), (1,)),
    ]
    assert tokens_of(sample(model, mixed)) == [tokens_of(sample(model, [request]))[0] for request in mixed]


def test_finish_reasons():
    completions = [
        completion for group in sample(tiny_model(), requests(SamplingParams(12), 16)) for completion in group
    ]
    assert {completion.finish_reason for completion in completions} == {"stop", "length"}
    for completion in completions:
        assert EOS not in completion.tokens[:-1]
        assert (completion.finish_reason == "stop") == (completion.tokens[-1] == EOS)
        assert completion.finish_reason == "stop" or len(completion.tokens) == 12
        assert completion.text == "".join(TOKENS[token] for token in completion.tokens if token > 3)
        assert completion.loss_mask == [True] * len(completion.tokens)


@pytest.mark.parametrize(
    ("stop", "length", "text"),
    [(["2a"], 3, "12a"), (["b3"], 4, "12ab3"), (["4", "2"], 2, "12"), (["<user>"], 5, "12ab3"), (["12ab"], 3, "12ab")],
)
def test_a_stop_string_ends_the_completion_even_inside_a_token(stop, length, text):
    request = GenerationRequest([4], 1, SamplingParams(20, stop=tuple(stop)), (0,))
    (completion,) = RequestState(request, Detokenizer(tiny_tokenizer(), frozenset([EOS]))).samples
    for token in ["1", "2", "ab", "3", "<user>", "4"]:
        if not completion.finished:
            completion.append(TOKENS.index(token), 0.0, 0)
    assert (len(completion.trajectory.tokens), completion.trajectory.text, completion.trajectory.finish_reason) == (
        length,
        text,
        "stop",
    )


def test_a_stop_string_after_a_character_of_several_byte_tokens():
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    detokenizer = Detokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), frozenset())
    (completion,) = RequestState(GenerationRequest([4], 1, SamplingParams(20, stop=("\n",)), (0,)), detokenizer).samples
    for byte in "a😀\n".encode():
        completion.append(byte, 0.0, 0)
    assert completion.finished and completion.trajectory.text == "a😀\n"


def test_2048_samples_stay_within_the_cache_and_prefill_each_prompt_once():
    policy, _ = choose_policy(tiny_model(), torch.float32, 100)
    input_sizes, batch_sizes = [], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: input_sizes.append(ids[0].numel()))
    engine = CpuEngine(policy, MemoryBudgets(20, 1500, False), Workload(20, 16, 64, 32), 64)
    prefill_batch = engine._runner._prefill_batch
    prefill_sizes = []

    def recording_prefill_batch(slots):
        prompts = prefill_batch(slots)
        prefill_sizes.append(input_sizes[-1])
        return prompts

    engine._runner._prefill_batch = recording_prefill_batch
    detokenizer = Detokenizer(tiny_tokenizer(), frozenset([0, 1, 2]))
    prompts = np.random.default_rng(0).integers(len(TOKENS), size=(32, 20)).tolist()
    arrivals = states = [
        RequestState(GenerationRequest(prompt, 64, SamplingParams(16), (n,)), detokenizer)
        for n, prompt in enumerate(prompts)
    ]
    while any(state.unfinished for state in states):
        batch_sizes.append(engine.step(arrivals, 0).tokens)
        arrivals = []
        layer_kvs = [engine.cache.prompts[0].keys, engine.cache.completions[0].keys]
        assert sum(layer_kv.shape[0] * layer_kv.shape[2] for layer_kv in layer_kvs) <= 1500
    assert sum(input_sizes) < 32 * 20 + sum(
        len(completion.trajectory.tokens) - 1 for state in states for completion in state.samples
    )
    assert sum(prefill_sizes) == 32 * 20
    # Waiting samples take the places of finished ones, so the batch stays nearly full until the end.
    assert np.mean(batch_sizes[:-16]) > 0.9 * engine.cache.capacity.rows


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 100), st.integers(0, 10**6))
def test_the_cache_never_exceeds_its_budget(prompt, completion, samples, extra_tokens):
    budget = prompt + completion + extra_tokens
    capacity = fit_capacity(budget, 256, Workload(prompt, completion, samples, 1), samples)
    assert capacity.slots >= 1 and 1 <= capacity.rows <= 256
    assert capacity.slots * prompt + capacity.rows * completion <= budget


@pytest.mark.parametrize("sampling", [SamplingParams(1), SamplingParams(1, 0.0), SamplingParams(1, top_p=0.5)])
def test_logits_that_are_not_finite_stop_the_run(sampling):
    with pytest.raises(RunError, match="diverged"):
        sample_each_row(torch.full((2, 30), torch.nan), sampling)
