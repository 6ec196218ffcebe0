"""Which parts of the CUDA path can serve a model on a GPU, and the reason for each part that can't.

`plan` asks with what the model's config shows. At load the same questions are asked of the running model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from transformers import PreTrainedModel

from rollgrove.config import Config
from rollgrove.model.cuda.flash_attention import MAX_HEAD_SIZE, supports_head_sizes
from rollgrove.model.cuda.fused_modules import has_fused_modules
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.memory import CudaMemory
from rollgrove.model.cuda.operators import ALL_KERNELS, FLASH_ATTENTION
from rollgrove.model.cuda.policy import CudaFeatures, CudaPolicy
from rollgrove.model.fast_path import FastPath
from rollgrove.model.hardware import Hardware
from rollgrove.model.memory import ComputeMemory, RunShape
from rollgrove.model.policy import Policy
from rollgrove.model.sizes import ModelSizes

# Above this, the decode kernel's blocks don't fit in a GPU's shared memory.
_MAX_DECODE_HEAD_SIZE = 512


@dataclass(frozen=True)
class CudaFastPath(FastPath):
    features: CudaFeatures
    notices: tuple[str, ...] = ()
    """For each optimization that is not used: what runs instead, and why."""

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return self.notices

    @property
    def uses_kernels(self) -> bool:
        return self.features.uses_triton

    def for_config(self, config: Config) -> Self:
        if config.rollout.cuda_graphs:
            return self
        return replace(self, features=replace(self.features, graphs=False))

    def describe(self, config: Config) -> str:
        parts = []
        if self.uses_kernels:
            parts.append("Triton kernels")
        if self.features.graphs and config.rollout.cuda_graphs and config.rollout.engine != "vllm":
            parts.append("CUDA graphs")
        return " and ".join(parts)

    def policy(self, model: PreTrainedModel, dtype: torch.dtype) -> CudaPolicy:
        return CudaPolicy.build(model, dtype, self.features)

    def colocated_sampler_policy(self, model: PreTrainedModel, learner_policy: Policy) -> Policy:
        """The sampler shares the learner's policy, and with it one bf16 copy of the weights."""
        return learner_policy

    def memory(self, run: RunShape) -> ComputeMemory:
        return CudaMemory(run, self.features)

    def without_kernels(self, kernels: Iterable[str], fallback: str) -> "CudaFastPath":
        remaining = self.features.kernels.difference(kernels)
        # A graph of the torch reference would be tied to one address of the KV cache, and to one sequence length.
        graphs = self.features.graphs and "paged_attention" in remaining
        return CudaFastPath(replace(self.features, kernels=remaining, graphs=graphs), (*self.fallbacks, fallback))

    def without_fused_modules(self, reason: str) -> "CudaFastPath":
        if not self.features.fused_modules:
            return self
        fallback = f"norms, RoPE and the MLP's activation use plain torch operators, because {reason}"
        return CudaFastPath(replace(self.features, fused_modules=False), (*self.fallbacks, fallback))

    def without_graphs(self, reason: str) -> "CudaFastPath":
        if not self.features.graphs:
            return self
        fallback = f"decoding runs without CUDA graphs, because {reason}"
        return CudaFastPath(replace(self.features, graphs=False), (*self.fallbacks, fallback))


def expected_fast_path(model: PreTrainedModel, hardware: Hardware) -> CudaFastPath:
    """From the config and the modules of `model`, which needs no weights."""
    config = model.config.get_text_config()
    sizes = ModelSizes.of(config)
    layer = AttentionShape(
        heads=sizes.heads,
        key_heads=sizes.key_heads,
        key_size=sizes.head_size,
        value_size=getattr(config, "v_head_dim", None) or sizes.head_size,
        scale=1.0,
        window=None,
        softcap=getattr(config, "attn_logit_softcapping", None),
        has_sinks=any(name.endswith(".sinks") for name, _ in model.named_parameters()),
    )
    return select_fast_path(model, [layer], hardware)


def select_fast_path(model: PreTrainedModel, attention: Iterable[AttentionShape], hardware: Hardware) -> CudaFastPath:
    config = model.config.get_text_config()
    fast_path = CudaFastPath(CudaFeatures(ALL_KERNELS, fused_modules=True, graphs=True))
    if hardware.triton_unavailable_reason:
        fallback = (
            f"all work uses plain torch operators, without CUDA graphs, because {hardware.triton_unavailable_reason}"
        )
        return CudaFastPath(CudaFeatures(frozenset(), fused_modules=False, graphs=False), (fallback,))
    layers = list(attention)
    obstacles = [_flash_obstacle(layer, hardware) for layer in layers]
    if any(obstacles):
        reason = next(filter(None, obstacles))
        fallback = f"training and prefill use blockwise torch attention, because {reason}"
        fast_path = fast_path.without_kernels([FLASH_ATTENTION] if all(obstacles) else [], fallback)
    if any(max(layer.key_size, layer.value_size) > _MAX_DECODE_HEAD_SIZE for layer in layers):
        reason = f"its heads are larger than {_MAX_DECODE_HEAD_SIZE}"
        fallback = f"decoding uses torch attention, without CUDA graphs, because {reason}"
        fast_path = fast_path.without_kernels(["paged_attention"], fallback)
    if not has_fused_modules(model):
        fast_path = fast_path.without_fused_modules(f"rollgrove has no fused modules for {config.model_type}")
    if ModelSizes.of(config).active_experts:
        if hardware.precision == "bf16":
            fast_path = fast_path.without_kernels([], "the experts compute in fp32, because they have no bf16 copy")
        fast_path = fast_path.without_graphs("a mixture of experts reads its routing on the host")
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "")
    if "dynamic" in rope_type or rope_type == "longrope":
        fast_path = fast_path.without_graphs(f"{rope_type} RoPE reads the largest position on the host")
    return fast_path


def _flash_obstacle(layer: AttentionShape, hardware: Hardware) -> str | None:
    if hardware.precision != "bf16":
        return "FlashAttention has no fp32"
    if layer.softcap:
        return "FlashAttention in torch has no soft cap"
    if layer.has_sinks:
        return "FlashAttention in torch has no attention sinks"
    if not supports_head_sizes(layer.key_size, layer.value_size):
        return f"FlashAttention needs one head size for keys and values, a multiple of 8 and at most {MAX_HEAD_SIZE}"
    return None
