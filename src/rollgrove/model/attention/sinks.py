"""Attention sinks (gpt-oss) with fused attention kernels, which know nothing of them.

A sink is one learned score for each head. It takes a share of the softmax, but adds nothing to the output.

- A kernel that returns the log-sum-exp (LSE) of its scores runs as usual, and `add_sinks` corrects its results.
- torch's `scaled_dot_product_attention` returns no LSE. It gets the sinks as one more token: `prepend_sink_token`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# The sink token needs one more dimension in each head, and fused kernels need a head size that is a multiple of 8.
_EXTRA_DIMENSIONS = 8


def add_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of attention with `sinks` [heads], from those of attention without them.

    `output` is [tokens, heads, head size] and `lse` is [tokens, heads]. A kernel's backward pass takes the attention
    weights from these two, so with the corrected ones it gives the right gradients of the queries, keys and values.
    """
    lse_with_sinks = torch.logaddexp(lse, sinks.float())
    share_of_tokens = torch.exp(lse - lse_with_sinks)
    return (output * share_of_tokens[..., None]).to(output.dtype), lse_with_sinks


def sinks_gradient(output_grad: Tensor, output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of `sinks`. `output` and `lse` are the results of `add_sinks`."""
    share_of_sink = torch.exp(sinks.float() - lse)
    return -(share_of_sink * (output_grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


def prepend_sink_token(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the states [1 + tokens, heads, head size + 8] with a first token that acts as the sinks.

    Its value is zero. Its key is 1 in a new dimension, in which each query has its head's sink and all other keys have
    0. Every query must see this token. `without_sink_token` then gives the output.
    """
    sink_column = (sinks / scale)[:, None].expand(len(query), -1, 1).to(query.dtype)
    query = pad(torch.cat([query, sink_column], -1), (0, _EXTRA_DIMENSIONS - 1, 0, 0, 1, 0))
    key, value = (pad(states, (0, _EXTRA_DIMENSIONS, 0, 0, 1, 0)) for states in (key, value))
    key[0, :, -_EXTRA_DIMENSIONS].fill_(1)
    return query, key, value


def without_sink_token(output: Tensor) -> Tensor:
    """Return the part of the attention output that belongs to the states before `prepend_sink_token`."""
    return output[1:, :, :-_EXTRA_DIMENSIONS]
