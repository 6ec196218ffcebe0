"""Attention over a forest, at a cost that grows linearly with the number of branches.

One mask over the whole row would be quadratic. Instead the row is cut into blocks: one long segment, or a few short
ones. In depth-first order, all that a block can see outside itself are the ancestors of its first token.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollgrove.model.attention.interface import QUERY_SLICE, AttentionOptions, masked_attention
from rollgrove.model.attention.prefix_tree import Indices, PrefixTree, Segment
from rollgrove.model.device import tuning_for
from rollgrove.model.upload import upload


@dataclass(frozen=True)
class _Block:
    queries: Indices
    keys: Indices
    is_chain: bool
    depth: int


class TreeLayout:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    @cached_property
    def _ends_and_positions(self) -> Tensor:
        """[2, tokens]: the forest's `ends` and `positions`."""
        return upload(np.stack([self._tree.ends, self._tree.positions]).astype(np.int32), self._device)

    @cached_property
    def _blocks(self) -> list[_Block]:
        return [self._block(run) for run in _runs(self._tree.segments, tuning_for(self._device).attention_block_tokens)]

    @cached_property
    def _keys(self) -> Tensor:
        return upload(np.concatenate([block.keys for block in self._blocks]), self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # One gather and one split for all blocks: slicing each out would cost a row-sized gradient per block.
        sizes = [len(block.keys) for block in self._blocks]
        keys, values = (states.index_select(0, self._keys).split(sizes) for states in (key, value))
        queries = query.split([len(block.queries) for block in self._blocks])
        attend_block = self._fused_block if options.is_plain_softmax else self._sliced_block
        blocks = enumerate(zip(queries, keys, values, strict=True))
        return torch.cat([attend_block(number, *states, options) for number, states in blocks])

    def _sliced_block(
        self, number: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """For a soft cap or sinks. Scores are held a slice at a time, and computed again in the backward pass."""
        key_places = self._key_places(number)

        def attend(queries: Tensor, key: Tensor, value: Tensor, stop: int) -> Tensor:
            visible = self._visible(key_places[stop - len(queries) : stop], key_places[:stop], options.window)
            return masked_attention(queries, key[:stop], value[:stop], ~visible, options)

        outputs = []
        stop = len(key) - len(query)  # a block's keys end with its queries, and no query sees a later key
        for queries in query.split(QUERY_SLICE):
            stop += len(queries)
            outputs.append(checkpoint(attend, queries, key, value, stop, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs)

    def _fused_block(self, number: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        block = self._blocks[number]
        window = options.window if options.window is not None and options.window < block.depth else None
        query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
        grouped = tuning_for(self._device).has_grouped_query_sdpa
        if not grouped and (repeats := query.shape[1] // key.shape[1]) > 1:  # as CUDA's masked kernel needs them
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        mask: Tensor | None
        if block.is_chain and window is None and len(block.keys) == len(block.queries):
            mask = None
        elif block.is_chain and window is None and query.is_cuda:
            mask = causal_lower_right(len(block.queries), len(block.keys))
        else:
            mask = self._mask(number, window, query.dtype)
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
        )
        return output.squeeze(0).transpose(0, 1)

    def _block(self, run: list[Segment]) -> _Block:
        queries = np.arange(run[0].start, run[-1].stop)
        keys = np.concatenate([self._tree.ancestors(run[0]), queries])
        return _Block(queries, keys, len(run) == 1, int(self._tree.positions[queries].max()) + 1)

    def _mask(self, number: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, and made once for all layers: given booleans, each layer would keep a converted copy."""
        if (number, window) not in self._masks:
            key_places = self._key_places(number)
            visible = self._visible(key_places[-len(self._blocks[number].queries) :], key_places, window)
            mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=self._device)
            self._masks[number, window] = mask.masked_fill_(visible, 0)
        return self._masks[number, window]

    def _key_places(self, number: int) -> Tensor:
        """Where the keys of a block are in the row."""
        return torch.split(self._keys, [len(block.keys) for block in self._blocks])[number]

    def _visible(self, query_places: Tensor, key_places: Tensor, window: int | None) -> Tensor:
        """[queries, keys]: whether each key is the query itself or one of its ancestors, within the window."""
        ends, positions = self._ends_and_positions
        query = query_places[:, None]
        visible: Tensor = (key_places <= query) & (query < ends[key_places])
        if window is not None:
            visible &= positions[query] < positions[key_places] + window
        return visible


def _runs(segments: list[Segment], limit: int) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.stop - runs[-1][0].start <= limit:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs
