"""Which of two paths a model can use, and the `Policy` (the wrapper that runs it and returns log-probs) for that path.

- The fast path packs sequences into one row in which a shared prefix appears once, and uses the device's kernels.
- The fallback path is the model's own forward pass. It trains on one sequence at a time, and samples in batches.
"""

from dataclasses import dataclass, field, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollgrove.model.device import device_tuning
from rollgrove.model.fallback_policy import Decoding, FallbackPolicy
from rollgrove.model.fast_path import FastPath
from rollgrove.model.hardware import Hardware
from rollgrove.model.policy import Policy
from rollgrove.model.recurrent.sizes import recurrent_layer_type
from rollgrove.model.sizes import layer_settings
from rollgrove.model.views import model_view
from rollgrove.model.vision.encoder import ImageEncoder


@dataclass(frozen=True)
class ModelCapabilities:
    """The path and the optimizations that a model can use. They are valid for every model with the same config."""

    fallback_reason: str | None
    """The reason why the model can't use the fast path, or None if it can."""
    decoding: Decoding = field(default_factory=Decoding)
    """How the fallback path samples."""
    fast_path: FastPath = field(default_factory=FastPath)
    image_encoder: ImageEncoder | None = None
    """None in a run without images. Its cache belongs to the weights that the probe was given."""

    @property
    def notices(self) -> tuple[str, ...]:
        """The lines to print before a run: one for the fallback path, or else one for each unused optimization."""
        if self.fallback_reason:
            return (
                f"this model uses the fallback path, because {self.fallback_reason}. The results are correct, but it "
                "is slower: in training, prompts are not shared, and each micro-batch has one sample, whatever "
                "train.micro_batch_tokens says. In sampling, a batch must end before the next one starts, and each "
                "turn of an episode computes its whole history again.",
            )
        return tuple(f"{reason}." for reason in self.fast_path.unused_optimizations)

    def as_json(self) -> dict[str, bool | str | None]:
        return {
            "fast_path": self.fallback_reason is None,
            "kernels": self.fast_path.uses_gpu_kernels,
            "fallback_reason": self.fallback_reason or "; ".join(self.fast_path.unused_optimizations) or None,
        }

    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> Policy:
        if self.fallback_reason is None:
            return self.fast_path.policy(model, dtype).with_image_encoder(self.image_encoder)
        policy = replace(fallback_policy(model), dtype=dtype, decoding=self.decoding)
        return policy.with_image_encoder(self.image_encoder)

    def colocated_sampler_policy(self, model: PreTrainedModel, learner_policy: Policy) -> Policy:
        """Return the policy for a sampler that reads the learner's own weights, in the learner's process."""
        if self.fallback_reason is None:
            policy = self.fast_path.colocated_sampler_policy(model, learner_policy)
            return policy.with_image_encoder(self.image_encoder)
        return self.policy(model, learner_policy.dtype)


def fallback_policy(model: PreTrainedModel) -> FallbackPolicy:
    # Only eager attention is sure to apply a soft cap, and FlashAttention has no fp32.
    has_softcap = bool(layer_settings(model.config, "attn_logit_softcapping"))
    attention = "sdpa" if model._supports_sdpa and not has_softcap else "eager"
    view = model_view(model, attention)
    if hasattr(view.config, "rescale_every"):  # outside training mode, RWKV would scale its weights down, in place
        view.config.rescale_every = 0
    return FallbackPolicy(view, torch.float32, rope_switch(model.config))


def expected_capabilities(meta_model: PreTrainedModel, hardware: Hardware, longest_sequence: int) -> ModelCapabilities:
    """Return the capabilities as far as they are known without weights, for the dry-run command `rollgrove plan`.

    When the weights are loaded, `probe_capabilities` tests the model. It may then rule out more optimizations, or the
    whole fast path.
    """
    fallback_reason = config_fallback_reason(meta_model.config, longest_sequence)
    if fallback_reason:
        return ModelCapabilities(fallback_reason)
    return ModelCapabilities(None, fast_path=device_tuning(hardware.device).expected_fast_path(meta_model, hardware))


def config_fallback_reason(config: PreTrainedConfig, longest_sequence: int) -> str | None:
    """Return why the config rules out the fast path, or None. A test on a short input would miss these cases."""
    text_config = config.get_text_config()
    other_layer_types = set(getattr(text_config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    other_layer_types.discard(recurrent_layer_type(config))
    if other_layer_types:
        return f"it has {' and '.join(sorted(other_layer_types))} layers"
    if any(chunk_size < longest_sequence for chunk_size in layer_settings(config, "attention_chunk_size")):
        return "it attends in chunks"
    switch = rope_switch(config)
    if switch is not None and longest_sequence > switch:
        return f"its LongRoPE switches frequencies above {switch:,} tokens, and this run's sequences can be longer"
    if hasattr(config, "rescale_every"):  # RWKV, whose weights a trial of the fast path would scale down
        return "it has recurrent layers"
    return None


def rope_switch(config: PreTrainedConfig) -> int | None:
    """Return the sequence length above which LongRoPE uses its long frequencies, or None for any other RoPE."""
    ropes = [rope for rope in layer_settings(config, "rope_parameters") if rope.get("rope_type") == "longrope"]
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)
