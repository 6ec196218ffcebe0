"""Memory estimates for a run on a GPU, in bytes. A test compares them with a trace of the real code."""

from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from rollgrove.model.attention.interface import QUERY_SLICE
from rollgrove.model.cuda.flash_attention import gather_limit, supports_head_sizes
from rollgrove.model.cuda.inputs import PAGE_TOKENS, padded_rows, pages_for
from rollgrove.model.cuda.operators import ALL_KERNELS
from rollgrove.model.cuda.policy import CudaFeatures
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.lm_head import chunk_rows
from rollgrove.model.memory import BF16, FP32, ComputeMemory
from rollgrove.model.sizes import LayerSizes, ModelSizes
from rollgrove.plan.budgets import Workload


@dataclass(frozen=True)
class KernelMemory:
    """The activation memory of a model that runs on fused modules and FlashAttention.

    Such a model computes in bf16, and keeps its residual stream in fp32.
    """

    sizes: ModelSizes
    has_head_norms: bool
    """Whether queries and keys have norms of their own, as in Qwen3."""
    norms_per_layer: int
    """The number of norms in a decoder layer, without the query and key norms."""
    is_lora: bool
    trains_embeddings: bool
    trains_experts: bool
    """Whether the experts, or LoRA weights on them, get gradients."""
    has_clamped_experts: bool
    """Whether the experts have the biases and the longer activation function of gpt-oss."""

    @classmethod
    def of(
        cls,
        model: PreTrainedConfig,
        features: CudaFeatures,
        is_lora: bool,
        trains_embeddings: bool,
        experts: ExpertWeights,
    ) -> "KernelMemory | None":
        """Return None if a part of the model runs on plain torch operators, which use more memory."""
        sizes = ModelSizes.from_config(model)
        family = model.get_text_config().model_type
        if features.kernels != ALL_KERNELS or not features.fused_modules or experts.in_fp32:
            return None
        heads_fit = all(supports_head_sizes(layer.head_size, layer.value_size) for layer in sizes.attention_layers)
        if sizes.per_layer_input or not heads_fit:
            return None
        has_head_norms = family.startswith(("qwen3", "gemma3", "gemma4"))
        norms_per_layer = 4 if family.startswith("gemma") else 2
        trains_experts = experts.have_lora or not is_lora
        return cls(
            sizes, has_head_norms, norms_per_layer, is_lora, trains_embeddings, trains_experts, family == "gpt_oss"
        )

    def saved_per_token(self, layer: LayerSizes) -> int:
        """Return the bytes that a layer saves for its backward pass, for each token."""
        norms = (2 * (FP32 + BF16) + (self.norms_per_layer - 2) * BF16) * self.sizes.hidden
        attention = BF16 * 2 * (layer.query_width + layer.key_width) + FP32 * layer.heads
        if self.has_head_norms:
            attention += BF16 * (layer.query_width + layer.key_width)
        return norms + attention + self._saved_by_mlp(layer)

    def _saved_by_mlp(self, layer: LayerSizes) -> int:
        """Return the bytes that a layer's MLP or its experts save for each token."""
        sizes = self.sizes
        numbers = 3 * layer.intermediate
        if not sizes.active_experts:
            return BF16 * numbers
        numbers += self._expert_states  # the router's gradient needs each expert's output
        if self.trains_experts:
            numbers += self._expert_states + layer.intermediate
        if self.has_clamped_experts:
            numbers += 3 * layer.intermediate
        return BF16 * numbers + FP32 * (sizes.experts + 8 * sizes.active_experts)

    @property
    def _expert_states(self) -> int:
        """The numbers in one copy of a token's hidden state for each of its experts."""
        return self.sizes.active_experts * self.sizes.hidden

    def _expert_buffers(self, layer: LayerSizes) -> int:
        """Return the peak bytes of the experts' temporary tensors for each token, in either pass."""
        if not self.sizes.active_experts:
            return 0
        numbers = max(2 * self._expert_states + layer.intermediate, self._expert_states + 4 * layer.intermediate)
        if self.has_clamped_experts:  # the biases are gathered in fp32
            numbers += 4 * layer.intermediate
        return BF16 * numbers

    def forward_pass(self, tokens: int, gathered_keys: int) -> int:
        """Return the peak bytes of a forward pass without a gradient, whose attention gathers `gathered_keys` keys."""
        return max(self._forward_buffers(layer, tokens, gathered_keys) for layer in self.sizes.by_layer)

    def training_pass(self, tokens: int, prompt_copies: int, checkpointing: bool) -> int:
        """Return the peak bytes of a forward and backward pass.

        `prompt_copies` is a number of tokens: attention gathers one copy of the prompt's keys for each sample.
        """
        sizes = self.sizes
        saved = sum(map(self.saved_per_token, sizes.by_layer))
        if checkpointing:
            saved = sizes.layers * FP32 * sizes.hidden + max(map(self.saved_per_token, sizes.by_layer))
        buffers = max(self._backward_buffers(layer, tokens, prompt_copies) for layer in sizes.by_layer)
        # At the very end the embeddings' gradient is a whole table, which is then added to their `grad`.
        embeddings = FP32 * (sizes.vocabulary + 2 * tokens) * sizes.hidden if self.trains_embeddings else 0
        return max(tokens * saved + buffers, embeddings)

    def _forward_buffers(self, layer: LayerSizes, tokens: int, gathered_keys: int) -> int:
        residual_stream = (4 * FP32 + 2 * BF16) * self.sizes.hidden + 4 * FP32 * layer.head_size
        attention = BF16 * (tokens * 4 * (layer.query_width + layer.key_width) + gathered_keys * 2 * layer.key_width)
        mlp = max(BF16 * 3 * layer.intermediate, self._expert_buffers(layer))
        return tokens * residual_stream + max(attention, tokens * mlp)

    def _backward_buffers(self, layer: LayerSizes, tokens: int, prompt_copies: int) -> int:
        """Return the peak bytes of the temporary tensors in one layer's backward pass, or in the LM head's."""
        sizes = self.sizes
        residual_stream = tokens * ((2 * FP32 + 2 * BF16) * sizes.hidden + 4 * FP32 * layer.head_size)
        mlp_tensors = 4 if self.is_lora else 2
        mlp = tokens * (self._expert_buffers(layer) or BF16 * mlp_tensors * layer.intermediate)

        # Gathered keys and values, their gradients, and FlashAttention's own gradients of them for each query head.
        gathered = min(gather_limit(tokens), tokens + prompt_copies)
        attention = gathered * BF16 * (4 * layer.key_width + 2 * layer.query_width)
        attention += tokens * ((FP32 + 2 * BF16) * layer.query_width + 2 * FP32 * layer.key_width)
        # The same layer's MLP activations are already freed when the backward pass reaches attention.
        attention -= tokens * self._saved_by_mlp(layer)

        rows = min(tokens, chunk_rows(sizes.vocabulary, torch.device("cuda")))
        head = rows * sizes.vocabulary * (FP32 + BF16)
        return residual_stream + max(mlp, attention, head)


def paged_cache_demand(workload: Workload) -> int:
    """Return the tokens of paged KV cache that let all samples run at once. A group shares its prompt's full pages."""
    shared_pages = 0 if workload.multi_turn else (workload.longest_prompt - 1) // PAGE_TOKENS
    pages_per_sample = pages_for(workload.longest_sequence) - shared_pages
    return PAGE_TOKENS * (workload.prompts_at_once * shared_pages + workload.samples_at_once * pages_per_sample)


@dataclass(frozen=True)
class CudaMemory(ComputeMemory):
    """The memory on a GPU: a paged KV cache, a bf16 copy of the weights, and the buffers of CUDA graphs."""

    features: CudaFeatures

    @cached_property
    def _kernels(self) -> KernelMemory | None:
        """The exact sizes, if the whole model runs on our kernels. Otherwise the base class's estimates are used."""
        run = self.run
        return KernelMemory.of(
            run.model_config, self.features, run.adapter_parameters > 0, run.trains_embeddings, run.experts
        )

    @property
    def kv_cache_demand(self) -> int:
        return paged_cache_demand(self.run.workload) + self._state_demand

    @property
    def kv_cache_granularity(self) -> int:
        return PAGE_TOKENS

    @property
    def kv_tokens_per_sample(self) -> int:
        return pages_for(self.run.workload.longest_sequence) * PAGE_TOKENS + self._state_demand_per_sample

    def allocated_kv_tokens(self, tokens: int) -> int:
        # The padding sequences of a batch write to one extra page, and read one extra state.
        return super().allocated_kv_tokens((pages_for(tokens) + 1) * PAGE_TOKENS) + self.run.state_tokens

    @property
    def learner_weight_copy_bytes(self) -> int:
        run = self.run
        if run.compute_dtype_bytes == FP32 or run.num_ranks > 1:
            return 0
        total = BF16 * (run.adapter_parameters or run.decoder_parameters) * run.num_networks
        # The LM head needs a copy unless it is frozen in bf16. A tied head never is: it is the fp32 embedding table.
        if run.has_tied_embeddings or not run.adapter_parameters:
            total += BF16 * run.embedding_table_parameters
        return total

    @property
    def replica_weight_copy_bytes(self) -> int:
        run = self.run
        if run.compute_dtype_bytes < FP32 and run.has_tied_embeddings and not run.uses_vllm:
            return BF16 * run.embedding_table_parameters
        return 0

    @property
    def sampler_buffer_bytes(self) -> int:
        """The logits of a decode step, and the memory pool of the CUDA graphs."""
        run = self.run
        if run.uses_vllm:
            return 0
        if self._kernels:
            decode_step = self._kernels.forward_pass(run.decode_batch_size, gathered_keys=0)
        else:
            decode_step = run.decode_batch_size * self.layer_bytes_per_token
        # The graphs of smaller batches mostly fit in the memory of the largest one. Twice that covers the rest.
        return FP32 * padded_rows(run.decode_batch_size) * run.sizes.vocabulary + 2 * decode_step

    def sampling_pass(self, micro_batch_tokens: int) -> int:
        workload = self.run.workload
        # A preempted sample is prefilled again with all its tokens, so a prefill is not limited to the prompts.
        tokens = min(micro_batch_tokens, self.kv_cache_demand)
        if self._kernels:
            gathered_keys = min(gather_limit(tokens), workload.samples_at_once * workload.longest_sequence)
            prefill = self._kernels.forward_pass(tokens, max(gathered_keys, workload.longest_sequence))
        else:
            prefill = self._forward_pass(tokens) + self._attention_scores
        samples_in_kernel = self.features.uses_triton and not self.run.uses_vllm
        if samples_in_kernel:
            return prefill
        return prefill + self._sampler_logits

    def scoring_pass(self, tokens: int) -> int:
        if not self._kernels:
            return super().scoring_pass(tokens) + self._attention_scores
        run = self.run
        head = FP32 * min(tokens, chunk_rows(run.sizes.vocabulary, run.device)) * run.sizes.vocabulary
        if run.has_tied_embeddings:  # the fp32 table is cast for each pass
            head += BF16 * run.embedding_table_parameters
        return self._kernels.forward_pass(tokens, max(gather_limit(tokens), run.workload.longest_sequence)) + head

    def training_pass(self, tokens: int, activation_checkpointing: bool) -> int:
        if not self._kernels:
            return super().training_pass(tokens, activation_checkpointing) + self._attention_scores
        workload = self.run.workload
        prompt_copies = workload.samples_at_once * workload.longest_prompt
        return self._kernels.training_pass(tokens, prompt_copies, activation_checkpointing)

    @property
    def _autocasts_weights(self) -> bool:
        return False

    @property
    def _attention_scores(self) -> int:
        """The bytes of the attention scores for one slice of queries. torch's operators hold about four copies."""
        return 4 * FP32 * QUERY_SLICE * self.run.sizes.heads * self.run.workload.longest_sequence
