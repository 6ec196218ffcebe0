"""Continuous batching over a paged KV cache: which samples run, which wait, and which are preempted. No tensors.

A running sequence has the KV of all its tokens but the last, which the next decode step reads. So a new sample, a new
turn and a preempted sample all start in the same way: prefill what the prefix cache lacks, then decode.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.page_pool import PagePool, page_hashes
from rollgrove.rollout.requests import RequestState, SampleState

DECODE_STEPS = 16
"""The most decode steps that the GPU makes between two visits of the host."""


class Sequence:
    """A sample with its pages."""

    def __init__(self, sample: SampleState) -> None:
        request = sample.request_state.request
        self.sample = sample
        self.prompt = request.tokens
        self.generated = sample.trajectory.tokens
        self.sampling = request.sampling
        self.seed = int(sample.rng.integers(2**63))
        self.pages: list[int] = []
        self.has_current_kv = True
        """False once the weights have changed under it. No other sequence may then get its pages."""

    def computed_tokens(self) -> Indices:
        """The tokens whose KV it has while it runs."""
        return np.array([*self.prompt, *self.generated][:-1], np.int64)

    def pages_to_decode(self) -> int:
        """How many pages it needs in all, for the next `DECODE_STEPS` steps."""
        generated = min(len(self.generated) + DECODE_STEPS, self.sampling.max_new_tokens)
        return pages_for(len(self.prompt) + generated - 1)

    def pages_at_limit(self) -> int:
        return pages_for(len(self.prompt) + self.sampling.max_new_tokens - 1)


class Prefill(NamedTuple):
    """Compute the KV of `tokens[start:]`. That of the earlier tokens is already in `pages`."""

    tokens: Indices
    start: int
    pages: list[int]


@dataclass
class Schedule:
    """What must happen before the running sequences can decode, in this order."""

    prefills: list[Prefill] = field(default_factory=list)
    """A prefill may read pages that an earlier one writes."""
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    """Source and target. A prompt's last, partly filled page is copied, since each sample goes on writing to it."""


class Scheduler:
    def __init__(self, pages: int, max_rows: int, lengths: LengthStatistics) -> None:
        self.running: list[Sequence] = []
        self.has_cached_turns = False
        self._waiting: deque[Sequence] = deque()
        self._pool = PagePool(pages)
        self._max_rows = max_rows
        self._lengths = lengths

    def add(self, request_states: Iterable[RequestState]) -> None:
        for request_state in request_states:
            sequences = map(Sequence, request_state.samples)
            if request_state.request.high_priority or request_state.request.previous_turn_tokens:
                self._waiting.extendleft(sequences)
            else:
                self._waiting.extend(sequences)

    def schedule(self) -> Schedule:
        """Give each running sequence the pages for its next steps, preempting if need be. Then admit waiting ones."""
        schedule = Schedule()
        if not self._grow_running() and self._waiting:
            self._admit(schedule)
        assert self.running, "the cache is too small for a single sequence"
        return schedule

    def remove_finished(self) -> None:
        for sequence in self.running:
            if sequence.sample.finished:
                self._lengths.record(len(sequence.generated))
                may_have_next_turn = sequence.sample.request_state.request.previous_turn_tokens is not None
                self._release(sequence, keep_cached=may_have_next_turn)
                self.has_cached_turns |= may_have_next_turn
        self.running = [sequence for sequence in self.running if not sequence.sample.finished]

    def weights_changed(self) -> None:
        """Running sequences go on with the KV that they have. No other sequence gets any of it."""
        self._pool.clear_cache()
        self.has_cached_turns = False
        for sequence in self.running:
            sequence.has_current_kv = False

    def restart(self, pages: int, max_rows: int) -> None:
        """Preempt every sequence, and go on with an empty cache of this size."""
        self._waiting.extendleft(reversed(self.running))
        self.running = []
        self.has_cached_turns = False
        self._pool = PagePool(pages)
        self._max_rows = max_rows

    def _grow_running(self) -> bool:
        """Return whether any sequence was preempted. Those with the fewest tokens go first: they lose the least."""
        missing = {sequence: sequence.pages_to_decode() - len(sequence.pages) for sequence in self.running}
        needed = sum(missing.values())
        preempts = needed > self._pool.free
        if preempts:
            self.running.sort(key=lambda sequence: -len(sequence.generated))
        while needed > self._pool.free:
            victim = self.running.pop()
            needed -= missing.pop(victim)
            self._release(victim, keep_cached=True)
            self._waiting.appendleft(victim)
        for sequence, count in missing.items():
            if count:
                sequence.pages += self._pool.allocate(count)
        return preempts

    def _admit(self, schedule: Schedule) -> None:
        """Admit in order, for as long as the cache is expected to hold all running sequences at their peak.

        Reserving `max_new_tokens` for each would leave most of the cache empty, since most completions end earlier.
        """
        generated, limits = _progress(self.running)
        forecast = self._lengths.forecast(generated)
        forecast.add(generated, limits)
        most_growth = sum(sequence.pages_at_limit() - len(sequence.pages) for sequence in self.running)
        last_pages: dict[bytes, int] = {}
        while self._waiting and len(self.running) < self._max_rows:
            sequence = self._waiting[0]
            tokens = sequence.computed_tokens()
            hashes = page_hashes(tokens)
            cached = self._pool.cached_prefix(hashes)
            cost = sequence.pages_to_decode() - self._pool.count_in_use(cached)
            forecast.add(*_progress([sequence]))
            most_growth += sequence.pages_at_limit() - sequence.pages_to_decode()
            # Prompts are counted as if they stayed, which is safe: others are admitted as soon as they leave.
            growth = min(most_growth, forecast.peak_growth() / PAGE_TOKENS)
            if cost + growth > self._pool.free:
                return
            self.running.append(self._waiting.popleft())
            self._pool.share(cached)
            sequence.pages = cached + self._pool.allocate(sequence.pages_to_decode() - len(cached))
            sequence.has_current_kv = True
            self._pool.add_to_cache(hashes, sequence.pages)
            start = len(cached) * PAGE_TOKENS
            if start == len(tokens):
                continue
            last_page = sequence.pages[(len(tokens) - 1) // PAGE_TOKENS]
            twins_page = last_pages.setdefault(tokens.tobytes(), last_page)
            # A twin's full pages are usually cached, but one of them can have been evicted since it was admitted.
            if twins_page == last_page or len(tokens) - start >= PAGE_TOKENS:
                schedule.prefills.append(Prefill(tokens, start, sequence.pages))
            else:
                schedule.page_copies.append((twins_page, last_page))

    def _release(self, sequence: Sequence, keep_cached: bool) -> None:
        if keep_cached and sequence.has_current_kv:
            self._pool.add_to_cache(page_hashes(sequence.computed_tokens()), sequence.pages)
        self._pool.release(sequence.pages)
        sequence.pages = []


def _progress(sequences: list[Sequence]) -> tuple[Indices, Indices]:
    """The tokens that each has generated, and the most that it may."""
    generated = np.array([len(sequence.generated) for sequence in sequences], np.int64)
    return generated, np.array([sequence.sampling.max_new_tokens for sequence in sequences], np.int64)
