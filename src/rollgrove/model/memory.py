"""An estimate of the memory that forward and backward passes need, in bytes. Each device's subclass refines it.

A sampler is either colocated (it reads the learner's weights, in the learner's process), or a replica (it has its own
copy of the weights).
"""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from rollgrove.model.device import DeviceTuning, device_tuning
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.recurrent.sizes import RecurrentSizes, state_demand, tokens_per_state
from rollgrove.model.sizes import LayerSizes, ModelSizes
from rollgrove.model.vision.sizes import TowerSizes
from rollgrove.plan.budgets import MULTI_TURN_KV_FACTOR, Workload

BF16 = 2
FP32 = 4


@dataclass(frozen=True)
class RunShape:
    """Everything about a run that its memory depends on, apart from the settings that are fitted to the free memory.

    Those settings, such as `train.micro_batch_tokens` and `rollout.cache_tokens`, are in `MemoryBudgets`.
    """

    model_config: PreTrainedConfig
    sizes: ModelSizes
    parameters: int
    adapter_parameters: int
    """The number of LoRA parameters, or 0 for full fine-tuning."""
    trains_embeddings: bool
    """Whether the embeddings or the LM head get gradients: under full fine-tuning, or with `modules_to_save`."""
    workload: Workload
    device: torch.device
    compute_dtype_bytes: int
    """The bytes of one number in the precision of the computation."""
    uses_fallback_path: bool
    """Whether the model runs its own forward pass, one sequence at a time."""
    trains: bool
    has_critic: bool
    """Whether there is a critic of the policy's own size. One from `critic.path` has a `RunShape` of its own."""
    num_ranks: int
    uses_vllm: bool
    sampler_has_own_weights: bool
    experts: ExpertWeights
    tower: TowerSizes

    @property
    def device_tuning(self) -> DeviceTuning:
        return device_tuning(self.device)

    @property
    def recurrent(self) -> RecurrentSizes:
        return RecurrentSizes.from_config(self.model_config)

    @property
    def state_tokens(self) -> int:
        """The tokens of KV cache that one recurrent state of a hybrid model counts as, on the fast path."""
        return 0 if self.uses_fallback_path else tokens_per_state(self.model_config, self.compute_dtype_bytes)

    @property
    def num_networks(self) -> int:
        return 2 if self.has_critic else 1

    @property
    def has_tied_embeddings(self) -> bool:
        return bool(getattr(self.model_config.get_text_config(), "tie_word_embeddings", False))

    @property
    def embedding_table_parameters(self) -> int:
        return self.sizes.vocabulary * self.sizes.hidden

    @property
    def embedding_and_head_parameters(self) -> int:
        num_tables = 1 if self.has_tied_embeddings else 2
        tables = num_tables * self.embedding_table_parameters + self.sizes.per_layer_embedding_parameters
        return min(self.parameters, tables)

    @property
    def decoder_parameters(self) -> int:
        return self.parameters - self.embedding_and_head_parameters - self.tower.parameters

    @property
    def keeps_gradient_buffers(self) -> bool:
        return self.device_tuning.keeps_gradient_buffers and self.num_ranks == 1

    @property
    def decode_batch_size(self) -> int:
        return min(self.device_tuning.max_decode_batch_size, self.workload.samples_at_once)


@dataclass(frozen=True)
class ComputeMemory:
    """The memory of a model that runs on torch's own operators, under autocast."""

    run: RunShape

    @property
    def kv_cache_demand(self) -> int:
        """The tokens of KV cache that let all samples run at once."""
        return self.run.workload.cache_demand + self._state_demand

    @property
    def kv_cache_granularity(self) -> int:
        """The number of tokens in the KV cache's unit of allocation."""
        return 1

    @property
    def kv_tokens_per_sample(self) -> int:
        """The most tokens of KV cache that one running sample can use."""
        workload = self.run.workload
        return (
            workload.longest_sequence * (MULTI_TURN_KV_FACTOR if workload.multi_turn else 1)
            + self._state_demand_per_sample
        )

    def allocated_kv_tokens(self, tokens: int) -> int:
        # However small the cache is, it has a state for one prompt and for one completion.
        return tokens + 2 * self.run.state_tokens

    @property
    def reuse_bytes_per_token(self) -> int:
        """The bytes for each token of `train.reuse_tokens`, or 0 if the learner can't reuse sampler activations."""
        return 0

    @property
    def learner_weight_copy_bytes(self) -> int:
        """The bytes of the low-precision weight copies that the learner keeps for the whole run."""
        return 0

    @property
    def replica_weight_copy_bytes(self) -> int:
        """The bytes of the low-precision weight copies that a replica keeps in addition to its own weights."""
        return 0

    @property
    def colocated_weight_copy_bytes(self) -> int:
        """The bytes of the low-precision weight copies that a colocated sampler makes, and frees after sampling."""
        if self._autocasts_weights and not self.run.sampler_has_own_weights:
            return self.run.parameters * self.run.compute_dtype_bytes
        return 0

    @property
    def sampler_buffer_bytes(self) -> int:
        """The sampler's buffers that stay allocated while the learner trains."""
        return 0

    @property
    def layer_bytes_per_token(self) -> int:
        """The activations that autograd keeps for the largest layer."""
        return max(map(self._activation_bytes_per_token, self.run.sizes.by_layer))

    def sampling_pass(self, micro_batch_tokens: int) -> int:
        """Return the peak bytes of a prefill, plus the logits of a decode step.

        A prefill must fit at least `longest_request` tokens: the longest prompt, or a whole multi-turn episode.
        """
        workload = self.run.workload
        tokens = min(micro_batch_tokens, workload.prompts_at_once * workload.longest_prompt)
        return self._forward_pass(max(tokens, workload.longest_request)) + self._sampler_logits

    def scoring_pass(self, tokens: int) -> int:
        """Return the peak bytes with which a frozen model computes the log-probs of a micro-batch."""
        return self._forward_pass(tokens) + self._lm_head_buffers

    def training_pass(self, tokens: int, activation_checkpointing: bool) -> int:
        """Return the peak bytes of a forward and backward pass over a micro-batch of `tokens` tokens."""
        run = self.run
        sizes = run.sizes
        layers = [self._saved_bytes(layer, tokens) for layer in sizes.by_layer]
        if activation_checkpointing:
            activations = sizes.layers * tokens * FP32 * sizes.hidden + 2 * max(layers)
        else:
            activations = sum(layers)
        # The per-layer inputs of all layers are made at once. They, their norm's input and their gradient are kept.
        activations += 3 * FP32 * tokens * sizes.layers * sizes.per_layer_input
        return activations + max(self._lm_head_buffers, self._scan_buffers(tokens, backward=True))

    def _forward_pass(self, tokens: int) -> int:
        """Return the peak bytes of the decoder in a pass without a gradient."""
        return tokens * self.layer_bytes_per_token + self._scan_buffers(tokens, backward=False)

    def _scan_buffers(self, tokens: int, backward: bool) -> int:
        """Return the temporary bytes of a hybrid model's delta rule. Completions may be far below their limit."""
        workload = self.run.workload
        sequences = min(workload.samples_at_once, math.ceil(4 * tokens / workload.max_new_tokens), tokens)
        return self.run.recurrent.scan_bytes(tokens, sequences, backward)

    @property
    def _state_demand(self) -> int:
        """The part of `kv_cache_demand` that is for recurrent states."""
        return state_demand(self.run.workload) * self.run.state_tokens

    @property
    def _state_demand_per_sample(self) -> int:
        return math.ceil(self._state_demand / self.run.workload.samples_at_once)

    def _saved_bytes(self, layer: LayerSizes, tokens: int) -> int:
        """Return the bytes that autograd keeps for one layer of a pass over `tokens` tokens."""
        run = self.run
        total = tokens * self._activation_bytes_per_token(layer)
        if layer.has_attention:
            total += (tokens - run.workload.longest_sequence) * self._prompt_copies_per_token(layer)
        if self._autocasts_weights:  # autograd keeps the weights that autocast has made, as it keeps activations
            total += run.decoder_parameters // run.sizes.layers * run.compute_dtype_bytes
        return total

    def _activation_bytes_per_token(self, layer: LayerSizes) -> int:
        """Return a layer's activations for one token: two norms (in fp32), the attention and a gated MLP."""
        hidden = self.run.sizes.hidden
        expert_states = 2 * self.run.sizes.active_experts * hidden  # the input and the output of each expert
        recurrent = self.run.recurrent
        if recurrent.layers and not layer.has_attention:
            dtype_bytes = self.run.compute_dtype_bytes
            mlp = dtype_bytes * (2 * hidden + 4 * layer.intermediate + expert_states)
            return 4 * FP32 * hidden + mlp + recurrent.saved_bytes_per_token(dtype_bytes)
        others = 2 * hidden + 3 * layer.query_width + 4 * layer.key_width + 4 * layer.intermediate + expert_states
        return 4 * FP32 * hidden + self.run.compute_dtype_bytes * others

    @property
    def _autocasts_weights(self) -> bool:
        return self.run.compute_dtype_bytes < FP32 and not self.run.adapter_parameters

    @property
    def _sampler_logits(self) -> int:
        """Sampling with torch operators holds about four tensors of the logits' size."""
        return 4 * FP32 * self.run.decode_batch_size * self.run.sizes.vocabulary

    def _prompt_copies_per_token(self, layer: LayerSizes) -> int:
        """Return the bytes of copied prompt keys and values in one layer, for each token of a micro-batch.

        Attention is computed in blocks of up to `attention_block_tokens` tokens, and each block has its own copy of the
        prompt's keys and values. Blocks are about half full on average, so the result is doubled.
        The CPU's C kernel copies nothing, but only the worker can tell whether that kernel is available.
        """
        run = self.run
        width = layer.key_width if run.device_tuning.has_grouped_query_sdpa else layer.query_width
        bytes_per_block = 2 * run.workload.longest_prompt * run.compute_dtype_bytes * width
        return 2 * bytes_per_block // run.device_tuning.attention_block_tokens

    @property
    def _lm_head_buffers(self) -> int:
        run = self.run
        num_logits = run.workload.max_new_tokens * run.sizes.vocabulary
        if not run.uses_fallback_path:
            num_logits = min(run.device_tuning.logits_per_chunk, num_logits * run.workload.samples_at_once)
        total = 3 * FP32 * num_logits
        if run.trains_embeddings and not run.keeps_gradient_buffers:
            total += 2 * FP32 * run.embedding_table_parameters  # temporary gradients of the head and the embeddings
        if not run.adapter_parameters:  # their gradient is a whole table, which is then added to their `grad`
            total += FP32 * run.sizes.per_layer_embedding_parameters
        if run.compute_dtype_bytes < FP32:
            total += run.compute_dtype_bytes * run.embedding_table_parameters  # the head's cast weight
        return total
