"""Which parts of the CUDA path can serve a model on a GPU, and the reason for each part that can't.

`plan` asks with what the model's config shows. At load the same questions are asked of the running model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from rollgrove.model.cuda.flash_attention import MAX_HEAD_SIZE, supports_head_sizes
from rollgrove.model.cuda.fused_modules import has_fused_modules
from rollgrove.model.cuda.inspection import AttentionShape
from rollgrove.model.cuda.operators import ALL_KERNELS, FLASH_ATTENTION, TRITON_KERNELS
from rollgrove.model.cuda.policy import CudaFeatures
from rollgrove.model.hardware import Hardware
from rollgrove.model.sizes import ModelSizes

# Above this, the decode kernel's blocks don't fit in a GPU's shared memory.
_MAX_DECODE_HEAD_SIZE = 512


@dataclass(frozen=True)
class CudaSupport:
    features: CudaFeatures
    fallbacks: tuple[str, ...] = ()
    """For each part that is not used: what runs instead, and why."""

    @property
    def uses_kernels(self) -> bool:
        return not self.features.kernels.isdisjoint(TRITON_KERNELS)

    def without_kernels(self, kernels: Iterable[str], fallback: str) -> "CudaSupport":
        remaining = self.features.kernels.difference(kernels)
        # A graph of the torch reference would be tied to one address of the KV cache, and to one sequence length.
        graphs = self.features.graphs and "paged_attention" in remaining
        return CudaSupport(replace(self.features, kernels=remaining, graphs=graphs), (*self.fallbacks, fallback))

    def without_fused_modules(self, reason: str) -> "CudaSupport":
        if not self.features.fused_modules:
            return self
        fallback = f"norms, RoPE and the MLP's activation use plain torch operators, because {reason}"
        return CudaSupport(replace(self.features, fused_modules=False), (*self.fallbacks, fallback))

    def without_graphs(self, reason: str) -> "CudaSupport":
        if not self.features.graphs:
            return self
        fallback = f"decoding runs without CUDA graphs, because {reason}"
        return CudaSupport(replace(self.features, graphs=False), (*self.fallbacks, fallback))


def expected_support(model: PreTrainedModel, hardware: Hardware) -> CudaSupport:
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
    return find_support(model, [layer], hardware)


def find_support(model: PreTrainedModel, attention: Iterable[AttentionShape], hardware: Hardware) -> CudaSupport:
    config = model.config.get_text_config()
    support = CudaSupport(CudaFeatures(ALL_KERNELS, fused_modules=True, graphs=True))
    if hardware.triton_unavailable_reason:
        fallback = (
            f"all work uses plain torch operators, without CUDA graphs, because {hardware.triton_unavailable_reason}"
        )
        return CudaSupport(CudaFeatures(frozenset(), fused_modules=False, graphs=False), (fallback,))
    layers = list(attention)
    obstacles = [_flash_obstacle(layer, hardware) for layer in layers]
    if any(obstacles):
        reason = next(filter(None, obstacles))
        fallback = f"training and prefill use blockwise torch attention, because {reason}"
        support = support.without_kernels([FLASH_ATTENTION] if all(obstacles) else [], fallback)
    if any(max(layer.key_size, layer.value_size) > _MAX_DECODE_HEAD_SIZE for layer in layers):
        reason = f"its heads are larger than {_MAX_DECODE_HEAD_SIZE}"
        fallback = f"decoding uses torch attention, without CUDA graphs, because {reason}"
        support = support.without_kernels(["paged_attention"], fallback)
    if not has_fused_modules(model):
        support = support.without_fused_modules(f"rollgrove has no fused modules for {config.model_type}")
    if ModelSizes.of(config).active_experts:
        if hardware.precision == "bf16":
            support = support.without_kernels([], "the experts compute in fp32, because they have no bf16 copy")
        support = support.without_graphs("a mixture of experts reads its routing on the host")
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "")
    if "dynamic" in rope_type or rope_type == "longrope":
        support = support.without_graphs(f"{rope_type} RoPE reads the largest position on the host")
    return support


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
