"""Attention over a prefix tree in torch, at a cost that grows linearly with the number of branches.

A prefix tree packs sequences into one row, in depth-first order, so that a shared prefix appears once. The tokens that
one sequence adds to the row are a segment.

One mask over the whole row would be quadratic. Instead the row is cut into blocks: one long segment, or a few short
ones. The only tokens that a block can see outside itself are its first token's ancestors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollgrove.model.attention.interface import QUERY_SLICE, AttentionOptions, masked_attention
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree, Segment
from rollgrove.model.attention.sinks import prepend_sink_token, without_sink_token
from rollgrove.model.device import device_tuning
from rollgrove.model.recurrent.tree import TreeRecurrence
from rollgrove.model.upload import upload


@dataclass(frozen=True)
class _Block:
    """Consecutive tokens of the row, whose attention is computed in one call."""

    queries: Indices
    """The indices of the block's tokens."""
    keys: Indices
    """The indices of the first token's ancestors, followed by `queries`."""
    is_one_segment: bool
    """Whether the block has no branches, so that its mask is the usual causal one."""
    longest_sequence: int


class TreeLayout:
    """The `AttentionLayout` of a prefix tree, in which each token attends to itself and its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._mask_cache: dict[tuple[int, int | None, bool], Tensor] = {}
        self.recurrence = TreeRecurrence(tree.segments, device)

    @cached_property
    def _ends_and_positions(self) -> Tensor:
        """[2, tokens]: the index just past each token's subtree, and each token's position in its sequence."""
        return upload(np.stack([self._tree.ends, self._tree.positions]).astype(np.int32), self._device)

    @cached_property
    def _blocks(self) -> list[_Block]:
        max_tokens = device_tuning(self._device).attention_block_tokens
        return [self._make_block(segments) for segments in _group_segments(self._tree.segments, max_tokens)]

    @cached_property
    def _all_key_indices(self) -> Tensor:
        """The `keys` of all blocks, concatenated."""
        return upload(np.concatenate([block.keys for block in self._blocks]), self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Use one gather and one split for all blocks. A slice for each block would cost a row-sized gradient each.
        key_counts = [len(block.keys) for block in self._blocks]
        keys = torch.split(key.index_select(0, self._all_key_indices), key_counts)
        values = torch.split(value.index_select(0, self._all_key_indices), key_counts)
        queries = torch.split(query, [len(block.queries) for block in self._blocks])

        attend_block = self._attend_with_sdpa if options.softcap is None else self._attend_in_slices
        outputs = [
            attend_block(index, queries[index], keys[index], values[index], options)
            for index in range(len(self._blocks))
        ]
        return torch.cat(outputs)

    def _attend_with_sdpa(
        self, block_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Compute one block with torch's fused attention. The tensors are [tokens, heads, head size]."""
        block = self._blocks[block_index]
        window = options.window
        if window is not None and window >= block.longest_sequence:  # it hides nothing in this block
            window = None
        has_sinks = options.sinks is not None
        if options.sinks is not None:
            query, key, value = prepend_sink_token(query, key, value, options.sinks, options.scale)

        is_causal = block.is_one_segment and window is None
        mask: Tensor | None
        if is_causal and len(block.keys) == len(block.queries):
            mask = None
        elif is_causal and query.is_cuda:
            mask = causal_lower_right(len(query), len(key))
        else:
            mask = self._additive_mask(block_index, window, has_sinks, query.dtype)
        output = _sdpa(query, key, value, mask, options.scale)
        return without_sink_token(output) if has_sinks else output

    def _attend_in_slices(
        self, block_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Compute one block with a soft cap, which torch's fused attention doesn't support.

        The scores are held for one slice of queries at a time, and are recomputed in the backward pass.
        """
        key_indices = self._key_indices(block_index)

        def attend_slice(queries: Tensor, key: Tensor, value: Tensor, stop: int) -> Tensor:
            visible = self._visible(key_indices[stop - len(queries) : stop], key_indices[:stop], options.window)
            return masked_attention(queries, key[:stop], value[:stop], ~visible, options)

        outputs = []
        stop = len(key) - len(query)  # a block's keys end with its queries, and no query sees a later key
        for queries in query.split(QUERY_SLICE):
            stop += len(queries)
            output = checkpoint(attend_slice, queries, key, value, stop, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output)
        return torch.cat(outputs)

    def _make_block(self, segments: list[Segment]) -> _Block:
        queries = np.arange(segments[0].start, segments[-1].stop)
        keys = np.concatenate([self._tree.ancestors(segments[0]), queries])
        longest_sequence = int(self._tree.positions[queries].max()) + 1
        return _Block(queries, keys, is_one_segment=len(segments) == 1, longest_sequence=longest_sequence)

    def _additive_mask(self, block_index: int, window: int | None, has_sinks: bool, dtype: torch.dtype) -> Tensor:
        """Return a block's mask [queries, keys] of 0 and -inf, which all layers share.

        With a boolean mask, each layer would keep its own converted copy for the backward pass.
        """
        cache_key = (block_index, window, has_sinks)
        if cache_key not in self._mask_cache:
            key_indices = self._key_indices(block_index)
            query_indices = key_indices[-len(self._blocks[block_index].queries) :]
            visible = self._visible(query_indices, key_indices, window)
            if has_sinks:  # every query sees the sink token, whatever the window
                visible = pad(visible, (1, 0, 1, 0), value=True)
            mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=self._device)
            self._mask_cache[cache_key] = mask.masked_fill_(visible, 0)
        return self._mask_cache[cache_key]

    def _key_indices(self, block_index: int) -> Tensor:
        """Return a block's `keys`, on the device."""
        return torch.split(self._all_key_indices, [len(block.keys) for block in self._blocks])[block_index]

    def _visible(self, query_indices: Tensor, key_indices: Tensor, window: int | None) -> Tensor:
        """Return [queries, keys]: whether each key is the query itself or one of its ancestors, within the window."""
        ends, positions = self._ends_and_positions
        query_column = query_indices[:, None]
        visible: Tensor = (key_indices <= query_column) & (query_column < ends[key_indices])
        if window is not None:
            visible &= positions[query_column] < positions[key_indices] + window
        return visible


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Call torch's fused attention on tensors [tokens, heads, head size]. Without a mask, it is causal."""
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    enable_gqa = device_tuning(query.device).has_grouped_query_sdpa
    queries_per_kv_head = query.shape[1] // key.shape[1]
    if not enable_gqa and queries_per_kv_head > 1:  # CUDA's masked kernel needs a KV head for each query head
        key = key.repeat_interleave(queries_per_kv_head, 1)
        value = value.repeat_interleave(queries_per_kv_head, 1)
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=enable_gqa
    )
    return output.squeeze(0).transpose(0, 1)


def _group_segments(segments: list[Segment], max_tokens: int) -> list[list[Segment]]:
    """Group consecutive segments into blocks of up to `max_tokens`. A longer segment is a block by itself."""
    groups: list[list[Segment]] = []
    for segment in segments:
        if groups and segment.stop - groups[-1][0].start <= max_tokens:
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return groups
