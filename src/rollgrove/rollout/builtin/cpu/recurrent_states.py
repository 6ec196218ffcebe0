"""The recurrent states of a hybrid model in the CPU engine: one for each prompt slot, and one for each row.

A slot holds one prompt, and a row is one sequence of the decode batch. A row starts from a copy of its slot's state.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.model.cpu import kernels
from rollgrove.model.recurrent.convolution import convolve_step
from rollgrove.model.recurrent.delta_rule import delta_rule_step
from rollgrove.model.recurrent.interface import DeltaInputs, DeltaScan, State


class RecurrentStates:
    def __init__(self, state_size: int, rows: int) -> None:
        self.prompts: dict[int, State] = {}
        """The state after each slot's prompt. It is written only once, so slots and the prefix cache can share it."""
        # The operating system provides a row's memory only when it is first written.
        self.rows = torch.empty(rows, state_size, dtype=torch.float32)

    def new_state(self) -> State:
        """Return the memory for a state, which a prefill must then write."""
        return self.rows.new_empty(self.rows.shape[1])

    def resize(self, rows: int, kept_slots: Sequence[int], kept_rows: int) -> None:
        """Make room for `rows` rows. Slot `kept_slots[i]` becomes slot i, and the first `kept_rows` rows stay."""
        self.prompts = {new_slot: self.prompts[old_slot] for new_slot, old_slot in enumerate(kept_slots)}
        if rows != len(self.rows):
            kept = self.rows[:kept_rows]
            self.rows = self.rows.new_empty(rows, self.rows.shape[1])
            self.rows[:kept_rows] = kept

    def copy_rows(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.rows[target] = self.rows[source]

    def read(self, slot: int, row: int, cached_tokens: int) -> State:
        """Return a state that never changes, of a sequence with `cached_tokens` tokens in its row."""
        return self.rows[row].clone() if cached_tokens else self.prompts[slot]

    def start_decode_step(self, slots: Sequence[int], cached_tokens: Sequence[int]) -> "DecodeRecurrence":
        """Return the recurrence for the first rows, which have these slots and these numbers of tokens."""
        for row, slot in enumerate(slots):
            if not cached_tokens[row]:
                self.rows[row] = self.prompts[slot]
        return DecodeRecurrence(self.rows[: len(slots)])


class DecodeRecurrence:
    """The `Recurrence` of one decode step. It advances `states` [rows, state size] in place."""

    def __init__(self, states: Tensor) -> None:
        self._remaining = states

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        channels, taps = weight.shape
        return convolve_step(inputs, weight, self._next_part((taps - 1, channels)))

    def delta_rule(self, inputs: DeltaInputs, scan: DeltaScan) -> Tensor:
        state = self._next_part(inputs.state_shape)
        if kernels.can_vectorize(state):
            return kernels.delta_rule_step(inputs, state)
        return delta_rule_step(inputs, state)

    def _next_part(self, shape: tuple[int, ...]) -> Tensor:
        part, self._remaining = torch.tensor_split(self._remaining, [math.prod(shape)], 1)
        return torch.unflatten(part, 1, shape)
