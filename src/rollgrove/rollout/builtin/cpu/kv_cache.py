"""The KV cache on a CPU. It is not paged, and has two parts.

A prompt is stored once, in a slot that all its samples read. Each distinct completion so far is stored in a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import PrefixTree
from rollgrove.model.cpu.tree_attention import CpuTreeLayout
from rollgrove.plan.budgets import Workload

# A prompt keeps its slot until its slowest sample ends, so on average a slot serves only a part of its group.
_SLOTS_PER_GROUP = 3
# The rows start with room for this many tokens, which saves the first few reallocations.
_INITIAL_COMPLETION_TOKENS = 64


@dataclass(frozen=True)
class Capacity:
    """The size to which the cache may grow: `slots` prompts and `rows` completions, of these lengths in tokens."""

    slots: int
    prompt_length: int
    rows: int
    completion_length: int


def fit_capacity(cache_tokens: int, max_rows: int, workload: Workload, samples_per_prompt: int) -> Capacity:
    """Split the cache's total size, in tokens, between prompts and completions.

    Every running sample has room to reach its full length, so none is ever evicted.
    """
    prompt_length = workload.longest_request
    completion_length = workload.max_new_tokens
    slots_per_row = min(1.0, _SLOTS_PER_GROUP / samples_per_prompt)
    estimated_rows = cache_tokens / (completion_length + slots_per_row * prompt_length)
    slots = max(1, int(min(estimated_rows, max_rows) * slots_per_row))
    rows = max(1, min(max_rows, (cache_tokens - slots * prompt_length) // completion_length))
    return Capacity(slots, prompt_length, rows, completion_length)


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

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.prompts: list[LayerKV] = []
        self.completions: list[LayerKV] = []

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        capacity = self.capacity
        self.prompts.append(LayerKV(key, value, Extent(capacity.slots, capacity.prompt_length)))
        self.completions.append(LayerKV(key, value, Extent(capacity.rows, capacity.completion_length)))

    def reserve_for_decode(self, prompts_extent: Extent, completions_extent: Extent) -> None:
        """Grow every layer to at least these sizes."""
        initial_tokens = min(_INITIAL_COMPLETION_TOKENS, self.capacity.completion_length)
        completions_extent = Extent(completions_extent.sequences, max(completions_extent.tokens, initial_tokens))
        for prompts, completions in zip(self.prompts, self.completions, strict=True):
            prompts.reserve(prompts_extent)
            completions.reserve(completions_extent)

    def copy_rows(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """Copy the first `length` tokens of completion rows: when samples diverge, or to fill a row that is free."""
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
    """Attention over a prefix tree of prompts, which also writes each prompt's KV to its slot.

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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._layer == len(self._cache.prompts):
            self._cache.add_layer(key, value)
        layer_kv = self._cache.prompts[self._layer]
        self._layer += 1

        tree_indices, slots, positions = self._write_table
        layer_kv.reserve(self._extent)
        layer_kv.write(slots, positions, key[tree_indices], value[tree_indices])
        return super().attend(query, key, value, options)
