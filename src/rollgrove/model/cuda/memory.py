"""The bytes that the CUDA kernels hold for each token. tests/test_gpu_memory.py compares them with a trace."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from rollgrove.model.cuda.flash_attention import gather_limit
from rollgrove.model.cuda.inputs import PAGE_TOKENS, pages_for
from rollgrove.model.cuda.operators import ALL_KERNELS
from rollgrove.model.cuda.policy import CudaFeatures
from rollgrove.model.lm_head import chunk_rows
from rollgrove.model.sizes import ModelSizes
from rollgrove.plan.budgets import Workload

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class KernelMemory:
    """For a model with fused modules and FlashAttention, which computes in bf16 with an fp32 residual stream."""

    sizes: ModelSizes
    has_head_norms: bool
    """Whether queries and keys have norms of their own, as in Qwen3."""
    norms_per_layer: int
    """Not counting those of the heads."""
    is_lora: bool

    @classmethod
    def of(cls, model: PreTrainedConfig, features: CudaFeatures, is_lora: bool) -> "KernelMemory | None":
        """None if a part of the model runs on plain torch operators, which keep more."""
        sizes, family = ModelSizes.of(model), model.get_text_config().model_type
        if features.kernels != ALL_KERNELS or not features.fused_modules or sizes.active_experts:
            return None
        return cls(sizes, family.startswith(("qwen3", "gemma3")), 4 if family.startswith("gemma") else 2, is_lora)

    @property
    def saved_per_token(self) -> int:
        """What one layer keeps for its backward pass."""
        sizes = self.sizes
        norms = (2 * (_FP32 + _BF16) + (self.norms_per_layer - 2) * _BF16) * sizes.hidden
        attention = _BF16 * 2 * (sizes.query_width + sizes.key_width) + _FP32 * sizes.heads
        if self.has_head_norms:
            attention += _BF16 * (sizes.query_width + sizes.key_width)
        return norms + attention + _BF16 * 3 * sizes.intermediate

    def forward_pass(self, tokens: int, gathered: int) -> int:
        """The peak of a pass without a gradient, whose attention gathers `gathered` keys."""
        sizes = self.sizes
        stream = (4 * _FP32 + 2 * _BF16) * sizes.hidden + 4 * _FP32 * sizes.head_size
        attention = _BF16 * (tokens * 4 * (sizes.query_width + sizes.key_width) + gathered * 2 * sizes.key_width)
        return tokens * stream + max(attention, tokens * _BF16 * 3 * sizes.intermediate)

    def training_pass(self, tokens: int, prompt_copies: int, checkpointing: bool) -> int:
        """The peak of a forward and backward pass. `prompt_copies` is the tokens of one prompt for each sample."""
        sizes = self.sizes
        saved = sizes.layers * self.saved_per_token
        if checkpointing:
            saved = sizes.layers * _FP32 * sizes.hidden + self.saved_per_token
        # At the very end the embeddings' gradient is a whole table, which is then added to their `grad`.
        embeddings = 0 if self.is_lora else _FP32 * (sizes.vocabulary + 2 * tokens) * sizes.hidden
        return max(tokens * saved + self._backward_buffers(tokens, prompt_copies), embeddings)

    def _backward_buffers(self, tokens: int, prompt_copies: int) -> int:
        sizes = self.sizes
        stream = tokens * ((2 * _FP32 + 2 * _BF16) * sizes.hidden + 4 * _FP32 * sizes.head_size)
        mlp = tokens * _BF16 * (4 if self.is_lora else 2) * sizes.intermediate
        # Gathered keys and values, their gradients, and FlashAttention's own gradients of them for each query head.
        gathered = min(gather_limit(tokens), tokens + prompt_copies)
        attention = gathered * _BF16 * (4 * sizes.key_width + 2 * sizes.query_width)
        attention += tokens * ((_FP32 + 2 * _BF16) * sizes.query_width + 2 * _FP32 * sizes.key_width)
        # By then the MLP's activations of that layer are gone.
        attention -= tokens * _BF16 * 3 * sizes.intermediate
        rows = min(tokens, chunk_rows(sizes.vocabulary, torch.device("cuda")))
        head = rows * sizes.vocabulary * (_FP32 + _BF16)
        return stream + max(mlp, attention, head)


def paged_cache_demand(workload: Workload) -> int:
    """Return the tokens of paged KV cache that let all samples run at once. A group shares its prompt's full pages."""
    shared = 0 if workload.multi_turn else (workload.longest_prompt - 1) // PAGE_TOKENS
    own = pages_for(workload.longest_sequence) - shared
    return PAGE_TOKENS * (workload.prompts_at_once * shared + workload.samples_at_once * own)
