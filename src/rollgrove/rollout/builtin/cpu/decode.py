"""Attention in a decode step on a CPU. Each row's new token attends to the row's prompt and to its own completion.

A row is one sequence of the decode batch. A slot is the place in the KV cache that holds one prompt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.cpu import kernels
from rollgrove.rollout.builtin.cpu.kv_cache import Extent, KVCache, LayerKV

# Not -inf: a sliding window can mask a whole prompt, which must then get weight 0, and not NaN.
_MASKED_SCORE = -1e30


class DecodeRow(NamedTuple):
    """The input of one row of a decode step."""

    token: int
    slot: int
    prompt_length: int
    cached_tokens: int
    """The number of completion tokens whose KV is in the cache: all of those before `token`."""
    position_shift: int = 0
    """See `TreePolicy.position_shift`."""


@dataclass(frozen=True)
class DecodeBatch:
    """The rows of a decode step, as tensors. A group is the set of rows that share a prompt slot."""

    tokens_and_positions: Tensor
    """[2, rows]"""
    row_table: Tensor
    """[3, rows]: each row's `slot`, `prompt_length` and `cached_tokens`."""
    group_ranks: Tensor
    """[rows]: the index of each row within its group."""
    rows_by_slot: Tensor
    """[slots, largest group]: the rows of each group, padded with row 0."""
    prompts_extent: Extent
    """The part of the prompt cache that the step reads."""
    completions_extent: Extent
    """The part of the completion cache that the step reads and writes."""

    @classmethod
    def from_rows(cls, rows: Sequence[DecodeRow]) -> Self:
        tokens, slots, prompt_lengths, cached_tokens, position_shifts = np.array(rows, np.int64).T
        prompts_extent = Extent(int(slots.max()) + 1, int(prompt_lengths.max()))
        completions_extent = Extent(len(rows), int(cached_tokens.max()) + 1)

        group_sizes: dict[int, int] = defaultdict(int)
        group_ranks = []
        for slot in slots.tolist():
            group_ranks.append(group_sizes[slot])
            group_sizes[slot] += 1
        rows_by_slot = np.zeros((prompts_extent.sequences, max(group_ranks) + 1), np.int64)
        rows_by_slot[slots, group_ranks] = range(len(rows))

        positions = prompt_lengths + cached_tokens + position_shifts
        table = torch.from_numpy(np.stack([tokens, positions, slots, prompt_lengths, cached_tokens, group_ranks]))
        return cls(
            tokens_and_positions=table[:2],
            row_table=table[2:5],
            group_ranks=table[5],
            rows_by_slot=torch.from_numpy(rows_by_slot),
            prompts_extent=prompts_extent,
            completions_extent=completions_extent,
        )


class DecodeLayout:
    """The `AttentionLayout` of one decode step. It also writes each row's new key and value to the KV cache."""

    def __init__(self, cache: KVCache, batch: DecodeBatch) -> None:
        self._batch = batch
        self._cache = cache
        self._layers = iter(range(len(cache.prompts)))
        self._mask_cache: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}
        self.recurrence = None
        if cache.states:
            slots, _, cached_tokens = batch.row_table.tolist()
            self.recurrence = cache.states.start_decode_step(slots, cached_tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # A layer that shares KV writes the same key and value again, to the same place.
        layer = next(self._layers) if options.kv_source is None else options.kv_source
        prompts = self._cache.prompts[layer]
        completions = self._cache.completions[layer]
        if kernels.can_vectorize(key, value):
            cache = (prompts.keys, prompts.values, completions.keys, completions.values)
            return kernels.decode_attention(query, key, value, cache, self._batch.row_table, options)

        cached_tokens = self._batch.row_table[2]
        completions.write(self._row_indices, cached_tokens, key, value)
        grouped_query = query.unflatten(1, (key.shape[1], -1))
        output = self._attend_in_torch(grouped_query, prompts, completions, options)
        return output.to(value.dtype).reshape(*query.shape[:2], -1)

    def _attend_in_torch(
        self, query: Tensor, prompts: LayerKV, completions: LayerKV, options: AttentionOptions
    ) -> Tensor:
        """Attend to the prompts and to the completions separately, and merge the results by their log-sum-exps (LSE).

        `query` and the fp32 result are [rows, KV heads, queries per KV head, head size].
        """
        prompt_mask, completion_mask = self._masks(options.window, query)
        with torch.autocast(query.device.type, enabled=False):
            # All rows of a group are multiplied with their prompt's keys in one product, so those keys are never
            # copied.
            prompt_keys, prompt_values = prompts.view(self._batch.prompts_extent)
            output_by_slot, lse_by_slot = _attention_with_lse(
                self._group_by_slot(query), prompt_keys, prompt_values, prompt_mask, options
            )
            prompt_output = self._ungroup(output_by_slot)
            prompt_lse = self._ungroup(lse_by_slot)

            completion_keys, completion_values = completions.view(self._batch.completions_extent)
            completion_output, completion_lse = _attention_with_lse(
                query, completion_keys, completion_values, completion_mask, options
            )

            prompt_weight = torch.sigmoid(prompt_lse - completion_lse)
            output = torch.lerp(completion_output.float(), prompt_output.float(), prompt_weight)
            if options.sinks is not None:  # a sink takes a share of the softmax, but adds nothing to the output
                sinks = options.sinks.view(query.shape[1], -1, 1)
                output *= torch.sigmoid(torch.logaddexp(prompt_lse, completion_lse) - sinks)
        return output

    @cached_property
    def _row_indices(self) -> Tensor:
        return torch.arange(self._batch.completions_extent.sequences, device=self._batch.row_table.device)

    def _group_by_slot(self, by_row: Tensor) -> Tensor:
        """Rearrange [rows, heads, queries, n] to [slots, heads, largest group × queries, n]."""
        return by_row[self._batch.rows_by_slot].transpose(1, 2).flatten(2, 3)

    def _ungroup(self, by_slot: Tensor) -> Tensor:
        """Undo `_group_by_slot`, and drop its padding."""
        batch = self._batch
        slots = batch.row_table[0]
        largest_group = batch.rows_by_slot.shape[1]
        return torch.unflatten(by_slot, 2, (largest_group, -1))[slots, :, batch.group_ranks]

    def _masks(self, window: int | None, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the additive masks of the prompt and of the completion. Layers with the same window share them."""
        cache_key = (window, query.shape[2])
        if cache_key not in self._mask_cache:
            self._mask_cache[cache_key] = self._build_masks(window, query)
        return self._mask_cache[cache_key]

    def _build_masks(self, window: int | None, query: Tensor) -> tuple[Tensor, Tensor]:
        prompt_lengths, cached_tokens = self._batch.row_table[1:, :, None]
        prompt_offsets = torch.arange(self._batch.prompts_extent.tokens, device=query.device)
        completion_offsets = torch.arange(self._batch.completions_extent.tokens, device=query.device)

        masked_in_prompt = prompt_offsets >= prompt_lengths
        masked_in_completion = completion_offsets > cached_tokens
        if window is not None:
            masked_in_prompt |= prompt_lengths + cached_tokens - prompt_offsets >= window
            masked_in_completion |= cached_tokens - completion_offsets >= window

        def additive(is_masked: Tensor) -> Tensor:
            """Turn booleans [rows, keys] into scores to add, as [rows, 1, queries per KV head, keys]."""
            mask = query.new_zeros(is_masked.shape).masked_fill_(is_masked, _MASKED_SCORE)
            return mask[:, None, None].expand(-1, 1, query.shape[2], -1)

        return self._group_by_slot(additive(masked_in_prompt)), additive(masked_in_completion).contiguous()


def _attention_with_lse(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return the output [batch, heads, queries, head size], and the scores' log-sum-exp [batch, heads, queries, 1].

    The scores are in fp32, since bf16 would round them.
    """
    scores = (query.float() @ keys.float().mT).mul_(options.scale)
    scores = options.cap(scores).add_(mask)
    weights = scores.softmax(-1)
    output = weights.to(values.dtype) @ values
    lse = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return output, lse
