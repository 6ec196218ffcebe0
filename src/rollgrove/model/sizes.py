"""A model's dimensions, read from its config. Model families use different names for them."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ModelSizes:
    """The dimensions of a decoder. One that the config lacks gets a rough default."""

    hidden: int
    layers: int
    heads: int
    key_heads: int
    """The number of KV heads."""
    head_size: int
    intermediate: int
    """The width of the MLP that one token passes through. In an MoE model, the sum over the active experts."""
    active_experts: int
    """The number of experts that each token passes through, or 0 for a dense model."""
    vocabulary: int
    experts: int = 0
    """The number of experts in a layer that a token can be routed to, or 0 for a dense model."""

    @classmethod
    def from_config(cls, model_config: PreTrainedConfig) -> Self:
        """Read the sizes from a config. A multimodal model gives those of its text decoder."""
        config = model_config.get_text_config()

        def size(*names: str, default: int) -> int:
            """Return the first of these entries that is set. A list with one value per layer gives its maximum."""
            for name in names:
                value = getattr(config, name, None)
                if value:
                    return int(max(value) if isinstance(value, list | tuple) else value)
            return default

        hidden = size("hidden_size", "d_model", default=1024)
        heads = size("num_attention_heads", default=1)
        experts = size("num_experts_per_tok", default=0)
        intermediate = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        return cls(
            hidden=hidden,
            layers=size("num_hidden_layers", default=32),
            heads=heads,
            key_heads=size("num_key_value_heads", default=heads),
            head_size=size("qk_head_dim", "head_dim", default=hidden // heads),
            intermediate=intermediate * max(1, experts) + size("shared_expert_intermediate_size", default=0),
            active_experts=experts,
            vocabulary=size("vocab_size", default=1),
            experts=size("num_local_experts", "num_experts", "n_routed_experts", default=experts),
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size
