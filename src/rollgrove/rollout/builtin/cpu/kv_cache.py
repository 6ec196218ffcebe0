"""The KV cache on a CPU. It is not paged, and has two parts.

A prompt is stored once, in a slot that all its samples read. Each distinct completion so far is stored in a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import PrefixTree
from rollgrove.model.cpu.tree_attention import CpuTreeLayout
from rollgrove.model.recurrent.tree import TreeRecurrence
from rollgrove.plan.budgets import Workload
from rollgrove.rollout.builtin.cpu.recurrent_states import RecurrentStates

# A prompt keeps its slot until its slowest sample ends, so on average a slot serves only a part of its group.
_SLOTS_PER_GROUP = 3
# The rows start with room for this many tokens, which saves the first few reallocations.
_INITIAL_COMPLETION_TOKENS = 64
# `refit_capacity` rounds the prompt length up to a multiple of this, or of an eighth of it if that is more.
_PROMPT_LENGTH_STEP = 64

SequenceKV = list[tuple[Tensor, Tensor]]
"""The keys and values of consecutive tokens: one pair for each layer, as [KV heads, tokens, head size]."""


@dataclass(frozen=True)
class Capacity:
    """The size to which the cache may grow: `slots` prompts and `rows` completions, of these lengths in tokens."""

    slots: int
    prompt_length: int
    rows: int
    completion_length: int

    def holds(self, demand: "Capacity") -> bool:
        return (
            demand.slots <= self.slots
            and demand.prompt_length <= self.prompt_length
            and demand.rows <= self.rows
            and demand.completion_length <= self.completion_length
        )


def fit_capacity(
    cache_tokens: int, max_rows: int, workload: Workload, samples_per_prompt: int, state_tokens: int = 0
) -> Capacity:
    """Split the cache's total size, in tokens, between prompts and completions.

    Every running sample has room to reach its full length, so none is ever evicted. In a hybrid model, each slot and
    each row also has a recurrent state, which counts as `state_tokens` tokens.
    """
    prompt_length = workload.longest_request
    completion_length = workload.max_new_tokens
    slots_per_row = min(1.0, _SLOTS_PER_GROUP / samples_per_prompt)
    slot_tokens = prompt_length + state_tokens
    row_tokens = completion_length + state_tokens
    estimated_rows = cache_tokens / (row_tokens + slots_per_row * slot_tokens)
    slots = max(1, int(min(estimated_rows, max_rows) * slots_per_row))
    rows = max(1, min(max_rows, (cache_tokens - slots * slot_tokens) // row_tokens))
    return Capacity(slots, prompt_length, rows, completion_length)


def refit_capacity(
    cache_tokens: int, max_rows: int, workload: Workload, demand: Capacity, state_tokens: int = 0
) -> Capacity:
    """Split the cache's total size for the lengths in `demand`, instead of the workload's limits.

    Episodes are usually far shorter than their limit. The lengths are rounded up, so that a refit is seldom needed.
    """
    step = max(_PROMPT_LENGTH_STEP, _next_power_of_two(demand.prompt_length) // 8)
    prompt_length = min(math.ceil(demand.prompt_length / step) * step, workload.longest_request)
    completion_length = min(_next_power_of_two(demand.completion_length), workload.max_new_tokens)
    current_workload = replace(
        workload,
        sequence_limit=max(prompt_length, demand.prompt_length),
        max_new_tokens=max(completion_length, demand.completion_length),
    )
    return fit_capacity(cache_tokens, max_rows, current_workload, samples_per_prompt=1, state_tokens=state_tokens)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Extent(NamedTuple):
    """A size in a `LayerKV`: a number of sequences (slots or rows), and of tokens in each."""

    sequences: int
    tokens: int


class LayerKV:
    """The keys and values of one layer, as [sequences, KV heads, tokens, head size]. They grow on demand."""

    def __init__(self, key: Tensor, value: Tensor, limit: Extent) -> None:
        """Start empty. `key` and `value` are [tokens, KV heads, head size], and only give the dtype and the sizes."""
        self.keys = key.new_zeros(0, key.shape[1], 0, key.shape[2])
        self.values = value.new_zeros(0, value.shape[1], 0, value.shape[2])
        self._limit = limit

    def reserve(self, needed: Extent) -> None:
        """Grow to at least the needed size, and keep the contents."""
        old_sequences, _, old_tokens, _ = self.keys.shape
        if needed.sequences <= old_sequences and needed.tokens <= old_tokens:
            return
        sequences = _grown_size(old_sequences, needed.sequences, self._limit.sequences)
        tokens = _grown_size(old_tokens, needed.tokens, self._limit.tokens)
        assert sequences >= needed.sequences and tokens >= needed.tokens

        # Pad with zeros: masked positions still enter the matrix products, and 0 × NaN is NaN.
        padding = (0, 0, 0, tokens - old_tokens, 0, 0, 0, sequences - old_sequences)
        keys = torch.nn.functional.pad(self.keys, padding)
        values = torch.nn.functional.pad(self.values, padding)
        self.keys = keys
        self.values = values

    def set_limit(self, limit: Extent, kept_sequences: Tensor) -> None:
        """Change the size to which it may grow. Keep only these sequences, as the first ones, and cut them to fit."""
        self.keys = self.keys[kept_sequences, :, : limit.tokens]
        self.values = self.values[kept_sequences, :, : limit.tokens]
        self._limit = limit

    def write(self, sequences: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Store `key[i]` and `value[i]`, each [KV heads, head size], as token `offsets[i]` of `sequences[i]`."""
        self.keys[sequences, :, offsets] = key
        self.values[sequences, :, offsets] = value

    def view(self, extent: Extent) -> tuple[Tensor, Tensor]:
        """Return the keys and values of the first tokens of the first sequences, without a copy."""
        region = np.s_[: extent.sequences, :, : extent.tokens]
        return self.keys[region], self.values[region]


def _grown_size(current: int, needed: int, limit: int) -> int:
    """Return the new size of a dimension. It at least doubles, up to the limit, so that reallocation is rare."""
    if needed <= current:
        return current
    return min(limit, max(needed, 2 * current))


class KVCache:
    """The prompt slots and the completion rows of every layer. The first prefill creates the layers."""

    def __init__(self, capacity: Capacity, device: torch.device, state_size: int = 0) -> None:
        """Create an empty cache. `state_size` is that of a hybrid model's recurrent state, and 0 for other models."""
        self.capacity = capacity
        self.states = RecurrentStates(state_size, capacity.rows) if state_size else None
        self.device = device
        self.prompts: list[LayerKV] = []
        self.completions: list[LayerKV] = []

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        capacity = self.capacity
        self.prompts.append(LayerKV(key, value, Extent(capacity.slots, capacity.prompt_length)))
        self.completions.append(LayerKV(key, value, Extent(capacity.rows, capacity.completion_length)))

    def resize(self, capacity: Capacity, kept_slots: Sequence[int], kept_rows: int) -> None:
        """Change the capacity. Slot `kept_slots[i]` becomes slot i, and the first `kept_rows` rows stay in place."""
        self.capacity = capacity
        if self.states:
            self.states.resize(capacity.rows, kept_slots, kept_rows)
        (slots,) = self.index_tensor(kept_slots)
        for prompts, completions in zip(self.prompts, self.completions, strict=True):
            prompts.set_limit(Extent(capacity.slots, capacity.prompt_length), slots)
            # A row is allocated only at its first decode step.
            rows = torch.arange(min(kept_rows, len(completions.keys)), device=self.device)
            completions.set_limit(Extent(capacity.rows, capacity.completion_length), rows)

    def read(self, slot: int, row: int, prompt_length: int, start: int, stop: int) -> SequenceKV:
        """Return a copy of the KV of tokens `start:stop` of a sequence, which begins in a slot and goes on in a row."""

        def concatenate(prompt_states: Tensor, completion_states: Tensor) -> Tensor:
            parts = [prompt_states[slot, :, start : min(stop, prompt_length)]]
            if stop > prompt_length:
                parts.append(completion_states[row, :, max(0, start - prompt_length) : stop - prompt_length])
            return torch.cat(parts, 1)

        return [
            (concatenate(prompts.keys, completions.keys), concatenate(prompts.values, completions.values))
            for prompts, completions in zip(self.prompts, self.completions, strict=True)
        ]

    def reserve_for_decode(self, prompts_extent: Extent, completions_extent: Extent) -> None:
        """Grow every layer to at least these sizes."""
        initial_tokens = min(_INITIAL_COMPLETION_TOKENS, self.capacity.completion_length)
        completions_extent = Extent(completions_extent.sequences, max(completions_extent.tokens, initial_tokens))
        for prompts, completions in zip(self.prompts, self.completions, strict=True):
            prompts.reserve(prompts_extent)
            completions.reserve(completions_extent)

    def copy_rows(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """Copy the first `length` tokens of completion rows: when samples diverge, or to fill a row that is free."""
        if self.states:
            self.states.copy_rows(sources, targets)
        source_rows, target_rows = self.index_tensor(sources, targets)
        needed = Extent(max(targets) + 1, length)
        for layer_kv in self.completions:
            layer_kv.reserve(needed)
            for states in (layer_kv.keys, layer_kv.values):
                states[target_rows, :, :length] = states[source_rows, :, :length]

    def index_tensor(self, *lists: Sequence[int] | np.ndarray) -> Tensor:
        """Return lists of equal length as one int64 tensor [lists, length] on the cache's device."""
        return torch.from_numpy(np.array(lists, np.int64)).to(self.device)


class PrefillLayout(CpuTreeLayout):
    """Attention over a prefix tree of prompts, which also writes each prompt's KV and state to its slot.

    In a prefix tree, the prompts are packed into one sequence so that a shared prefix appears once.
    """

    def __init__(self, cache: KVCache, tree: PrefixTree, slots: Sequence[int]) -> None:
        super().__init__(tree, cache.device)
        self._cache = cache
        self._layer = 0

        # One column for each token of each prompt: its index in the tree, its slot, and its position in the slot.
        lengths = [len(path) for path in tree.paths]
        tree_indices = np.concatenate(tree.paths)
        self._write_table = cache.index_tensor(tree_indices, np.repeat(slots, lengths), tree.positions[tree_indices])
        self._extent = Extent(max(slots) + 1, max(lengths))
        if cache.states:
            saves = [(int(path[-1]), cache.states.new_state()) for path in tree.paths]
            cache.states.prompts.update({slot: state for slot, (_, state) in zip(slots, saves, strict=True)})
            self.recurrence = TreeRecurrence(tree.segments, cache.device, saves=saves)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.kv_source is not None:  # an earlier layer has stored these keys and values
            return super().attend(query, key, value, options)
        if self._layer == len(self._cache.prompts):
            self._cache.add_layer(key, value)
        layer_kv = self._cache.prompts[self._layer]
        self._layer += 1

        tree_indices, slots, positions = self._write_table
        layer_kv.reserve(self._extent)
        layer_kv.write(slots, positions, key[tree_indices], value[tree_indices])
        return super().attend(query, key, value, options)
