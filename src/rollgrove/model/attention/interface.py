"""Our attention function, which runs inside stock models through the `AttentionInterface` of `transformers`.

The model is called with one packed row of tokens and a `layout` keyword, which `transformers` passes on to the function
registered here. The layout is an object that knows which token sees which, and computes the attention.

In decoding, the layout holds the KV cache. In training and prefill, it holds a prefix tree: the sequences of this one
pass, packed into the row so that a shared prefix appears once. The tree is a batch format, not a cache.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rollgrove.model.attention.shared_kv import kv_source
from rollgrove.model.recurrent.interface import Recurrence

# The `attn_implementation` under which our function is registered.
IMPLEMENTATION = "rollgrove"
# Attention in plain torch holds the scores of this many queries at a time.
QUERY_SLICE = 256


class UnsupportedAttention(Exception):
    """The model needs an attention feature that our function doesn't have.

    The model then runs with its own attention, one sequence at a time. The message tells the user why.
    """


@dataclass(frozen=True)
class AttentionOptions:
    """The settings of one attention layer."""

    scale: float
    window: int | None
    """The sliding window: a token sees this many positions, including its own."""
    softcap: float | None
    sinks: Tensor | None = field(default=None, compare=False)
    """[heads]: the attention sinks. Each is a learned score that takes part in the softmax, but has no value vector."""
    kv_source: int | None = None
    """The earlier layer whose keys and values this layer is given. A KV cache stores them only for that layer."""

    def cap(self, scores: Tensor) -> Tensor:
        """Apply the soft cap, if there is one."""
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap

    def softmax(self, scores: Tensor) -> Tensor:
        """Return the attention weights in fp32, for `scores` of shape [heads, queries, keys]."""
        if self.sinks is None:
            return scores.softmax(-1, dtype=torch.float32)
        sinks = self.sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
        return torch.cat([scores.float(), sinks], -1).softmax(-1)[..., :-1]


class AttentionLayout(Protocol):
    """The attention of one forward pass. It knows which keys each token of the packed row can see."""

    @property
    def recurrence(self) -> Recurrence | None:
        """The operations of a hybrid model's recurrent layers in this pass. It may be None for other models."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Return the attention output [tokens, heads, head size]. This is called once for each layer, in order.

        `query` is [tokens, heads, head size]. `key` and `value` are [tokens, KV heads, head size].
        """


def masked_attention(query: Tensor, key: Tensor, value: Tensor, is_masked: Tensor, options: AttentionOptions) -> Tensor:
    """Compute attention in plain torch, with fp32 scores. The shapes are those of `AttentionLayout.attend`.

    `is_masked` is [queries, keys], and true where the query can't see the key.
    """
    with torch.autocast(query.device.type, enabled=False):
        # q: query, k: key, h: KV head, g: query head within the KV head's group, d: head dimension.
        grouped_query = torch.unflatten(query, 1, (key.shape[1], -1)).float()
        scores = options.cap(torch.einsum("qhgd,khd->hgqk", grouped_query, key.float()) * options.scale)
        weights = options.softmax(scores.masked_fill(is_masked, -torch.inf).flatten(0, 1)).view_as(scores)
        return torch.einsum("hgqk,khd->qhgd", weights.to(value.dtype), value).flatten(1, 2)


def suffix_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Compute causal attention in plain torch, for the last `len(query)` tokens of a sequence of `len(key)` tokens."""
    positions = torch.arange(len(key), device=key.device)
    outputs = []
    stop = len(key) - len(query)
    for queries in query.split(QUERY_SLICE):
        stop += len(queries)
        distance = positions[stop - len(queries) : stop, None] - positions[:stop]
        is_masked = (distance < 0) | (distance >= (options.window or stop))
        outputs.append(masked_attention(queries, key[:stop], value[:stop], is_masked, options))
    return torch.cat(outputs)


def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: AttentionLayout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other_inputs: Any,
) -> tuple[Tensor, None]:
    """Pass a call from `transformers` on to the layout. The signature is theirs, and `s_aux` has the attention sinks.

    The inputs are [1, heads or KV heads, tokens, head size]. The output is [1, tokens, heads, head size].
    """
    if layout is None:
        raise UnsupportedAttention("its layers don't pass keyword arguments on to the attention function")
    if attention_mask is not None:
        raise UnsupportedAttention("it makes its own attention mask")
    for name, other_input in other_inputs.items():
        if isinstance(other_input, Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedAttention(f"its attention takes an extra input, {name}")
    for states in (query, key, value):
        if states.dim() != 4 or len(states) != 1 or states.shape[2] != query.shape[2]:
            raise UnsupportedAttention("its attention does not have one query, key and value for each token")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window or None, softcap, s_aux, kv_source(module))

    # Under autocast the rotary embedding leaves queries and keys in fp32.
    device_type = value.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return layout.attend(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
