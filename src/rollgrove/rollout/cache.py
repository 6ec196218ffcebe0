"""The KV cache: a slot for each prompt, shared by its samples, and a row for each sample's own tokens.

Decoding attends to both where they lie, with a fixed number of batched products a layer and no copy of the cache.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention import LayerOptions
from rollgrove.model.forest import Forest
from rollgrove.model.tree_attention import TreeLayout

_FIRST_REPLY_LENGTH = 64


@dataclass(frozen=True)
class Capacity:
    slots: int
    prompt_length: int
    rows: int
    reply_length: int


class _Slab:
    """Keys and values of one layer, as [sequences, heads, tokens, head size]. It grows on demand, up to a limit."""

    def __init__(self, key: Tensor, value: Tensor, limit: tuple[int, int]) -> None:
        self.keys, self.values = (states.new_zeros(0, states.shape[1], 0, states.shape[2]) for states in (key, value))
        self._limit = limit

    def write(self, sequences: Tensor, places: Tensor, key: Tensor, value: Tensor, extent: tuple[int, int]) -> None:
        old = self.keys.shape[0], self.keys.shape[2]
        if extent[0] > old[0] or extent[1] > old[1]:
            height, width = (
                have if need <= have else min(limit, max(need, 2 * have))
                for need, have, limit in zip(extent, old, self._limit, strict=True)
            )
            # Zeros, since masked places still enter the products, and 0 × NaN is NaN.
            padding = (0, 0, 0, width - old[1], 0, 0, 0, height - old[0])
            self.keys, self.values = (torch.nn.functional.pad(states, padding) for states in (self.keys, self.values))
        self.keys[sequences, :, places] = key
        self.values[sequences, :, places] = value


class KVCache:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.prompts: list[_Slab] = []
        self.replies: list[_Slab] = []

    def move_rows(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """Close the gaps that finished samples leave, so that the running ones are always the first rows."""
        source, target = self.indices(sources, targets)
        for slab in self.replies:
            for states in (slab.keys, slab.values):
                states[target, :, :length] = states[source, :, :length]

    def indices(self, *lists: Sequence[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(lists, np.int64)).to(self.device)


class PrefillLayout(TreeLayout):
    """Attention over a forest of prompts, which also stores each prompt in its slot."""

    def __init__(self, cache: KVCache, forest: Forest, slots: Sequence[int]) -> None:
        super().__init__(forest, cache.device)
        self._cache = cache
        self._layer = 0
        lengths, sources = [len(path) for path in forest.paths], np.concatenate(forest.paths)
        self._copies = cache.indices(sources, np.repeat(slots, lengths), forest.positions[sources])
        self._extent = max(slots) + 1, max(lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        cache, capacity = self._cache, self._cache.capacity
        if self._layer == len(cache.prompts):
            cache.prompts.append(_Slab(key, value, (capacity.slots, capacity.prompt_length)))
            cache.replies.append(_Slab(key, value, (capacity.rows, capacity.reply_length)))
        sources, slots, places = self._copies
        cache.prompts[self._layer].write(slots, places, key[sources], value[sources], self._extent)
        self._layer += 1
        return super().attend(query, key, value, options)


class DecodeLayout:
    """One new token in each of the first rows. Row i has its prompt in `slots[i]`, and `cached[i]` own tokens."""

    def __init__(self, cache: KVCache, slots: list[int], prompt_lengths: list[int], cached: list[int]) -> None:
        self._cache = cache
        self._layer = 0
        self._masks: dict[int | None, Tensor] = {}
        self._prompt_width, self._reply_width = max(prompt_lengths), max(cached) + 1
        # The samples of a prompt take seats side by side, to meet its keys in one product. Spare seats repeat row 0.
        taken: Counter[int] = Counter()
        seats = []
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        seating = np.zeros((max(slots) + 1, max(seats) + 1), np.int64)
        seating[slots, seats] = range(len(slots))
        self._seating = torch.from_numpy(seating).to(cache.device)
        self._rows, self._slots, self._seats, self._prompt_lengths, self._cached = cache.indices(
            range(len(slots)), slots, seats, prompt_lengths, cached
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        prompts, replies = self._cache.prompts[self._layer], self._cache.replies[self._layer]
        self._layer += 1
        rows, heads = query.shape[:2]
        width = max(self._reply_width, min(_FIRST_REPLY_LENGTH, self._cache.capacity.reply_length))
        replies.write(self._rows, self._cached, key, value, (rows, width))
        shared = np.s_[: len(self._seating), :, : self._prompt_width]
        own = np.s_[:rows, :, : self._reply_width]

        query = query.unflatten(1, (key.shape[1], -1))  # [rows, key heads, queries of each, head size]
        output: Tensor
        with torch.autocast(query.device.type, enabled=False):
            to_prompt = self._by_row(_scores(self._by_prompt(query), prompts.keys[shared]))
            scores = torch.cat([to_prompt, _scores(query, replies.keys[own])], -1).mul_(options.scale)
            weights = options.cap(scores).add_(self._mask(options.window)).softmax(-1).to(value.dtype)
            on_prompt, on_reply = weights.split([self._prompt_width, self._reply_width], -1)
            output = self._by_row(self._by_prompt(on_prompt) @ prompts.values[shared]) + on_reply @ replies.values[own]
        return output.reshape(rows, heads, -1)

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows, heads, queries, n] to [slots, heads, seats × queries, n]."""
        return by_row[self._seating].transpose(1, 2).flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        return torch.unflatten(by_prompt, 2, (self._seating.shape[1], -1))[self._slots, :, self._seats]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            device, lengths, cached = self._cache.device, self._prompt_lengths[:, None], self._cached[:, None]
            in_prompt = torch.arange(self._prompt_width, device=device)
            in_reply = torch.arange(self._reply_width, device=device)
            hidden = torch.cat([in_prompt >= lengths, in_reply > cached], 1)
            if window is not None:
                hidden |= torch.cat([lengths + cached - in_prompt, cached - in_reply], 1) >= window
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """In fp32, as fused kernels have them: scores can be in the hundreds, where bf16 has steps of 1."""
    if query.is_cuda and query.dtype != torch.float32:
        scores = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return scores.view(*query.shape[:3], -1)
    return query.float() @ keys.float().mT
