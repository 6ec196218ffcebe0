"""Attention over a forest, at a cost that grows linearly with the number of branches.

One mask over the whole row would be quadratic. Instead the row is cut into blocks: one long segment, or a few short
ones. In depth-first order, all that a block can see outside itself are the ancestors of its first token.
On a CPU, our kernel does the same with blocks of a few tokens.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollgrove.model import kernels
from rollgrove.model.attention import LayerOptions
from rollgrove.model.forest import Forest, Indices, Segment
from rollgrove.model.recompute import kept

# Short segments share a block up to this size: fewer kernel calls, for some masked-out work.
BLOCK_TOKENS = {"cpu": 128, "cuda": 1024}
_SOFTCAP_QUERIES = 256


@dataclass(frozen=True)
class _Block:
    queries: Indices
    keys: Indices
    is_chain: bool
    depth: int


class TreeLayout:
    def __init__(self, forest: Forest, device: torch.device) -> None:
        self._forest, self._device = forest, device
        self._tree = torch.from_numpy(np.stack([forest.ends, forest.positions])).int()
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    @cached_property
    def _blocks(self) -> list[_Block]:
        return [self._block(run) for run in _runs(self._forest.segments, BLOCK_TOKENS[self._device.type])]

    @cached_property
    def _keys(self) -> Tensor:
        return torch.from_numpy(np.concatenate([block.keys for block in self._blocks])).to(self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        if options.softcap is None and kernels.can_attend(query, value):
            states = query.contiguous(), key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
            return _KernelAttention.apply(self._tree, options, *states)  # type: ignore[no-untyped-call,no-any-return]
        # One gather and one split for all blocks: slicing each out would cost a row-sized gradient per block.
        sizes = [len(block.keys) for block in self._blocks]
        keys, values = (states.index_select(0, self._keys).split(sizes) for states in (key, value))
        queries = query.split([len(block.queries) for block in self._blocks])
        outputs = []
        for number, block in enumerate(zip(queries, keys, values, strict=True)):
            q, k, v = (part.transpose(0, 1).unsqueeze(0) for part in block)
            outputs.append(self._attend_block(number, q, k, v, options).squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def _attend_block(self, number: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        block = self._blocks[number]
        window = options.window if options.window is not None and options.window < block.depth else None
        grouped = query.is_cpu and options.softcap is None
        if not grouped and (repeats := query.shape[1] // key.shape[1]) > 1:  # as CUDA's masked kernel needs them
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if options.softcap is not None:
            return _softcapped(query, key, value, self._mask(number, window, query.dtype), options)
        mask: Tensor | None
        if block.is_chain and window is None and len(block.keys) == len(block.queries):
            mask = None
        elif block.is_chain and window is None and query.is_cuda:
            mask = causal_lower_right(len(block.queries), len(block.keys))
        else:
            mask = self._mask(number, window, query.dtype)
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
        )

    def _block(self, run: list[Segment]) -> _Block:
        queries = np.arange(run[0].start, run[-1].stop)
        keys = np.concatenate([self._forest.ancestors(run[0]), queries])
        return _Block(queries, keys, len(run) == 1, int(self._forest.positions[queries].max()) + 1)

    def _mask(self, number: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, and made once for all layers: given booleans, each layer would keep a converted copy."""
        if (number, window) not in self._masks:
            forest, block = self._forest, self._blocks[number]
            query, key = block.queries[:, None], block.keys[None, :]
            visible = (key <= query) & (query < forest.ends[key])
            if window is not None:
                visible &= forest.positions[query] < forest.positions[key] + window
            mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=self._device)
            self._masks[number, window] = mask.masked_fill_(torch.from_numpy(visible).to(self._device), 0)
        return self._masks[number, window]


class _KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Tensor, options: LayerOptions, *states: Tensor) -> Tensor:
        ctx.arguments = tree, options
        output, mass = kept(lambda: kernels.tree_forward(states, tree, options))
        ctx.save_for_backward(*states, output, mass)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *kernels.tree_backward(grad, ctx.saved_tensors, *ctx.arguments)


def _runs(segments: list[Segment], limit: int) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.stop - runs[-1][0].start <= limit:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _softcapped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    """The fused kernels can't cap scores. These are recomputed for the backward pass, a slice at a time."""

    def attend(queries: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        scores = options.cap(queries @ key.mT * options.scale) + mask
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value

    slices = zip(query.split(_SOFTCAP_QUERIES, 2), mask.split(_SOFTCAP_QUERIES), strict=True)
    return torch.cat([checkpoint(attend, part, key, value, rows, use_reentrant=False) for part, rows in slices], 2)
