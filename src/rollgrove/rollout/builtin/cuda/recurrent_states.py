"""The tensor of a hybrid model's recurrent states on a GPU, and the `Recurrence` of each pass that uses it.

A slot is the place of one state. `StatePool` assigns them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.cuda.inputs import ZERO_STATE_SLOT, StateRows
from rollgrove.model.cuda.operators import Operators
from rollgrove.model.recurrent.interface import DeltaInputs, DeltaScan
from rollgrove.model.recurrent.tree import Span, TreeRecurrence
from rollgrove.model.upload import upload
from rollgrove.rollout.builtin.cuda.scheduler import Prefill


class RecurrentStates:
    """The states, as [slots, state size]. Like the KV cache, they are freed when this object is dropped."""

    def __init__(self, slots: int, state_size: int, address: Tensor) -> None:
        """Allocate the states, and write their address into `address` [1], through which CUDA graphs find them."""
        self._states = address.new_empty(slots + 1, state_size, dtype=torch.float32)
        self._states[ZERO_STATE_SLOT].zero_()
        self._address = address.copy_(upload(np.array([self._states.data_ptr()], np.int64), address.device))

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of slots."""
        targets = [self._states[target] for _, target in pairs]
        torch._foreach_copy_(targets, [self._states[source] for source, _ in pairs])

    def for_prefill(self, prefills: Sequence[Prefill]) -> TreeRecurrence:
        spans = []
        for tokens, start, _, slots, _ in prefills:
            assert slots is not None
            saves = {length: self._states[slot] for length, slot in slots.snapshots.items()}
            spans.append(Span(start, len(tokens), self._states[slots.initial], saves, self._states[slots.own]))
        return TreeRecurrence.of_spans(spans, self._states.device)

    def for_decode(self, sources: Tensor, targets: Tensor, operators: Operators) -> "DecodeRecurrence":
        return DecodeRecurrence(StateRows(self._states, self._address, 0, sources, targets), operators)


class DecodeRecurrence:
    """The `Recurrence` of one decode step, with one new token in each row."""

    def __init__(self, rows: StateRows, operators: Operators) -> None:
        self._rows = rows
        self._operators = operators

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        channels, taps = weight.shape
        return self._operators.convolve_step(inputs, weight, self._next_part((taps - 1, channels)))

    def delta_rule(self, inputs: DeltaInputs, scan: DeltaScan) -> Tensor:
        return self._operators.delta_rule_step(inputs, self._next_part(inputs.state_shape))

    def _next_part(self, shape: tuple[int, ...]) -> StateRows:
        rows = self._rows
        self._rows = rows._replace(offset=rows.offset + math.prod(shape))
        return rows
