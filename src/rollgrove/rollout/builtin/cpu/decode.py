"""Decoding on a CPU: one more token for each row of the cache, which attends to its prompt and its own reply."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.cpu import kernels
from rollgrove.model.policy import TreePolicy
from rollgrove.rollout.builtin.cpu.kv_cache import KVCache

_FIRST_COMPLETION_LENGTH = 64
# Finite, so that a part of which a window hides everything gets weight 0, and not NaN.
_HIDDEN = -1e30


class Row(NamedTuple):
    token: int
    slot: int
    prompt_length: int
    cached: int


@dataclass(frozen=True)
class Shape:
    rows: int
    slots: int
    seats: int
    """The rows of a prompt sit side by side, to meet its keys at once."""
    prompt_width: int
    completion_width: int


class Decoder:
    """Good for as long as `policy` is."""

    def __init__(self, policy: TreePolicy, cache: KVCache) -> None:
        self._policy, self._cache = policy, cache

    def hidden(self, rows: Sequence[Row]) -> Tensor:
        cache = self._cache
        shape, by_row, seating = self._seat(rows)
        width = max(shape.completion_width, min(_FIRST_COMPLETION_LENGTH, cache.capacity.completion_length))
        for prompts, completions in zip(cache.prompts, cache.completions, strict=True):
            prompts.reserve((shape.slots, shape.prompt_width))
            completions.reserve((shape.rows, width))
        layout = _Layout(cache, shape, by_row[2:5], by_row[5], seating)
        return self._policy.hidden_on_device(by_row[:2], layout)

    def _seat(self, rows: Sequence[Row]) -> tuple[Shape, Tensor, Tensor]:
        tokens, slots, lengths, cached = np.array(rows, np.int64).T
        counters = defaultdict[int, Iterator[int]](itertools.count)
        seats = [next(counters[slot]) for slot in slots.tolist()]
        shape = Shape(len(rows), int(slots.max()) + 1, max(seats) + 1, int(lengths.max()), int(cached.max()) + 1)
        seating = np.zeros((shape.slots, shape.seats), np.int64)  # spare seats repeat row 0
        seating[slots, seats] = range(len(rows))
        by_row = np.stack([tokens, lengths + cached, slots, lengths, cached, seats])
        return shape, torch.from_numpy(by_row), torch.from_numpy(seating)


class _Layout:
    def __init__(self, cache: KVCache, shape: Shape, places: Tensor, seats: Tensor, seating: Tensor) -> None:
        """`places` has each row's slot, the length of its prompt, and how many tokens of its reply are cached."""
        self._layer_kvs = zip(cache.prompts, cache.completions, strict=True)
        self._shape, self._places, self._seats, self._seating = shape, places, seats, seating
        self._masks: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        (prompts, completions), shape = next(self._layer_kvs), self._shape
        if options.sinks is None and kernels.can_attend(key, value):
            cache = prompts.keys, prompts.values, completions.keys, completions.values
            return kernels.attend((query, key, value), cache, self._places, options)
        completions.write(self._rows, self._places[2], key, value)
        shared, own = np.s_[: shape.slots, :, : shape.prompt_width], np.s_[: shape.rows, :, : shape.completion_width]
        grouped = query.unflatten(1, (key.shape[1], -1))  # [rows, key heads, queries of each, head size]
        in_prompt, in_completion = self._mask(options.window, grouped)
        with torch.autocast(query.device.type, enabled=False):
            parts = _attend(self._by_prompt(grouped), prompts.keys[shared], prompts.values[shared], in_prompt, options)
            of_prompt, prompt_lse = map(self._by_row, parts)
            of_completion, completion_lse = _attend(
                grouped, completions.keys[own], completions.values[own], in_completion, options
            )
            output = torch.lerp(of_completion.float(), of_prompt.float(), torch.sigmoid(prompt_lse - completion_lse))
            if options.sinks is not None:  # they take their share of the softmax, and add no value
                sinks = options.sinks.view(key.shape[1], -1, 1)
                output *= torch.sigmoid(torch.logaddexp(prompt_lse, completion_lse) - sinks)
        return output.to(value.dtype).reshape(*query.shape[:2], -1)

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self._shape.rows, device=self._places.device)

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[rows, heads, queries, n] to [slots, heads, seats × queries, n]."""
        return by_row[self._seating].transpose(1, 2).flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        return torch.unflatten(by_prompt, 2, (self._shape.seats, -1))[self._places[0], :, self._seats]

    def _mask(self, window: int | None, query: Tensor) -> tuple[Tensor, Tensor]:
        if (key := (window, query.shape[2])) not in self._masks:
            lengths, cached = self._places[1:, :, None]
            in_prompt = torch.arange(self._shape.prompt_width, device=query.device)
            in_completion = torch.arange(self._shape.completion_width, device=query.device)
            hidden = [in_prompt >= lengths, in_completion > cached]
            if window is not None:
                hidden = [
                    hidden[0] | (lengths + cached - in_prompt >= window),
                    hidden[1] | (cached - in_completion >= window),
                ]
            prompt, completion = (
                (each.to(query.dtype) * _HIDDEN)[:, None, None].expand(-1, 1, key[1], -1) for each in hidden
            )
            self._masks[key] = self._by_prompt(prompt), completion.contiguous()
        return self._masks[key]


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """The output, and the log of the mass that it was divided by. Scores are in fp32, since bf16 would round them."""
    scores = options.cap((query.float() @ keys.float().mT).mul_(options.scale)).add_(mask)
    weights = scores.softmax(-1)
    return weights.to(values.dtype) @ values, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
