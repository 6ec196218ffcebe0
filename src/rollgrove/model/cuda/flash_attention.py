"""Attention over a prefix tree as one call of torch's variable-length FlashAttention kernel.

A prefix tree packs sequences into one row, so that a shared prefix appears once. The tokens that one sequence adds to
the row are a segment.

Each segment of the tree is one sequence of the call. Its queries are its own tokens, and its keys are gathered: its
ancestors, then itself. The kernel aligns the causal mask at the bottom right, so each token sees exactly its ancestors.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.attention.sinks import add_sinks, sinks_gradient
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.upload import upload

MAX_HEAD_SIZE = 256
# The kernel's backward pass pads its buffers by this many tokens for each sequence.
_SEQUENCE_PADDING = 128
_MIN_GATHER_LIMIT = 2**15


def gather_limit(tokens: int) -> int:
    """Return the most keys that one call gathers in a pass over `tokens` tokens. Only a single sequence can exceed it.

    Many short completions of a long prompt each need a copy of that prompt. They are split over several calls.
    """
    return max(2 * tokens, _MIN_GATHER_LIMIT)


def supports_head_sizes(key_size: int, value_size: int) -> bool:
    return key_size == value_size and key_size % 8 == 0 and key_size <= MAX_HEAD_SIZE


def can_serve(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Return whether FlashAttention supports this layer. `query` and `value` are [tokens, heads, head size]."""
    sizes_fit = supports_head_sizes(query.shape[2], value.shape[2])
    return query.dtype == torch.bfloat16 and options.softcap is None and sizes_fit


class _Call(NamedTuple):
    """The arguments for one kernel call, over consecutive sequences. The last four are in the kernel's own order."""

    queries: slice
    key_index: Tensor
    query_starts: Tensor
    key_starts: Tensor
    max_queries: int
    max_keys: int


class VarlenAttention:
    """Causal attention for sequences whose queries lie end to end, and whose keys are gathered by index."""

    def __init__(self, query_lengths: Sequence[int], key_indices: Sequence[Indices], device: torch.device) -> None:
        """Split the sequences into kernel calls.

        Sequence `i` has the next `query_lengths[i]` queries, which are the last tokens of `key_indices[i]`.
        """
        query_starts = np.cumsum([0, *query_lengths])
        key_starts = np.cumsum([0, *map(len, key_indices)])
        costs = key_starts + _SEQUENCE_PADDING * np.arange(len(key_starts))
        limit = gather_limit(int(query_starts[-1]))
        self._calls: list[_Call] = []
        first = 0
        while first < len(key_indices):
            stop = max(first + 1, int(np.searchsorted(costs, costs[first] + limit, "right")) - 1)
            queries = query_starts[first : stop + 1]
            keys = key_starts[first : stop + 1]
            call = _Call(
                queries=slice(int(queries[0]), int(queries[-1])),
                key_index=upload(np.concatenate(key_indices[first:stop]), device),
                query_starts=upload((queries - queries[0]).astype(np.int32), device),
                key_starts=upload((keys - keys[0]).astype(np.int32), device),
                # An upper bound is enough. At 1 the kernel would switch to decoding, with another output layout.
                max_queries=max(2, int(np.diff(queries).max())),
                max_keys=max(2, int(np.diff(keys).max())),
            )
            self._calls.append(call)
            first = stop

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Return the attention output. All tensors are [tokens, heads, head size], and the indices refer to `key`."""
        states = query.contiguous(), key, value
        output: Tensor = _FlashAttention.apply(*states, self._calls, options, options.sinks)  # type: ignore[no-untyped-call]
        return output


class FlashTreeLayout(TreeLayout):
    """The learner's attention over a prefix tree. Layers that FlashAttention can't run use torch's attention."""

    @cached_property
    def _varlen(self) -> VarlenAttention:
        segments = self._tree.segments
        keys = [np.r_[self._tree.ancestors(segment), segment.start : segment.stop] for segment in segments]
        return VarlenAttention([segment.stop - segment.start for segment in segments], keys, self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if can_serve(query, value, options):
            return self._varlen(query, key, value, options)
        return super().attend(query, key, value, options)


def _mask_arguments(options: AttentionOptions) -> tuple[bool, dict[str, Any]]:
    """Return `is_causal` and the keywords, as `torch.nn.attention.varlen.varlen_attn` passes them."""
    left = -1 if options.window is None else options.window - 1
    return options.window is None, {"scale": options.scale, "window_size_left": left, "window_size_right": 0}


class _FlashAttention(torch.autograd.Function):
    """FlashAttention through the operators behind `varlen_attn`, with the keys gathered again in the backward pass.

    `varlen_attn` itself would keep every layer's gathered keys: one copy of the prompt for each completion.
    `sinks` is `options.sinks`, which must be an argument of its own to get a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        calls: list[_Call],
        options: AttentionOptions,
        sinks: Tensor | None,
    ) -> Tensor:
        is_causal, keywords = _mask_arguments(options)
        outputs = []
        states = []
        for call in calls:
            gathered = key.index_select(0, call.key_index), value.index_select(0, call.key_index)
            output, lse, *dropout_state, _ = torch.ops.aten._flash_attention_forward(
                query[call.queries], *gathered, *call[2:], 0.0, is_causal, False, **keywords
            )
            if sinks is not None:  # the kernel's log-sum-exp is [heads, tokens]
                output, lse = add_sinks(output, lse.T, sinks)
                lse = lse.T.contiguous()
            outputs.append(output)
            states += [lse, *dropout_state]  # the backward pass must be given the two tensors for dropout
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        ctx.save_for_backward(query, key, value, sinks, output, *states)
        ctx.calls = calls
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *states = ctx.saved_tensors
        is_causal, keywords = _mask_arguments(ctx.options)
        grad = grad.contiguous()
        grad_queries = []
        # In fp32, since a prompt's keys get a term from each of its completions.
        grad_sums = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value)]
        for number, call in enumerate(ctx.calls):
            lse, *dropout_state = states[3 * number : 3 * number + 3]
            rows = call.queries
            gathered = key.index_select(0, call.key_index), value.index_select(0, call.key_index)
            tensors = grad[rows], query[rows], *gathered, output[rows], lse
            grad_query, *grad_gathered = torch.ops.aten._flash_attention_backward(
                *tensors, *call[2:], 0.0, is_causal, *dropout_state, **keywords
            )
            del gathered, tensors
            grad_queries.append(grad_query)
            for grad_sum in grad_sums:
                grad_sum.index_add_(0, call.key_index, grad_gathered.pop(0).float())
        grad_query = grad_queries[0] if len(grad_queries) == 1 else torch.cat(grad_queries)
        grad_sinks = None
        if ctx.needs_input_grad[-1]:
            grad_sinks = sinks_gradient(grad, output, torch.cat(states[::3], 1).T, sinks)
        return grad_query, grad_sums[0].to(key.dtype), grad_sums[1].to(value.dtype), None, None, grad_sinks
