"""How a model is run: on the fast or the plain path, and with which parts of the CUDA path."""

from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollgrove.model.attention.interface import IMPLEMENTATION
from rollgrove.model.cuda.policy import CudaPolicy
from rollgrove.model.cuda.support import CudaSupport, expected_support
from rollgrove.model.hardware import Hardware
from rollgrove.model.policy import FallbackPolicy, Policy, TreePolicy
from rollgrove.model.views import model_view


@dataclass(frozen=True)
class ModelCapabilities:
    """How a model is to be run. It holds for any model of the same config."""

    fallback_reason: str | None
    cache_name: str | None = None
    cuda: CudaSupport | None = None
    """Set for the fast path on a GPU."""

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """A notice for each part of the fast path that is not used."""
        if self.fallback_reason:
            return (
                f"this model takes the plain path, because {self.fallback_reason}. That is correct but slower: no prompt "
                "is shared, and samples are trained one at a time, whatever train.micro_batch_tokens says. Episodes "
                "are also sampled so.",
            )
        return tuple(f"{fallback}." for fallback in self.cuda.fallbacks) if self.cuda else ()

    def as_json(self) -> dict[str, bool | str | None]:
        reasons = [self.fallback_reason] if self.fallback_reason else self.cuda.fallbacks if self.cuda else []
        return {
            "fast_path": self.fallback_reason is None,
            "kernels": self.cuda is not None and self.cuda.uses_kernels,
            "fallback_reason": "; ".join(reasons) or None,
        }

    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> Policy:
        if self.cuda is not None:
            return CudaPolicy.build(model, dtype, self.cuda.features)
        if self.fallback_reason is None:
            return TreePolicy(model_view(model, IMPLEMENTATION), dtype)
        return replace(fallback_policy(model), dtype=dtype, cache_name=self.cache_name)


def fallback_policy(model: PreTrainedModel) -> FallbackPolicy:
    # Only eager attention is sure to apply a soft cap, and flash attention has no fp32.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    attention = "sdpa" if model._supports_sdpa and not capped else "eager"
    return FallbackPolicy(model_view(model, attention), torch.float32, rope_switch(model.config))


def expected_capabilities(shell: PreTrainedModel, hardware: Hardware, longest_sequence: int) -> ModelCapabilities:
    """What `plan` can tell without weights. The probe at load may find further obstacles."""
    obstacle = config_fallback_reason(shell.config, longest_sequence)
    if obstacle or hardware.device.type != "cuda":
        return ModelCapabilities(obstacle)
    return ModelCapabilities(None, cuda=expected_support(shell, hardware))


def config_fallback_reason(config: PreTrainedConfig, longest_sequence: int) -> str | None:
    """Why the fast path can't serve this run, as far as the config shows. A short probe would miss these."""
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if (getattr(text, "attention_chunk_size", None) or longest_sequence) < longest_sequence:
        return "it attends in chunks"
    if (switch := rope_switch(config)) is not None and longest_sequence > switch:
        return f"its LongRoPE changes every position once a sequence passes {switch:,} tokens, as this run's can"
    return None


def rope_switch(config: PreTrainedConfig) -> int | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
