"""The KV of episodes between their turns. Losing any of it costs a prefill, and changes nothing else."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions, suffix_attention
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache

PastKV = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, as [tokens, heads, head size]."""


class TurnKVCache:
    def __init__(self, limit: int) -> None:
        self._room = self._limit = limit
        self._pasts: OrderedDict[tuple[int, ...], PastKV] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._pasts)

    def keep(self, cache: KVCache, slot: int, row: int, prompt: Sequence[int], completion: Sequence[int]) -> None:
        """Copy a finished turn out of the cache. `reply` is its part that has been computed."""
        tokens = (*prompt, *completion)
        if tokens in self._pasts or len(tokens) > self._limit:
            return
        self._room -= len(tokens)
        while self._room < 0:
            self._room += len(self._pasts.popitem(last=False)[0])

        def joined(prompts: Tensor, completions: Tensor) -> Tensor:
            parts = [prompts[slot, :, : len(prompt)], *([completions[row, :, : len(completion)]] if completion else [])]
            return torch.cat(parts, 1).transpose(0, 1)

        layers = zip(cache.prompts, cache.completions, strict=True)
        self._pasts[tokens] = [
            (joined(one.keys, other.keys), joined(one.values, other.values)) for one, other in layers
        ]

    def take(self, tokens: Sequence[int]) -> PastKV | None:
        """It stays for a twin of the episode, but is the next to go."""
        if (key := tuple(tokens)) not in self._pasts:
            return None
        self._pasts.move_to_end(key, last=False)
        return self._pasts[key]

    def clear(self) -> None:
        self._pasts.clear()
        self._room = self._limit


class ResumeLayout:
    """Attention for the new tokens of several episodes, end to end. It stores each whole episode in its slot."""

    def __init__(self, cache: KVCache, pasts: Sequence[PastKV], lengths: Sequence[int], slots: Sequence[int]) -> None:
        self._cache, self._pasts, self._lengths, self._slots = cache, pasts, list(lengths), slots
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer_kv, outputs = self._cache.prompts[self._layer], []
        parts = (states.split(self._lengths) for states in (query, key, value))
        for past, slot, queries, *new in zip(self._pasts, self._slots, *parts, strict=True):
            keys, values = (torch.cat(pair) for pair in zip(past[self._layer], new, strict=True))
            places = torch.arange(len(keys), device=keys.device)
            layer_kv.reserve((slot + 1, len(keys)))
            layer_kv.write(torch.full_like(places, slot), places, keys, values)
            outputs.append(suffix_attention(queries, keys, values, options))
        self._layer += 1
        return torch.cat(outputs)
