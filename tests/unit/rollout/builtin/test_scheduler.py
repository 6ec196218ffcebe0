"""The GPU engine's scheduler, page pool and stop checks. None of them needs a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory_plans import planned, qwen_meta_model
from support.models import EOS, TOKENS, tiny_tokenizer
from support.scheduler_simulation import DETOKENIZER, simulate
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS, Scheduler
from rollgrove.rollout.requests import RequestState
from rollgrove.types import GenerationRequest, SamplingParams


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_qwen3_1_7b_on_80_gb_with_512_samples_of_1_to_4k_tokens(seed):
    *_, budgets = planned(qwen_meta_model("1.7B"), 4096, 80)
    rng, statistics = np.random.default_rng(seed), LengthStatistics(4096)
    for step in ("first", "second"):  # the first knows nothing of the lengths
        lengths = rng.integers(1024, 4097, (64, 8))
        counts = simulate(lengths, 200, 4096, budgets.cache_tokens, statistics)
        recomputed = (counts.prefilled - 64 * 199) / lengths.sum()
        read = counts.kv_read / counts.kv_needed
        print(f"{budgets}, {step} step: {counts.decode_steps} steps, {recomputed:.1%} recomputed, KV read {read:.3f}")
        assert counts.decode_steps <= 9500 and recomputed <= 0.1 and read <= 1.1


def test_short_completions_are_not_held_back_by_a_high_limit():
    statistics, lengths = LengthStatistics(4096), np.random.default_rng(0).integers(50, 300, (16, 8))
    simulate(lengths, 20, 4096, 40_000, statistics)  # room for 9 samples at the limit
    assert simulate(lengths, 20, 4096, 40_000, statistics).decode_steps < 400


def test_a_cache_that_holds_every_sample_at_its_limit_runs_them_all_at_once():
    counts = simulate(np.full((8, 8), 16), 40, 16, 64 * PAGE_TOKENS)
    assert (counts.decode_steps, counts.prefilled) == (16, 8 * 39)


class CheckedCache:
    """A fake KV cache that stores a hash of each token's prefix, so that reading a wrong page is detected."""

    def __init__(self, pages):
        self.scheduler = Scheduler(pages, 64, LengthStatistics(200))
        self.slots = {}
        self.version = 0
        self.prefilled = 0

    def step(self, rng):
        earlier = set(self.scheduler.running)
        schedule = self.scheduler.schedule()
        for tokens, start, pages, *_ in schedule.prefills:
            self.prefilled += len(tokens) - start
            for position in range(start, len(tokens)):
                self.write(pages, tokens.tolist(), position)
        for source, target in schedule.page_copies:
            self.slots |= {(target, offset): self.slots.get((source, offset)) for offset in range(PAGE_TOKENS)}
        for sequence in self.scheduler.running:
            new = rng.choice(3, DECODE_STEPS, p=[0.01, 0.97, 0.02]).tolist()
            first = len(sequence.prompt) + len(sequence.generated) - 1
            sequence.sample.extend(new, [0.0] * DECODE_STEPS, self.version)
            tokens = [*sequence.prompt, *sequence.generated]
            for position in range(first, len(tokens) - 1):
                self.write(sequence.pages, tokens, position)
        for sequence in self.scheduler.running:
            tokens = sequence.computed_tokens().tolist()
            found = [self.slots[self.slot(sequence.pages, position)] for position in range(len(tokens))]
            assert [prefix for prefix, _ in found] == [hash(tuple(tokens[: n + 1])) for n in range(len(tokens))]
            assert sequence in earlier or {version for _, version in found} == {self.version}
        self.scheduler.remove_finished()

    def slot(self, pages, position):
        return pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    def write(self, pages, tokens, position):
        self.slots[self.slot(pages, position)] = hash(tuple(tokens[: position + 1])), self.version


def request_state_of(tokens, samples=1, limit=200, **options):
    return RequestState(
        GenerationRequest(tokens, samples, SamplingParams(limit), (len(tokens),), **options), DETOKENIZER
    )


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 63, 64, 65, 66, 129, 140]), st.integers(1, 4)), min_size=1, max_size=5),
    st.integers(0, 14),
    st.sets(st.integers(0, 12), max_size=2),
)
def test_every_sequence_always_reads_its_own_keys(requests, extra_pages, weight_updates):
    cache, rng = CheckedCache(pages_for(340) + extra_pages), np.random.default_rng(0)
    request_states = [request_state_of([1] * length, samples, previous_turn_tokens=0) for length, samples in requests]
    cache.scheduler.add(request_states)
    for step in range(1000):
        if not any(state.unfinished for state in request_states):
            break
        if step in weight_updates:
            cache.version += 1
            cache.scheduler.weights_changed()
        cache.step(rng)
    assert (
        not any(state.unfinished for state in request_states)
        and cache.scheduler._pool.num_free == cache.scheduler._pool.size
    )


def test_groups_prefixes_and_turns_share_pages():
    cache, rng, system = CheckedCache(100), np.random.default_rng(1), [7] * 130
    request_states = [request_state_of([*system, n, n], 8, limit=16, previous_turn_tokens=0) for n in (8, 9)]
    cache.scheduler.add(request_states)
    cache.step(rng)
    assert cache.prefilled == 131 + 3 and cache.scheduler.has_cached_turns
    first_turn = request_state_of([5] * 120, limit=16, previous_turn_tokens=0)
    cache.scheduler.add([first_turn])
    cache.step(rng)
    before, history = cache.prefilled, [5] * 120 + first_turn.samples[0].trajectory.tokens
    cache.scheduler.add([request_state_of([*history, 6, 6], previous_turn_tokens=len(history) - 1)])
    cache.step(rng)
    assert cache.prefilled - before == 120 + 16 + 1 - 2 * PAGE_TOKENS


@pytest.mark.parametrize("filler_pages", range(6, 12))
def test_a_duplicate_sequence_whose_middle_pages_were_evicted_is_prefilled(filler_pages):
    """A sequence's first page is evicted. Its later pages are then evicted between two identical requests."""
    cache, always_one = CheckedCache(16), SimpleNamespace(choice=lambda _, size, p: np.ones(size, int))
    prompt = [5] * PAGE_TOKENS
    history = [*prompt, *[1] * 150, 6]
    rounds = [
        [(prompt, 16), ([7] * 6 * PAGE_TOKENS, 40), (prompt, 150)],
        [([9] * filler_pages * PAGE_TOKENS, 1)],
        [(history, 16), ([8] * 3 * PAGE_TOKENS, 16), (history, 16)],
    ]
    for requests in rounds:
        request_states = [request_state_of(tokens, limit=limit, previous_turn_tokens=0) for tokens, limit in requests]
        cache.scheduler.add(request_states)
        while any(state.unfinished for state in request_states):
            cache.step(always_one)
    assert [len(state.samples[0].trajectory.tokens) for state in request_states] == [16] * 3


def test_a_high_priority_request_goes_first():
    scheduler, request_states = (
        Scheduler(4, 1, LengthStatistics(200)),
        [request_state_of([1, 2], 3), request_state_of([3], high_priority=True)],
    )
    scheduler.add(request_states)
    scheduler.schedule()
    assert [sequence.sample.request_state for sequence in scheduler.running] == request_states[1:]


def byte_detokenizer():
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return Detokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), frozenset())


def assert_extend_is_append(detokenizer, tokens, sampling, size):
    one_by_one, at_once = (
        RequestState(GenerationRequest([4], 1, sampling, (0,)), detokenizer).samples[0] for _ in range(2)
    )
    taken = 0
    for token in tokens:
        if not one_by_one.finished:
            one_by_one.append(token, -token, 3)
    for chunk in (tokens[start : start + size] for start in range(0, len(tokens), size)):
        if not at_once.finished:
            taken += at_once.extend(chunk, [-token for token in chunk], 3)
    assert (at_once.trajectory, taken) == (one_by_one.trajectory, len(one_by_one.trajectory.tokens))


WORDS, BYTES = Detokenizer(tiny_tokenizer(), frozenset([EOS])), byte_detokenizer()


@given(
    st.lists(
        st.sampled_from([TOKENS.index(token) for token in ("1", "2", "ab", "a", "<user>")] * 9 + [EOS]), max_size=40
    ),
    st.lists(st.sampled_from(["12a", "b1", "<user>2", "2222"]), max_size=2),
    st.integers(1, 45),
    st.integers(1, 16),
)
def test_tokens_that_arrive_together_are_cut_where_single_ones_would_be(tokens, stop, limit, size):
    assert_extend_is_append(WORDS, tokens, SamplingParams(limit, stop=tuple(stop)), size)


@given(st.text("a😀é\n", max_size=12), st.sampled_from(["\n", "é\n", "😀a"]), st.integers(1, 16))
def test_that_also_holds_when_they_end_inside_a_character(text, stop, size):
    assert_extend_is_append(BYTES, list(text.encode()), SamplingParams(99, stop=(stop,)), size)
