"""Our attention function inside stock models.

The model is called with one packed row and a `layout` keyword, which `transformers` hands on to the function
registered here. The layout knows which token sees which: a forest in training and prefill, the KV cache in decoding.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "rollgrove"
# Attention in plain torch holds the scores of this many queries at a time.
QUERY_SLICE = 256


class UnsupportedAttention(Exception):
    """The model asks something of its attention function that ours doesn't do."""


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None
    """A token sees this many positions, its own included."""
    softcap: float | None
    sinks: Tensor | None = field(default=None, compare=False)
    """[heads]: a learned score that takes a share of each head's softmax, and has no value."""

    @property
    def is_plain_softmax(self) -> bool:
        """Whether fused attention kernels can compute it. They have neither a soft cap nor sinks."""
        return self.softcap is None and self.sinks is None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap

    def softmax(self, scores: Tensor) -> Tensor:
        """Attention weights in fp32, from `scores` of shape [heads, queries, keys]."""
        if self.sinks is None:
            return scores.softmax(-1, dtype=torch.float32)
        sinks = self.sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
        return torch.cat([scores.float(), sinks], -1).softmax(-1)[..., :-1]


class AttentionLayout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """All are [tokens, heads, head size], with key and value heads not repeated. Called once a layer, in order."""


def masked_attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, options: AttentionOptions) -> Tensor:
    """Attention in plain torch, with scores in fp32. `hidden` is [queries, keys], and true where a key is not seen."""
    with torch.autocast(query.device.type, enabled=False):
        grouped = torch.unflatten(query, 1, (key.shape[1], -1)).float()
        scores = options.cap(torch.einsum("qhgd,khd->hgqk", grouped, key.float()) * options.scale)
        weights = options.softmax(scores.masked_fill(hidden, -torch.inf).flatten(0, 1)).view_as(scores)
        return torch.einsum("hgqk,khd->qhgd", weights.to(value.dtype), value).flatten(1, 2)


def suffix_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention in plain torch, for the last `len(query)` tokens of one sequence of `len(key)` tokens."""
    positions = torch.arange(len(key), device=key.device)
    outputs = []
    stop = len(key) - len(query)
    for queries in query.split(QUERY_SLICE):
        stop += len(queries)
        distance = positions[stop - len(queries) : stop, None] - positions[:stop]
        hidden = (distance < 0) | (distance >= (options.window or stop))
        outputs.append(masked_attention(queries, key[:stop], value[:stop], hidden, options))
    return torch.cat(outputs)


def _attention(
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
    **others: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise UnsupportedAttention("its layers don't pass keywords on to attention")
    if attention_mask is not None:
        raise UnsupportedAttention("it makes its own attention mask")
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedAttention(f"its attention takes an extra input, {name}")
    if any(
        states.dim() != 4 or (len(states), states.shape[2]) != (1, query.shape[2]) for states in (query, key, value)
    ):
        raise UnsupportedAttention("its attention does not have one query, key and value for each token")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window or None, softcap, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return layout.attend(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)
