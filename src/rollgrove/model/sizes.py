"""A model's dimensions, read from its config. Model families use different names for them."""

from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedConfig

# The entries of `layer_types` for layers without softmax attention, and so without a KV cache.
_LAYER_TYPES_WITHOUT_ATTENTION = {"linear_attention", "conv", "mamba", "recurrent", "moe", "mlp"}


def layer_configs(model_config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return the config of each decoder layer.

    Read a layer's settings from here. If a setting differs by layer, as `head_dim` does in Gemma 4, reading it from the
    model's config raises an error, even through `getattr` with a default.
    """
    config = model_config.get_text_config()
    if config.is_heterogeneous:
        return list(config.per_layer_config)
    return [config] * _size(config, "num_hidden_layers", default=32)


def layer_settings(model_config: PreTrainedConfig, name: str) -> list[Any]:
    """Return the setting `name` of each decoder layer in which it is set."""
    values = (getattr(config, name, None) for config in layer_configs(model_config))
    return [value for value in values if value]


@dataclass(frozen=True)
class LayerSizes:
    """The dimensions of one decoder layer. A recurrent layer gets those of the model's attention, as a rough guess."""

    heads: int
    key_heads: int
    """The number of KV heads."""
    head_size: int
    value_size: int
    """The size of a value head, which is `head_size` in most families."""
    intermediate: int
    """The width of the MLP that one token passes through. In an MoE model, the sum over the active experts."""
    has_attention: bool
    """Whether the layer has softmax attention. A recurrent layer has a state of fixed size instead."""
    shares_kv: bool
    """Whether the layer attends to the keys and values of an earlier layer, and computes none of its own."""

    @classmethod
    def from_config(cls, config: PreTrainedConfig, index: int, num_layers: int) -> Self:
        """Read the sizes of layer `index` from its entry in `layer_configs`."""

        def size(*names: str, default: int) -> int:
            return _size(config, *names, default=default, layer=index)

        hidden = _hidden_size(config)
        heads = size("num_attention_heads", default=1)
        head_size = size("qk_head_dim", "head_dim", default=hidden // heads)
        layer_types = getattr(config, "layer_types", None) or ()
        shares_kv = index >= num_layers - size("num_kv_shared_layers", default=0)

        intermediate = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        intermediate *= max(1, _active_experts(config))
        intermediate += size("shared_expert_intermediate_size", default=0)
        if getattr(config, "enable_moe_block", False):  # Gemma 4 runs a dense MLP beside its experts
            intermediate += size("intermediate_size", default=0)
        if shares_kv and getattr(config, "use_double_wide_mlp", False):
            intermediate += size("intermediate_size", default=0)
        return cls(
            heads=heads,
            key_heads=size("num_key_value_heads", default=heads),
            head_size=head_size,
            value_size=size("v_head_dim", default=head_size),
            intermediate=intermediate,
            has_attention=index >= len(layer_types) or layer_types[index] not in _LAYER_TYPES_WITHOUT_ATTENTION,
            shares_kv=shares_kv,
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def kv_width(self) -> int:
        """The numbers that one token adds to this layer's KV cache: its keys and its values."""
        if self.shares_kv or not self.has_attention:
            return 0
        return self.key_heads * (self.head_size + self.value_size)


@dataclass(frozen=True)
class ModelSizes:
    """The dimensions of a decoder. One that the config lacks gets a rough default."""

    hidden: int
    vocabulary: int
    by_layer: tuple[LayerSizes, ...]
    active_experts: int
    """The number of experts that each token passes through, or 0 for a dense model."""
    experts: int
    """The number of experts in a layer that a token can be routed to, or 0 for a dense model."""
    per_layer_input: int
    """The width of the extra embedding that each layer gets for a token (Gemma 3n and 4), or 0 if there is none."""
    per_layer_vocabulary: int
    """The number of tokens that have such embeddings."""

    @classmethod
    def from_config(cls, model_config: PreTrainedConfig) -> Self:
        """Read the sizes from a config. A multimodal model gives those of its text decoder."""
        configs = layer_configs(model_config)
        first = configs[0]
        active_experts = max(map(_active_experts, configs))
        expert_names = "num_local_experts", "num_experts", "n_routed_experts"
        return cls(
            hidden=_hidden_size(first),
            vocabulary=_size(first, "vocab_size", default=1),
            by_layer=tuple(LayerSizes.from_config(config, index, len(configs)) for index, config in enumerate(configs)),
            active_experts=active_experts,
            experts=max(_size(config, *expert_names, default=active_experts) for config in configs),
            per_layer_input=_size(first, "hidden_size_per_layer_input", default=0),
            per_layer_vocabulary=_size(first, "vocab_size_per_layer_input", default=0),
        )

    @property
    def layers(self) -> int:
        return len(self.by_layer)

    @property
    def attention_layers(self) -> list[LayerSizes]:
        return [layer for layer in self.by_layer if layer.has_attention]

    @property
    def heads(self) -> int:
        """The most attention heads that a layer has."""
        return max(layer.heads for layer in self.by_layer)

    @property
    def kv_width(self) -> int:
        """The numbers that one token adds to the KV cache, over all layers. It is 0 in a purely recurrent model."""
        return sum(layer.kv_width for layer in self.by_layer)

    @property
    def per_layer_embedding_parameters(self) -> int:
        return self.per_layer_vocabulary * self.layers * self.per_layer_input


def _hidden_size(config: PreTrainedConfig) -> int:
    return _size(config, "hidden_size", "d_model", default=1024)


def _active_experts(config: PreTrainedConfig) -> int:
    if not getattr(config, "enable_moe_block", True):
        return 0
    return _size(config, "num_experts_per_tok", "top_k_experts", default=0)


def _size(config: PreTrainedConfig, *names: str, default: int, layer: int | None = None) -> int:
    """Return the first of these entries that is set. A list gives its value for `layer`, or else its maximum."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, list | tuple):
            if layer is not None and len(value) == getattr(config, "num_hidden_layers", None):
                value = value[layer]
            else:
                value = max(value, default=0)
        if value:
            return int(value)
    return default
