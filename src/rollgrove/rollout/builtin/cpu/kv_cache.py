"""The KV cache on a CPU: a slot for each prompt, shared by its samples, and a row for each distinct reply so far."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import PrefixTree
from rollgrove.model.cpu.tree_attention import CpuTreeLayout


@dataclass(frozen=True)
class Capacity:
    slots: int
    prompt_length: int
    rows: int
    completion_length: int


class LayerKV:
    """Keys and values of one layer, as [sequences, heads, tokens, head size]. It grows on demand, up to a limit."""

    def __init__(self, key: Tensor, value: Tensor, limit: tuple[int, int]) -> None:
        self.keys, self.values = (states.new_zeros(0, states.shape[1], 0, states.shape[2]) for states in (key, value))
        self._limit = limit

    def reserve(self, extent: tuple[int, int]) -> None:
        old = self.keys.shape[0], self.keys.shape[2]
        if extent[0] <= old[0] and extent[1] <= old[1]:
            return
        height, width = (
            have if need <= have else min(limit, max(need, 2 * have))
            for need, have, limit in zip(extent, old, self._limit, strict=True)
        )
        assert height >= extent[0] and width >= extent[1]
        # Zeros, since masked places still enter the products, and 0 × NaN is NaN.
        padding = (0, 0, 0, width - old[1], 0, 0, 0, height - old[0])
        self.keys, self.values = (torch.nn.functional.pad(states, padding) for states in (self.keys, self.values))

    def write(self, sequences: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[sequences, :, places] = key
        self.values[sequences, :, places] = value


class KVCache:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.prompts: list[LayerKV] = []
        self.completions: list[LayerKV] = []

    def copy_rows(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """For replies that part ways, and to close the gaps that finished ones leave."""
        source, target = self.indices(sources, targets)
        for layer_kv in self.completions:
            layer_kv.reserve((max(targets) + 1, length))
            for states in (layer_kv.keys, layer_kv.values):
                states[target, :, :length] = states[source, :, :length]

    def indices(self, *lists: Sequence[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(lists, np.int64)).to(self.device)


class PrefillLayout(CpuTreeLayout):
    """Attention over a forest of prompts, which also stores each prompt in its slot."""

    def __init__(self, cache: KVCache, tree: PrefixTree, slots: Sequence[int]) -> None:
        super().__init__(tree, cache.device)
        self._cache = cache
        self._layer = 0
        lengths, sources = [len(path) for path in tree.paths], np.concatenate(tree.paths)
        self._copies = cache.indices(sources, np.repeat(slots, lengths), tree.positions[sources])
        self._extent = max(slots) + 1, max(lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache, capacity = self._cache, self._cache.capacity
        if self._layer == len(cache.prompts):
            cache.prompts.append(LayerKV(key, value, (capacity.slots, capacity.prompt_length)))
            cache.completions.append(LayerKV(key, value, (capacity.rows, capacity.completion_length)))
        sources, slots, places = self._copies
        cache.prompts[self._layer].reserve(self._extent)
        cache.prompts[self._layer].write(slots, places, key[sources], value[sources])
        self._layer += 1
        return super().attend(query, key, value, options)
