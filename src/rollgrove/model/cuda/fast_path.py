"""Choose the CUDA optimizations that a model can use, and record the reason for each one that it can't use.

`rollgrove plan` makes this choice from the model's config. Once the weights are loaded, it is made again from the
running model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedModel

from rollgrove.config import Config
from rollgrove.model.cuda.fla import fla_unavailable_reason
from rollgrove.model.cuda.flash_attention import MAX_HEAD_SIZE, supports_head_sizes
from rollgrove.model.cuda.fused_modules import has_fused_modules
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.memory import CudaMemory
from rollgrove.model.cuda.operators import ALL_KERNELS, DECODE_KERNELS, FLA, FLASH_ATTENTION
from rollgrove.model.cuda.policy import CudaFeatures, CudaPolicy
from rollgrove.model.experts.stock import fused_experts
from rollgrove.model.fast_path import FastPath
from rollgrove.model.hardware import Hardware
from rollgrove.model.memory import ComputeMemory, RunShape
from rollgrove.model.policy import Policy
from rollgrove.model.recurrent.sizes import RecurrentSizes
from rollgrove.model.sizes import ModelSizes, layer_configs, layer_settings

# Above this head size, the decode kernel's blocks of keys and values don't fit in a GPU's shared memory.
_MAX_DECODE_HEAD_SIZE = 512


@dataclass(frozen=True)
class CudaFastPath(FastPath):
    """The optimizations with which a model runs on a GPU, on the fast path (which computes shared prefixes once)."""

    features: CudaFeatures
    notices: tuple[str, ...] = ()
    """One line for the user about each optimization that is not used. It says what runs instead, and why."""

    @property
    def unused_optimizations(self) -> tuple[str, ...]:
        return self.notices

    @property
    def uses_gpu_kernels(self) -> bool:
        return self.features.uses_triton

    def for_config(self, config: Config) -> Self:
        if config.rollout.cuda_graphs:
            return self
        return replace(self, features=replace(self.features, graphs=False))

    def describe(self, config: Config) -> str:
        parts = []
        if self.uses_gpu_kernels:
            parts.append("Triton kernels")
        uses_builtin_sampler = config.samples_completions and config.rollout.engine != "vllm"
        if self.features.graphs and config.rollout.cuda_graphs and uses_builtin_sampler:
            parts.append("CUDA graphs")
        return " and ".join(parts)

    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> CudaPolicy:
        return CudaPolicy.build(model, dtype, self.features)

    def colocated_sampler_policy(self, model: PreTrainedModel, learner_policy: Policy) -> Policy:
        """Return the learner's own policy, so that the sampler and the learner share one bf16 copy of the weights."""
        return learner_policy

    def memory(self, run: RunShape) -> ComputeMemory:
        return CudaMemory(run, self.features)

    def with_notice(self, notice: str) -> Self:
        """Return this fast path with one more notice, and the same features."""
        return replace(self, notices=(*self.notices, notice))

    def without_kernel(self, kernel: str, notice: str) -> Self:
        """Return this fast path with torch operators in place of `kernel`."""
        remaining = self.features.kernels - {kernel}
        graphs = self.features.graphs and kernel not in DECODE_KERNELS
        features = replace(self.features, kernels=remaining, graphs=graphs)
        return replace(self, features=features).with_notice(notice)

    def without_fused_modules(self, reason: str) -> Self:
        if not self.features.fused_modules:
            return self
        features = replace(self.features, fused_modules=False)
        notice = f"norms, RoPE and the MLP's activation use plain torch operators, because {reason}"
        return replace(self, features=features).with_notice(notice)

    def without_graphs(self, reason: str) -> Self:
        if not self.features.graphs:
            return self
        features = replace(self.features, graphs=False)
        notice = f"decoding runs without CUDA graphs, because {reason}"
        return replace(self, features=features).with_notice(notice)


def expected_fast_path(model: PreTrainedModel, hardware: Hardware) -> CudaFastPath:
    """Return the fast path that the config and the modules of `model` allow. No weights are read."""
    layers = zip(ModelSizes.from_config(model.config).by_layer, layer_configs(model.config), strict=True)
    attention = [
        AttentionShape(
            heads=sizes.heads,
            key_heads=sizes.key_heads,
            key_size=sizes.head_size,
            value_size=sizes.value_size,
            scale=1.0,
            window=None,
            softcap=getattr(config, "attn_logit_softcapping", None),
        )
        for sizes, config in layers
        if sizes.has_attention
    ]
    return select_fast_path(model, attention, hardware)


def select_fast_path(model: PreTrainedModel, attention: Iterable[AttentionShape], hardware: Hardware) -> CudaFastPath:
    """Start from all optimizations, and remove those that the hardware or the model can't use."""
    if hardware.triton_unavailable_reason:
        notice = (
            f"all work uses plain torch operators, without CUDA graphs, because {hardware.triton_unavailable_reason}"
        )
        return CudaFastPath(CudaFeatures(frozenset(), fused_modules=False, graphs=False), (notice,))

    config = model.config.get_text_config()
    fast_path = CudaFastPath(CudaFeatures(ALL_KERNELS, fused_modules=True, graphs=True))
    fast_path = _select_attention_kernels(fast_path, list(attention), hardware)
    if RecurrentSizes.from_config(config).heads:
        fast_path = _with_fla(fast_path, hardware)
    if not has_fused_modules(model):
        fast_path = fast_path.without_fused_modules(f"rollgrove has no fused modules for {config.model_type}")
    if ModelSizes.from_config(config).active_experts and not fused_experts(model):
        fast_path = fast_path.with_notice("the experts run their own code, because this kind has no grouped products")
        fast_path = fast_path.without_graphs("these experts read their routing on the host")

    for rope in layer_settings(config, "rope_parameters"):
        rope_type = rope.get("rope_type", "")
        if "dynamic" in rope_type or rope_type == "longrope":
            fast_path = fast_path.without_graphs(f"{rope_type} RoPE reads the largest position on the host")
    return fast_path


def _with_fla(fast_path: CudaFastPath, hardware: Hardware) -> CudaFastPath:
    reason = fla_unavailable_reason(hardware)
    if reason:
        return fast_path.with_notice(f"training and prefill run the DeltaNet layers in torch, because {reason}")
    return replace(fast_path, features=replace(fast_path.features, kernels=fast_path.features.kernels | {FLA}))


def _select_attention_kernels(
    fast_path: CudaFastPath, layers: list[AttentionShape], hardware: Hardware
) -> CudaFastPath:
    """Return `fast_path` without the attention kernels that don't support `layers`."""
    flash_reasons = [_flash_unsupported_reason(layer, hardware) for layer in layers]
    if any(flash_reasons):
        reason = next(filter(None, flash_reasons))
        notice = "training and prefill use blockwise torch attention"
        if all(flash_reasons):
            fast_path = fast_path.without_kernel(FLASH_ATTENTION, f"{notice}, because {reason}")
        else:  # the other layers still use FlashAttention
            num_layers = sum(map(bool, flash_reasons))
            fast_path = fast_path.with_notice(f"{notice} in {num_layers} of {len(layers)} layers, because {reason}")

    if any(max(layer.key_size, layer.value_size) > _MAX_DECODE_HEAD_SIZE for layer in layers):
        reason = f"the model's attention heads are larger than {_MAX_DECODE_HEAD_SIZE}"
        notice = f"decoding uses torch attention, without CUDA graphs, because {reason}"
        fast_path = fast_path.without_kernel("paged_attention", notice)
    return fast_path


def _flash_unsupported_reason(layer: AttentionShape, hardware: Hardware) -> str | None:
    """Return why FlashAttention can't run this layer, or None if it can."""
    if hardware.precision != "bf16":
        return "FlashAttention has no fp32"
    if layer.softcap:
        return "FlashAttention in torch has no soft cap"
    if not supports_head_sizes(layer.key_size, layer.value_size):
        return f"FlashAttention needs one head size for keys and values, a multiple of 8 and at most {MAX_HEAD_SIZE}"
    return None
