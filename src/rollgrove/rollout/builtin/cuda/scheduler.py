"""Continuous batching over a paged KV cache: which sequences run, which wait, and which are preempted.

The design is that of vLLM's scheduler, where a page is called a block. This module uses no tensors.

A running sequence has the KV of all its tokens except the last, which is the input of the next decode step. So a new
sample, a new turn and a preempted sample all start in the same way: prefill what is not in the prefix cache, then
decode.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda.inputs import PAGE_TOKENS, ZERO_STATE_SLOT, pages_for
from rollgrove.rollout.builtin.cuda.length_forecast import LengthStatistics
from rollgrove.rollout.builtin.cuda.page_pool import PagePool, page_hashes
from rollgrove.rollout.builtin.cuda.state_pool import PrefillStates, StatePool
from rollgrove.rollout.requests import RequestState, SampleState
from rollgrove.rollout.routing import SampleRouting
from rollgrove.utils.images import PromptImages

DECODE_STEPS = 16
"""The largest number of decode steps that the GPU runs between two calls of the scheduler (multi-step scheduling)."""


class Sequence:
    """A sample, together with the pages that hold its KV."""

    def __init__(self, sample: SampleState) -> None:
        request = sample.request_state.request
        self.sample = sample
        self.prompt = sample.request_state.keyed_prompt
        self.images = request.images
        self.generated = sample.trajectory.tokens
        """The sample's own list of generated tokens, not a copy, so it grows as the sample does."""
        self.sampling = request.sampling
        self.seed = int(sample.rng.integers(2**63))
        self.pages: list[int] = []
        """The page table: the ids of its pages, in token order. It is empty while the sequence waits."""
        self.has_current_kv = True
        """False if the weights have changed while it ran. Its pages must then not enter the prefix cache."""
        self.state_slot = ZERO_STATE_SLOT
        """The slot of its recurrent state, while it runs in a hybrid model."""
        self.reusable_pages: int | None = None
        """In a hybrid model, the number of its pages up to its last snapshot. No other sequence can use later ones."""

    def computed_tokens(self) -> Indices:
        """Return the tokens whose KV is in the cache while the sequence runs, which are all but the last."""
        return np.array([*self.prompt, *self.generated][:-1], np.int64)

    def pages_for_next_steps(self) -> int:
        """Return the total number of pages that it needs to run the next `DECODE_STEPS` steps."""
        num_generated = min(len(self.generated) + DECODE_STEPS, self.sampling.max_new_tokens)
        return pages_for(len(self.prompt) + num_generated - 1)

    def pages_at_max_length(self) -> int:
        """Return the total number of pages that it needs if it generates `max_new_tokens` tokens."""
        return pages_for(len(self.prompt) + self.sampling.max_new_tokens - 1)


class Prefill(NamedTuple):
    """An instruction to compute the KV of `tokens[start:]`. The KV of the earlier tokens is already in `pages`."""

    tokens: Indices
    start: int
    pages: list[int]
    states: PrefillStates | None = None
    """The slots of the recurrent states, in a hybrid model."""
    images: PromptImages = ()


@dataclass
class Schedule:
    """The work to do before the running sequences can decode: first the prefills, then the copies."""

    prefills: list[Prefill] = field(default_factory=list)
    """The prefills, in order. One may read pages that an earlier one writes."""
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pairs. Samples can't share a prompt's last, partly filled page, since each one writes to it."""
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pairs of the slots of recurrent states."""
    routings: dict[int, SampleRouting] = field(default_factory=dict)
    """Each admitted sample's record of chosen experts, by the last page of its prefill, which no other sample has."""


class Scheduler:
    """The waiting queue and the running batch of one engine. It assigns the pages of the KV cache."""

    def __init__(self, pages: int, max_rows: int, lengths: LengthStatistics, snapshots: int = 0) -> None:
        """Create a scheduler for a cache of `pages` pages, which runs at most `max_rows` sequences at once.

        A hybrid model has a recurrent state for each of those, and at least one more for `snapshots`.
        """
        self.running: list[Sequence] = []
        self.has_cached_turns = False
        """Whether the prefix cache has finished turns of episodes, which their next turns can reuse."""
        self._waiting: deque[Sequence] = deque()
        self._pool = PagePool(pages)
        self._states = StatePool(max_rows + snapshots) if snapshots else None
        self._max_running = max_rows
        self._length_statistics = lengths

    def add(self, request_states: Iterable[RequestState]) -> None:
        """Queue the samples of new requests. High-priority requests and later turns of episodes go to the front."""
        for request_state in request_states:
            request = request_state.request
            sequences = [Sequence(sample) for sample in request_state.samples]
            if request.high_priority or request.previous_turn_tokens:
                self._waiting.extendleft(sequences)
            else:
                self._waiting.extend(sequences)

    def schedule(self) -> Schedule:
        """Allocate pages for the next steps of the running sequences. If none is preempted, admit waiting ones."""
        schedule = Schedule()
        has_preempted = self._allocate_for_running()
        if self._waiting and not has_preempted:
            self._admit_waiting(schedule)
        assert self.running, "the cache is too small for a single sequence"
        return schedule

    def remove_finished(self) -> None:
        """Free the pages of the finished sequences. The pages of an episode's turn stay in the prefix cache."""
        for sequence in self.running:
            if sequence.sample.finished:
                self._length_statistics.record(len(sequence.generated))
                self._retire(sequence)
        self.running = [sequence for sequence in self.running if not sequence.sample.finished]

    def abort(self, request_states: Collection[RequestState]) -> None:
        """Remove the sequences of these requests. Their lengths say nothing about completions, and aren't recorded."""
        aborted = {sample for request_state in request_states for sample in request_state.samples}
        for sequence in self.running:
            if sequence.sample in aborted:
                self._retire(sequence)
        self.running = [sequence for sequence in self.running if sequence.sample not in aborted]
        self._waiting = deque(sequence for sequence in self._waiting if sequence.sample not in aborted)

    def weights_changed(self) -> None:
        """Clear the prefix cache. Running sequences continue with their old KV, but no other sequence reuses it."""
        self._pool.clear_cache()
        if self._states:
            self._states.clear_snapshots()
        self.has_cached_turns = False
        for sequence in self.running:
            sequence.has_current_kv = False

    def restart(self, pages: int, max_rows: int, snapshots: int = 0) -> None:
        """Preempt every sequence, and continue with an empty cache of `pages` pages."""
        self._waiting.extendleft(reversed(self.running))
        self.running = []
        self.has_cached_turns = False
        self._pool = PagePool(pages)
        self._states = StatePool(max_rows + snapshots) if snapshots else None
        self._max_running = max_rows

    def _allocate_for_running(self) -> bool:
        """Give each running sequence the pages for its next steps. Return whether any had to be preempted for that."""
        missing_pages = {sequence: sequence.pages_for_next_steps() - len(sequence.pages) for sequence in self.running}
        total_missing = sum(missing_pages.values())

        must_preempt = total_missing > self._pool.num_free
        if must_preempt:
            # Preempt the sequences with the fewest generated tokens first, since they are the cheapest to recompute.
            self.running.sort(key=lambda sequence: -len(sequence.generated))
        while total_missing > self._pool.num_free:
            preempted = self.running.pop()
            total_missing -= missing_pages.pop(preempted)
            self._release(preempted, keep_cached=True)
            self._waiting.appendleft(preempted)

        for sequence, count in missing_pages.items():
            if count:
                sequence.pages += self._pool.allocate(count)
        return must_preempt

    def _admit_waiting(self, schedule: Schedule) -> None:
        """Admit waiting sequences in order, while the predicted peak KV size of all running ones fits in the cache.

        Reserving `max_new_tokens` for each would leave most of the cache empty, since most completions end earlier.
        """
        num_generated, max_new_tokens = _generated_and_limits(self.running)
        forecast = self._length_statistics.forecast(num_generated)
        forecast.add(num_generated, max_new_tokens)
        # "Growth" is the number of pages that the running sequences will need in addition to those that they have.
        worst_case_growth = sum(sequence.pages_at_max_length() - len(sequence.pages) for sequence in self.running)
        first_by_tokens: dict[bytes, Prefill] = {}

        while self._waiting and len(self.running) < self._max_running:
            sequence = self._waiting[0]
            tokens = sequence.computed_tokens()
            hashes = page_hashes(tokens)
            # A hybrid model computes at least one token, which writes its own state.
            usable_hashes = hashes[: (len(tokens) - 1) // PAGE_TOKENS] if self._states else hashes
            cached_pages = self._pool.cached_prefix(usable_hashes)
            num_matched = len(cached_pages)
            if self._states:
                del cached_pages[self._states.resumable_pages(hashes[:num_matched]) :]
            num_pages = sequence.pages_for_next_steps()

            # A cached page that no sequence uses counts as free, so only the pages that are in use cost nothing.
            pages_needed_now = num_pages - self._pool.count_in_use(cached_pages)
            forecast.add(*_generated_and_limits([sequence]))
            worst_case_growth += sequence.pages_at_max_length() - num_pages
            # The forecast assumes that the pages of prompts are never freed. That is cautious, and it costs
            # little, because more sequences are admitted as soon as those pages are free.
            expected_growth = min(worst_case_growth, forecast.peak_growth() / PAGE_TOKENS)
            if pages_needed_now + expected_growth > self._pool.num_free:
                return

            self.running.append(self._waiting.popleft())
            self._pool.share(cached_pages)
            sequence.pages = cached_pages + self._pool.allocate(num_pages - len(cached_pages))
            sequence.has_current_kv = True
            self._pool.add_to_cache(usable_hashes, sequence.pages)

            states = None
            if self._states:
                states = self._states.admit(usable_hashes, len(cached_pages), num_matched)
                sequence.state_slot = states.own
                sequence.reusable_pages = len(usable_hashes)
            prefill = Prefill(tokens, len(cached_pages) * PAGE_TOKENS, sequence.pages, states, sequence.images)
            _add_prefill_or_copy(schedule, prefill, first_by_tokens)
            schedule.routings[sequence.pages[-1]] = sequence.sample.routing

    def _retire(self, sequence: Sequence) -> None:
        """Free the pages of a sequence that will not run again."""
        may_have_next_turn = sequence.sample.request_state.request.previous_turn_tokens is not None
        self._release(sequence, keep_cached=may_have_next_turn)
        if may_have_next_turn:
            self.has_cached_turns = True

    def _release(self, sequence: Sequence, keep_cached: bool) -> None:
        """Free the sequence's pages. With `keep_cached`, its full pages stay in the prefix cache until evicted."""
        if keep_cached and sequence.has_current_kv:
            self._pool.add_to_cache(page_hashes(sequence.computed_tokens())[: sequence.reusable_pages], sequence.pages)
        if self._states:
            self._states.release(sequence.state_slot)
        self._pool.release(sequence.pages)
        sequence.pages = []


def _add_prefill_or_copy(schedule: Schedule, prefill: Prefill, first_by_tokens: dict[bytes, Prefill]) -> None:
    """Add `prefill` to the schedule, or a page copy if an identical sequence computes the only missing page.

    `first_by_tokens` maps the tokens of each sequence that is already in this schedule to the first such prefill.
    """
    tokens, start, pages, states, _ = prefill
    if start == len(tokens):
        if states:  # the prompt is a single token
            schedule.state_copies.append((ZERO_STATE_SLOT, states.own))
        return
    last_page = (len(tokens) - 1) // PAGE_TOKENS
    first = first_by_tokens.setdefault(tokens.tobytes(), prefill)
    # The identical sequence's full pages are usually cached, but one may have been evicted since it was admitted.
    # A page that enters the prefix cache is never copied, since a later prefill may read it before the copies are made.
    cached_pages = last_page if states else len(tokens) // PAGE_TOKENS
    if first is prefill or start < cached_pages * PAGE_TOKENS:
        schedule.prefills.append(prefill)
        return
    schedule.page_copies.append((first.pages[last_page], pages[last_page]))
    if states and first.states:
        schedule.state_copies.append((first.states.own, states.own))


def _generated_and_limits(sequences: list[Sequence]) -> tuple[Indices, Indices]:
    """Return the number of generated tokens and the `max_new_tokens` of the sequences, each as [sequences]."""
    num_generated = np.array([len(sequence.generated) for sequence in sequences], np.int64)
    max_new_tokens = np.array([sequence.sampling.max_new_tokens for sequence in sequences], np.int64)
    return num_generated, max_new_tokens
