"""A model's dimensions, under whichever names its config has them."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ModelSizes:
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    intermediate: int
    """The width of the MLP that one token passes through. In a mixture, that of its active experts together."""
    active_experts: int
    vocabulary: int

    @classmethod
    def of(cls, model: PreTrainedConfig) -> Self:
        config = model.get_text_config()

        def size(*names: str, default: int) -> int:
            values = (getattr(config, name, None) for name in names)
            found = next((value for value in values if value), default)
            return int(max(found) if isinstance(found, list | tuple) else found)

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
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size
