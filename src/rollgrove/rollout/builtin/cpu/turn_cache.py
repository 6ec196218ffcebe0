"""A prefix cache for multi-turn episodes, which keeps an episode's KV while it waits for a tool or an environment.

Losing an entry costs one more prefill, and changes nothing else.

In the main KV cache (`kv_cache.py`), a slot holds the KV of a prompt, and a row holds the KV of a completion.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions, suffix_attention
from rollgrove.rollout.builtin.cpu.kv_cache import Extent, KVCache

PastKV = list[tuple[Tensor, Tensor]]
"""The keys and values of an episode so far: one pair for each layer, as [tokens, KV heads, head size]."""


class TurnKVCache:
    """The KV of episodes between two turns, looked up by their tokens. The oldest entry is evicted first."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._free_tokens = max_tokens
        self._entries: OrderedDict[tuple[int, ...], PastKV] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def put(self, cache: KVCache, slot: int, row: int, prompt: Sequence[int], completion: Sequence[int]) -> None:
        """Copy a finished turn from its slot and row of `cache`. `completion` has only the tokens that have KV."""
        tokens = (*prompt, *completion)
        if tokens in self._entries or len(tokens) > self._max_tokens:
            return
        self._free_tokens -= len(tokens)
        while self._free_tokens < 0:
            evicted_tokens = self._entries.popitem(last=False)[0]
            self._free_tokens += len(evicted_tokens)

        def concatenate(prompt_states: Tensor, completion_states: Tensor) -> Tensor:
            parts = [prompt_states[slot, :, : len(prompt)]]
            if completion:
                parts.append(completion_states[row, :, : len(completion)])
            return torch.cat(parts, 1).transpose(0, 1)

        self._entries[tokens] = [
            (concatenate(prompts.keys, completions.keys), concatenate(prompts.values, completions.values))
            for prompts, completions in zip(cache.prompts, cache.completions, strict=True)
        ]

    def get(self, tokens: Sequence[int]) -> PastKV | None:
        """Return the cached KV for this prefix, or None.

        The entry is kept, since an identical episode may need it, but it is the next to be evicted.
        """
        key = tuple(tokens)
        if key not in self._entries:
            return None
        self._entries.move_to_end(key, last=False)
        return self._entries[key]

    def clear(self) -> None:
        self._entries.clear()
        self._free_tokens = self._max_tokens


class ExtendLayout:
    """Attention for a prefill that extends cached prefixes. It also writes each whole episode's KV to its slot.

    The input has the new tokens of one episode after another. `lengths` has the token count of each episode.
    """

    def __init__(
        self, cache: KVCache, past_kvs: Sequence[PastKV], lengths: Sequence[int], slots: Sequence[int]
    ) -> None:
        self._cache = cache
        self._past_kvs = past_kvs
        self._lengths = list(lengths)
        self._slots = slots
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer_kv = self._cache.prompts[self._layer]
        queries = torch.split(query, self._lengths)
        new_keys = torch.split(key, self._lengths)
        new_values = torch.split(value, self._lengths)

        outputs = []
        for episode, slot in enumerate(self._slots):
            past_keys, past_values = self._past_kvs[episode][self._layer]
            keys = torch.cat([past_keys, new_keys[episode]])
            values = torch.cat([past_values, new_values[episode]])
            positions = torch.arange(len(keys), device=keys.device)
            layer_kv.reserve(Extent(slot + 1, len(keys)))
            layer_kv.write(torch.full_like(positions, slot), positions, keys, values)
            outputs.append(suffix_attention(queries[episode], keys, values, options))
        self._layer += 1
        return torch.cat(outputs)
