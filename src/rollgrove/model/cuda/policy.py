"""The `Policy` (the wrapper that runs a model and returns log-probs) for a GPU.

It uses fused modules, FlashAttention and bf16 copies of the weights.
"""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from rollgrove.model.attention.interface import AttentionLayout
from rollgrove.model.attention.prefix_tree import PrefixTree
from rollgrove.model.cuda.flash_attention import FlashTreeLayout
from rollgrove.model.cuda.fused_modules import fuse_modules
from rollgrove.model.cuda.linear import MixedPrecisionLinear, refresh_copies, use_mixed_precision
from rollgrove.model.cuda.lm_head import CudaLMHead
from rollgrove.model.cuda.operators import FLASH_ATTENTION, TRITON_KERNELS, Operators, select_operators
from rollgrove.model.experts.grouped import use_grouped_products
from rollgrove.model.experts.products import GroupedProducts
from rollgrove.model.fast_path import fast_path_view
from rollgrove.model.policy import TreePolicy
from rollgrove.model.views import frozen_view
from rollgrove.model.vision.tower import output_layer, set_output_layer, text_backbone


@dataclass(frozen=True)
class CudaFeatures:
    """The CUDA optimizations that a run uses. They are chosen when the model loads, and sent to every worker."""

    kernels: frozenset[str]
    """Names from `operators.ALL_KERNELS`, and `operators.FLA`."""
    fused_modules: bool
    graphs: bool
    """Whether a decode step can be captured as a CUDA graph."""

    @property
    def uses_triton(self) -> bool:
        return not self.kernels.isdisjoint(TRITON_KERNELS)


@dataclass(frozen=True)
class CudaPolicy(TreePolicy):
    """A policy that runs on the CUDA kernels.

    The learner and a sampler in its process use the same object, and so the same bf16 copy of the weights.
    """

    source: PreTrainedModel
    """The unchanged `transformers` model. `model` is a view of it: other modules over the same parameters."""
    features: CudaFeatures
    operators: Operators

    @classmethod
    def build(cls, source: PreTrainedModel, dtype: torch.dtype, features: CudaFeatures) -> Self:
        operators = select_operators(features.kernels)
        model = fast_path_view(source, operators.delta_scan)
        use_grouped_products(model, GroupedProducts(operators.grouped_matmul, operators.add_grouped_gradient))
        if features.fused_modules:
            fuse_modules(text_backbone(model), operators, dtype)
        if dtype == torch.bfloat16:
            use_mixed_precision(text_backbone(model))
            set_output_layer(model, MixedPrecisionLinear(output_layer(model)))
        return cls(model, dtype, source, features, operators)

    def refresh_weights(self) -> None:
        refresh_copies(self.model)

    def for_sampling(self) -> Self:
        self.refresh_weights()
        return self

    def snapshot(self) -> Self:
        copy = self.build(frozen_view(self.source, self.dtype, detached=True), self.dtype, self.features)
        return copy.with_image_encoder(self.image_encoder)

    def tree_layout(self, tree: PrefixTree) -> AttentionLayout:
        if FLASH_ATTENTION in self.features.kernels:
            return FlashTreeLayout(tree, self.device)
        return super().tree_layout(tree)

    def head(self) -> CudaLMHead:
        base = super().head()
        layer = output_layer(self.model)
        has_bf16_weight = isinstance(layer, MixedPrecisionLinear)
        compute_weight = layer.bf16_weight() if has_bf16_weight else layer.weight.detach()
        return CudaLMHead(base.weight, base.bias, base.scale, base.softcap, base.dtype, compute_weight, self.operators)
