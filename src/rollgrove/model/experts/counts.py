"""What the memory estimate must know about the experts of a model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from transformers import PreTrainedModel

from rollgrove.model.lora_targets import decoder_expert_weights

if TYPE_CHECKING:
    from rollgrove.model.lora import Adapter


@dataclass(frozen=True)
class ExpertWeights:
    """Counts of the expert weights that are held differently from linear layers. The defaults suit a dense model."""

    in_fp32: int = 0
    """Fused experts of a kind that has no grouped products. They compute with their own code, from fp32 weights."""
    unquantized: int = 0
    """Fused experts that stay in the run's precision under QLoRA."""
    dequantized_at_once: int = 0
    """The largest fused weight in 4 bits. A product holds all of it in the run's precision."""
    have_lora: bool = False

    @classmethod
    def of(cls, meta_model: PreTrainedModel, adapter: "Adapter | None") -> Self:
        grouped = {name: weight.numel() for name, weight in decoder_expert_weights(meta_model).items()}
        others = [
            weight.numel()
            for name, weight in meta_model.named_parameters()
            if weight.dim() == 3 and "expert" in name and name not in grouped
        ]
        is_quantized = adapter is not None and adapter.settings.quantize_experts
        return cls(
            in_fp32=sum(others),
            unquantized=0 if is_quantized else sum(grouped.values()),
            dequantized_at_once=max(grouped.values()) if is_quantized else 0,
            have_lora=adapter is not None and bool(adapter.config.target_parameters),
        )
