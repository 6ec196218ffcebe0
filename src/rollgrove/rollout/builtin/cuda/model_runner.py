"""The GPU's part of sampling: prefill passes, and decode steps.

The sampled tokens stay on the GPU as the input of the next step, so the host (the CPU) need not wait for each step.
A row is one sequence of the decode batch.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollgrove.model.cuda.inputs import ZERO_STATE_SLOT, SamplingBatch, padded_rows, pages_for
from rollgrove.model.cuda.inspection import attention_shapes
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.experts.routing import RoutingRecorder
from rollgrove.model.recurrent.sizes import RecurrentSizes
from rollgrove.model.upload import upload
from rollgrove.model.vision.packed_row import images_end_to_end
from rollgrove.model.vision.tower import text_backbone
from rollgrove.rollout.builtin.cuda.graphs import DecodeGraphs, StepOutput
from rollgrove.rollout.builtin.cuda.kv_cache import DecodeLayout, PagedKVCache, PrefillLayout
from rollgrove.rollout.builtin.cuda.recurrent_states import RecurrentStates
from rollgrove.rollout.builtin.cuda.routing import DecodeRouting, hand_out_prefill
from rollgrove.rollout.builtin.cuda.scheduler import DECODE_STEPS, Prefill, Schedule, Sequence
from rollgrove.utils.images import PromptImages

# This is more than any vocabulary has, and fits the kernels' integers.
_MAX_TOP_K = 2**30


class _RowState(NamedTuple):
    """The integer state of the running sequences. Each is a [rows] slice of one tensor, which is uploaded at once."""

    tokens: Tensor
    """The last token, whose KV the next step computes."""
    rope_positions: Tensor
    """The positions that the model gets. After an image they can differ from `positions`."""
    positions: Tensor
    generated: Tensor
    """The number of tokens generated so far."""
    limits: Tensor
    """A row is active while it has generated fewer tokens than this. A stop token sets it to 0."""
    seeds: Tensor
    top_k: Tensor
    state_slots: Tensor
    """The slot of the recurrent state, in a hybrid model."""


class ModelRunner:
    """The prefill and decode passes of the model, over fixed buffers.

    One runner lasts for the whole run. A decode step reads and writes only its buffers, so the CUDA graphs last too.
    """

    def __init__(self, policy: CudaPolicy, max_rows: int, longest_sequence: int, stop_ids: frozenset[int]) -> None:
        self._policy = policy
        self._head = policy.head()
        self._shapes = [shape for shape in attention_shapes(policy) if shape.kv_source is None]
        device = policy.device
        self._device = device
        vocabulary = len(self._head.compute_weight)
        rows = padded_rows(max_rows)
        self._addresses = torch.zeros(len(self._shapes), 2, dtype=torch.int64, device=device)
        self._states_address = torch.zeros(1, dtype=torch.int64, device=device)
        self._is_trial = torch.zeros(1, dtype=torch.bool, device=device)
        self._is_stop_token = upload(np.isin(np.arange(vocabulary), list(stop_ids)), device)
        self._integers = torch.zeros(len(_RowState._fields), rows, dtype=torch.int64, device=device)
        self._floats = torch.zeros(2, rows, device=device)  # temperature and top-p
        self._page_table = torch.zeros(rows, pages_for(longest_sequence), dtype=torch.int32, device=device)
        self._step_number = torch.zeros(1, dtype=torch.int64, device=device)
        # Tokens and log-probs, in one type that holds both exactly, so that one copy brings them to the host.
        self._results = torch.zeros(DECODE_STEPS, 2, rows, dtype=torch.float64, device=device)
        # The logits are allocated outside the graphs' memory pool, where each batch size could get its own copy.
        self._logits = torch.empty(rows, vocabulary, device=device)
        self._recorder = RoutingRecorder(text_backbone(policy.model))
        self._decode_routing = DecodeRouting(rows)
        self._graphs: DecodeGraphs | None = None
        self.drop_graphs()

    def drop_graphs(self) -> None:
        """Free the CUDA graphs' memory. They are captured again when they are needed."""
        state = [self._integers, self._step_number, self._results]
        self._graphs = DecodeGraphs(state, self._is_trial) if self._policy.features.graphs else None

    def allocate_cache(self, pages: int) -> PagedKVCache:
        """Return a new KV cache. It replaces any earlier one, which must no longer be used."""
        return PagedKVCache(pages, self._shapes, self._policy.dtype, self._addresses)

    def allocate_states(self, slots: int) -> RecurrentStates:
        """Return the memory for a hybrid model's recurrent states. It too replaces any earlier one."""
        state_size = RecurrentSizes.from_config(self._policy.model.config).state_size
        return RecurrentStates(slots, state_size, self._states_address)

    def prefill(self, cache: PagedKVCache, schedule: Schedule, max_tokens: int) -> None:
        """Write the KV of the scheduled prefills to the cache, in passes of at most `max_tokens` tokens."""
        for prefills in _split_into_passes(schedule.prefills, max_tokens, self._policy.indivisible_prefix):
            tokens = np.concatenate([prefill.tokens[prefill.start :] for prefill in prefills])
            positions = np.concatenate([np.arange(prefill.start, len(prefill.tokens)) for prefill in prefills])
            lengths = [len(prefill.tokens) - prefill.start for prefill in prefills]
            images = images_end_to_end([prefill.images for prefill in prefills], lengths)
            with self._recorder.recording() as chosen:
                self._policy.hidden(tokens, positions, PrefillLayout(cache, prefills, self._policy.operators), images)
            hand_out_prefill(chosen, prefills, schedule.routings)
        if schedule.page_copies:
            cache.copy_pages(schedule.page_copies)
        if cache.states and schedule.state_copies:
            cache.states.copy(schedule.state_copies)

    def decode(self, cache: PagedKVCache, sequences: list[Sequence]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Make up to `DECODE_STEPS` steps, and return the tokens and their log-probs, each as [sequences, steps].

        This is the one place where the host waits for the GPU. Entries after a sequence's end are arbitrary.
        """
        steps, truncates, pages = self._upload(sequences)
        if self._graphs is None:
            for _ in range(steps):
                self._step(cache, len(sequences), pages, truncates)
        else:
            rows = padded_rows(len(sequences))
            all_pages = self._page_table.shape[1]
            self._graphs.run((rows, truncates), lambda: self._step(cache, rows, all_pages, truncates), steps)
        tokens, logprobs = self._results.cpu().numpy()[:steps, :, : len(sequences)].transpose(1, 2, 0)
        self._decode_routing.hand_out([sequence.sample.routing for sequence in sequences], steps)
        return tokens.astype(np.int64), logprobs

    def _upload(self, sequences: list[Sequence]) -> tuple[int, bool, int]:
        """Copy the sequences' state into the GPU buffers.

        Return the number of steps to make, whether any row has top-k or top-p, and the most pages that a row has.
        """
        integers = np.zeros(self._integers.shape, np.int64)
        states = [_integer_state(sequence, self._policy.position_shift(sequence.images)) for sequence in sequences]
        integers[:, : len(sequences)] = np.array(states).T
        floats = np.ones(self._floats.shape, np.float32)
        settings = [(sequence.sampling.temperature, sequence.sampling.top_p) for sequence in sequences]
        floats[:, : len(sequences)] = np.array(settings).T
        pages = max(len(sequence.pages) for sequence in sequences)
        page_table = np.zeros((len(sequences), pages), np.int32)
        for row, sequence in zip(page_table, sequences, strict=True):
            row[: len(sequence.pages)] = sequence.pages

        self._integers.copy_(upload(integers, self._device))
        self._floats.copy_(upload(floats, self._device))
        self._page_table[: len(sequences), :pages] = upload(page_table, self._device)
        self._step_number.zero_()

        _, _, _, generated, limits, _, top_k, _ = integers
        _, top_p = floats
        steps = min(DECODE_STEPS, int((limits - generated).max()))
        truncates = bool(top_k.any() or (top_p < 1).any())
        return steps, truncates, pages

    def _step(self, cache: PagedKVCache, rows: int, pages: int, truncates: bool) -> StepOutput:
        """Run one decode step. Its arguments are the only Python values it depends on. It never waits for the GPU."""
        operators = self._policy.operators
        state = _RowState(*self._integers[:, :rows])
        temperature, top_p = self._floats[:, :rows]
        active = state.generated < state.limits
        lengths = torch.where(active, state.positions + 1, 0)
        recurrence = None
        if cache.states:
            targets = state.state_slots.masked_fill(self._is_trial | ~active, ZERO_STATE_SLOT)
            recurrence = cache.states.for_decode(state.state_slots, targets, operators)
        layout = DecodeLayout(cache, self._page_table[:rows, :pages], lengths, operators, recurrence)
        with self._recorder.recording() as chosen:
            hidden = self._policy.hidden_on_device(self._integers[:2, :rows], layout)
        self._decode_routing.write(chosen, self._step_number)
        logits = self._head.logits(hidden, out=self._logits[:rows])
        batch = SamplingBatch(temperature, top_p, state.top_k, state.seeds, state.generated)
        thresholds = operators.truncation_thresholds(logits, batch) if truncates else None
        tokens, logprobs = operators.sample_tokens(logits, batch, thresholds)

        step_results = torch.stack([tokens.double(), logprobs.double()])
        self._results[:, :, :rows].index_copy_(0, self._step_number, step_results[None])
        self._step_number += 1
        state.tokens.copy_(tokens)
        self._integers[1:4, :rows].add_(active)  # both kinds of positions, and `generated`
        state.limits.masked_fill_(self._is_stop_token[tokens], 0)
        return StepOutput(hidden, tokens, logprobs)


def _integer_state(sequence: Sequence, position_shift: int) -> tuple[int, ...]:
    """Return the sequence's integer state, in the order of the fields of `_RowState`."""
    generated = len(sequence.generated)
    last_token = sequence.generated[-1] if generated else sequence.prompt[-1]
    sampling = sequence.sampling
    position = len(sequence.prompt) + generated - 1
    top_k = min(sampling.top_k or 0, _MAX_TOP_K)
    counters = (position + position_shift, position, generated)
    return last_token, *counters, sampling.max_new_tokens, sequence.seed, top_k, sequence.state_slot


def _split_into_passes(
    prefills: list[Prefill], max_tokens: int, indivisible_prefix: Callable[[PromptImages], int]
) -> Iterator[list[Prefill]]:
    """Pack the prefills, in order, into passes of at most `max_tokens` new tokens. A long one spans several passes.

    Only a prefix that can't be divided makes a longer pass.
    """
    batch: list[Prefill] = []
    room = max_tokens  # the tokens that still fit in this pass
    for tokens, start, pages, states, images in prefills:
        first_stop = indivisible_prefix(images)
        if start < first_stop:
            start = 0
            if batch and room < first_stop:
                yield batch
                batch = []
                room = max_tokens
        while start < len(tokens):
            stop = min(len(tokens), max(start + room, first_stop))
            batch.append(Prefill(tokens[:stop], start, pages, states, images))
            if states:  # the next pass continues from the state that this one leaves
                states = states._replace(initial=states.own)
            room -= stop - start
            start = stop
            if room <= 0:
                yield batch
                batch = []
                room = max_tokens
    if batch:
        yield batch
