"""Attention over a prefix tree with our C kernel, which works on blocks of a few tokens and copies no keys.

A prefix tree packs sequences into one row, so that a shared prefix appears once.
"""

from typing import Any

import torch
from torch import Tensor

from rollgrove.model.activation_checkpointing import saved_across_recompute
from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.sinks import add_sinks, sinks_gradient
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.cpu import kernels


class CpuTreeLayout(TreeLayout):
    """The attention of one pass. It uses the C kernel where it can, and torch's attention otherwise."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap is not None or not kernels.can_vectorize(query, value):
            return super().attend(query, key, value, options)
        # The kernel takes keys and values as [KV heads, tokens, head size].
        states = query.contiguous(), key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        return _KernelAttention.apply(self._ends_and_positions, options, options.sinks, *states)  # type: ignore[no-untyped-call,no-any-return]


class _KernelAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Tensor, options: AttentionOptions, sinks: Tensor | None, *states: Tensor) -> Tensor:
        ctx.tree = tree
        ctx.options = options
        output, lse = saved_across_recompute(lambda: kernels.tree_forward(states, tree, options))
        if sinks is not None:
            output, lse = add_sinks(output, lse, sinks)
        ctx.save_for_backward(sinks, *states, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        output, lse = saved[-2:]
        sinks_grad = sinks_gradient(grad, output, lse, sinks) if ctx.needs_input_grad[2] else None
        return None, None, sinks_grad, *kernels.tree_backward(grad, saved, ctx.tree, ctx.options)
