"""The recurrent layers over a prefix tree, in training and in prefill. A branch starts from its parent's state.

A prefix tree packs sequences into one row, so that a shared prefix appears once. The tokens that one sequence adds to
the row are a segment.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.activation_checkpointing import saved_across_recompute
from rollgrove.model.attention.prefix_tree import Segment
from rollgrove.model.recurrent.convolution import convolve_rows
from rollgrove.model.recurrent.interface import DeltaInputs, DeltaScan, State
from rollgrove.model.recurrent.levels import split_into_levels
from rollgrove.model.recurrent.packing import Packing
from rollgrove.model.upload import upload


class Span(NamedTuple):
    """The tokens `start:stop` of a sequence, which a prefill computes."""

    start: int
    stop: int
    initial: State | None
    """The state after `start` tokens, or None if `start` is 0. An earlier span of the same pass may save it."""
    saves: dict[int, State]
    """Where to write the state after so many tokens of the sequence. Entries outside the span are ignored."""
    final: State
    """Where to write the state after `stop` tokens."""


class _Windows(NamedTuple):
    """The indices for a convolution. Its input is the segments, each with the tokens that come before it in front."""

    sources: Tensor
    """For each input row, an index into the rows of a state of zeros, of the initial states, and of the tokens."""
    outputs: Tensor
    """[tokens]: the output row of each token."""
    saved: Tensor
    """[saved states × (taps - 1)]: the input rows that the saved states keep."""


class TreeRecurrence:
    """The `Recurrence` of a pass over segments. One that loads and saves no state has a backward pass."""

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        initial: Mapping[int, State] | None = None,
        saves: Sequence[tuple[int, State]] = (),
    ) -> None:
        """Create the recurrence. The segments must cover the row in order.

        `initial` has the state before a segment without a parent, by the index of its first token, if it isn't zeros.
        `saves` has pairs of a token's index and the place to which the state after that token is written.
        """
        self._segments = segments
        self._device = device
        self._initial = initial or {}
        self._saves = saves
        self._state_offset = 0
        self._windows: dict[int, _Windows] = {}

    @classmethod
    def of_spans(cls, spans: Iterable[Span], device: torch.device) -> Self:
        """Return the recurrence for spans that lie end to end. It acts as if they ran one after another."""
        segments = []
        initial = {}
        saves: dict[int, tuple[int, State]] = {}  # by the state's address
        first = 0
        for span in spans:
            if span.start == span.stop:
                continue
            parent = -1
            if span.initial is not None and span.initial.data_ptr() in saves:
                parent, _ = saves[span.initial.data_ptr()]
            elif span.initial is not None:
                initial[first] = span.initial
            for length, state in [*sorted(span.saves.items()), (span.stop, span.final)]:
                if span.start < length <= span.stop:
                    saves[state.data_ptr()] = (first + length - span.start - 1, state)
            segments.append(Segment(first, first + span.stop - span.start, parent))
            first = segments[-1].stop
        return cls(segments, device, initial, list(saves.values()))

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        channels, taps = weight.shape
        if taps not in self._windows:
            self._windows[taps] = self._make_windows(taps - 1)
        windows = self._windows[taps]
        initial, destinations = self._next_state_parts((taps - 1, channels))
        earlier = torch.cat([inputs.new_zeros(taps - 1, channels), *initial.values()]).to(inputs.dtype)
        rows = torch.cat([earlier, inputs]).index_select(0, windows.sources)
        if destinations:
            saved = rows.index_select(0, windows.saved).float().view(len(destinations), taps - 1, channels)
            torch._foreach_copy_(destinations, saved.unbind())
        return convolve_rows(rows, weight).index_select(0, windows.outputs)

    def delta_rule(self, inputs: DeltaInputs, scan: DeltaScan) -> Tensor:
        if torch.is_grad_enabled():
            output: Tensor = _Recomputed.apply(partial(self._scan_levels, scan), *inputs)  # type: ignore[no-untyped-call]
            return output
        return self._scan_levels(scan, *inputs)

    def _scan_levels(self, scan: DeltaScan, *tensors: Tensor) -> Tensor:
        inputs = DeltaInputs(*tensors)
        initial, destinations = self._next_state_parts(inputs.state_shape)
        zeros = inputs.beta.new_zeros(inputs.state_shape)
        order, inverse_order = self._level_order
        sizes = [sum(piece.stop - piece.start for piece in pieces) for pieces, _ in self._levels]
        by_level = zip(*(torch.split(tensor.index_select(0, order), sizes) for tensor in inputs), strict=True)

        state_after: dict[int, Tensor] = {}
        outputs = []
        for (pieces, packing), level_inputs in zip(self._levels, by_level, strict=True):
            states = [state_after[parent] if parent >= 0 else initial.get(start, zeros) for start, _, parent in pieces]
            output, finals = scan(DeltaInputs(*level_inputs), torch.stack(states), packing)
            state_after.update(zip([piece.stop - 1 for piece in pieces], finals.unbind(), strict=True))
            outputs.append(output)
        if destinations:
            torch._foreach_copy_(destinations, [state_after[token] for token, _ in self._saves])
        return torch.cat(outputs).index_select(0, inverse_order)

    def _next_state_parts(self, shape: tuple[int, ...]) -> tuple[dict[int, Tensor], list[Tensor]]:
        """Return this call's part of each initial state, and of each state that is saved."""
        part = slice(self._state_offset, self._state_offset + math.prod(shape))
        self._state_offset = part.stop
        initial = {start: state[part].view(shape) for start, state in self._initial.items()}
        return initial, [state[part].view(shape) for _, state in self._saves]

    @cached_property
    def _levels(self) -> list[tuple[list[Segment], Packing]]:
        levels = split_into_levels(self._segments, [token for token, _ in self._saves])
        return [(pieces, Packing([stop - start for start, stop, _ in pieces], self._device)) for pieces in levels]

    @cached_property
    def _level_order(self) -> Tensor:
        """[2, tokens]: the tokens' indices, level by level, and the inverse of that permutation."""
        order = np.concatenate([np.arange(start, stop) for pieces, _ in self._levels for start, stop, _ in pieces])
        return upload(np.stack([order, np.argsort(order)]), self._device)

    def _make_windows(self, history: int) -> _Windows:
        """Return the indices for a convolution that reads `history` earlier tokens."""
        num_tokens = self._segments[-1].stop
        state_rows = {start: history * number for number, start in enumerate(self._initial, 1)}
        first_token_row = history * (len(self._initial) + 1)
        sources = np.empty(num_tokens + history * len(self._segments), np.int64)
        outputs = np.empty(num_tokens, np.int64)
        window = np.arange(history)  # a token's window starts at its output row, and the next token's one row later
        for number, (start, stop, parent) in enumerate(self._segments):
            tokens = np.arange(start, stop)
            outputs[tokens] = tokens + history * number
            before = sources[outputs[parent] + 1 + window] if parent >= 0 else state_rows.get(start, 0) + window
            sources[outputs[start] + window] = before
            sources[outputs[tokens] + history] = first_token_row + tokens
        saved = outputs[[token for token, _ in self._saves]][:, None] + 1 + window
        return _Windows(*(upload(indices, self._device) for indices in (sources, outputs, saved.ravel())))


class _Recomputed(torch.autograd.Function):
    """A function that keeps only its inputs, and runs again in the backward pass.

    The delta rule's intermediate results, with a matrix for each chunk, are several times as large as its inputs.
    Unlike with torch's `checkpoint`, selective checkpointing of the layer doesn't run it a third time.
    """

    @staticmethod
    def forward(ctx: Any, function: Any, *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return saved_across_recompute(lambda: (function(*inputs),))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        return None, *torch.autograd.grad(output, inputs, grad)
