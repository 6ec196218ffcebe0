"""Our attention function inside stock models.

The model is called with one packed row and a `layout` keyword, which `transformers` hands on to the function
registered here. The layout knows which token sees which: a forest in training and prefill, the KV cache in decoding.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "rollgrove"


class UnsupportedAttention(Exception):
    """The model asks something of its attention function that ours doesn't do."""


@dataclass(frozen=True)
class LayerOptions:
    scale: float
    window: int | None
    """A token sees this many positions, its own included."""
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """All are [tokens, heads, head size], with key and value heads not repeated. Called once a layer, in order."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        raise UnsupportedAttention("its layers don't pass keywords on to attention")
    if attention_mask is not None:
        raise UnsupportedAttention("it makes its own attention mask")
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedAttention(f"its attention takes an extra input, {name}")
    options = LayerOptions(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or None, softcap)
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return layout.attend(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)
