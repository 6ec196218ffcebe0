"""Layers that share KV: the last layers of Gemma 3n and Gemma 4 attend to the keys and values of earlier layers."""

from typing import Any

SHARED_STATES = "shared_kv_states"
"""The keyword of the mapping in which `transformers` passes keys and values from one decoder layer to later ones."""


def kv_source(attention: Any) -> int | None:
    """Return the index of the layer whose keys and values a stock attention module reads, or None if it has its own.

    That is the last layer of the same type (sliding or full) that computes any. Families that share by another rule
    also get None, so a KV cache stores a copy for each of their layers.
    """
    if not getattr(attention, "is_kv_shared_layer", False):
        return None
    num_shared_layers = getattr(attention.config, "num_kv_shared_layers", 0)
    if not num_shared_layers:
        return None
    layer_types = attention.config.layer_types
    own_type = layer_types[attention.layer_idx]
    return max(index for index, other in enumerate(layer_types[:-num_shared_layers]) if other == own_type)
