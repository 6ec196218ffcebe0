"""What a run needs of memory, under given budgets."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from rollgrove.model.attention.interface import QUERY_SLICE
from rollgrove.model.attention.tree_attention import BLOCK_TOKENS
from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.cuda.flash_attention import gather_limit
from rollgrove.model.cuda.inputs import PAGE_TOKENS, padded_rows, pages_for
from rollgrove.model.cuda.memory import KernelMemory, paged_cache_demand
from rollgrove.model.hardware import Hardware
from rollgrove.model.lm_head import CHUNK_LOGITS
from rollgrove.model.sizes import ModelSizes
from rollgrove.plan.budgets import MAX_DECODE_ROWS, MemoryBudgets, Workload
from rollgrove.plan.placement import Placement


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of one device's memory, by what they grow with."""

    workload: Workload
    trains: bool
    capabilities: ModelCapabilities
    """The one that is expected from the config."""
    placement: Placement | None
    """None for an evaluation, which has one process."""
    resident: int
    movable: int
    """The part of `resident` that can wait in host memory."""
    gradients: int
    keeps_gradients: bool
    gathered: int
    """The weights and gradients that FSDP2 has whole at one time."""
    replica: int
    compute_copy: int
    """The learner's bf16 copy of the weights on a GPU, which a sampler in its process shares."""
    cast_per_layer: int
    """Autograd keeps the weights that autocast made, as it does activations."""
    sampler_weights: int
    cache_per_token: int
    activation_cache_per_token: int
    """0 where the learner can't use what the sampler has computed."""
    layers: int
    layer_per_token: int
    boundary_per_token: int
    prompt_copies_per_token: int
    sliced_scores: int
    """The attention scores that plain torch operators hold on a GPU, for one slice of queries."""
    learner_logits: int
    sampler_logits: int
    decode_buffers: int
    """On a GPU, the logits and the memory of the CUDA graphs. They stay while the learner trains."""
    kernels: KernelMemory | None
    """Where it is set, it gives the memory of a pass, in place of the estimates by token and layer."""

    @property
    def cache_demand(self) -> int:
        """The tokens of KV cache that let all samples run at once."""
        return paged_cache_demand(self.workload) if self.capabilities.cuda else self.workload.cache_demand

    @property
    def colocated(self) -> bool:
        return self.placement is None or self.placement.colocated

    @property
    def keeps_cache(self) -> bool:
        """Whether running samples stay on the learner's device while it trains."""
        where = self.placement
        return where is not None and where.colocated and not where.uses_vllm and where.config.rollout.max_staleness > 0

    def resting(self, budgets: MemoryBudgets) -> int:
        """What the learner holds while its device samples."""
        probing = 2 * self.gathered // 3 if self.placement and self.placement.uses_vllm else 0
        return (
            self.resident
            + self.compute_copy
            + self.gradients * self.keeps_gradients
            - self.movable * budgets.offload
            + probing
            + budgets.reuse_tokens * self.activation_cache_per_token
        )

    def sampler(self, budgets: MemoryBudgets) -> int:
        if self.placement and self.placement.uses_vllm and not self.placement.starts_servers:
            return 0
        tokens = min(budgets.cache_tokens, self.cache_demand)
        if self.capabilities.cuda:
            tokens = (pages_for(tokens) + 1) * PAGE_TOKENS  # with the padding page
        passes = self._prefill(budgets) + self.sampler_logits + self.decode_buffers
        return self.replica + self.sampler_weights + tokens * self.cache_per_token + passes

    def _prefill(self, budgets: MemoryBudgets) -> int:
        workload = self.workload
        if not self.capabilities.cuda:
            tokens = min(budgets.micro_batch_tokens, workload.prompts_at_once * workload.longest_prompt)
            return max(tokens, workload.longest_request) * self.layer_per_token
        # A preempted sample is prefilled again with all its tokens.
        tokens = min(budgets.micro_batch_tokens, self.cache_demand)
        gathered = max(
            min(gather_limit(tokens), workload.samples_at_once * workload.longest_sequence), workload.longest_sequence
        )
        if self.kernels:
            return self.kernels.forward_pass(tokens, gathered)
        return tokens * self.layer_per_token + self.sliced_scores

    def sampling(self, budgets: MemoryBudgets) -> int:
        return self.sampler(budgets) + self.resting(budgets) * self.colocated

    def learning(self, budgets: MemoryBudgets) -> int:
        if not self.trains:
            return 0
        workload = self.workload
        tokens = max(
            min(budgets.micro_batch_tokens, workload.prompts_at_once * workload.group_tokens), workload.longest_sequence
        )
        stays = self.colocated and not (self.placement and self.placement.uses_vllm)  # vLLM sleeps
        guest = self.sampler(budgets) if self.keeps_cache else (self.replica + self.decode_buffers) * stays
        state = self.resident + self.compute_copy + self.gradients + self.gathered
        activation_cache = budgets.reuse_tokens * self.activation_cache_per_token
        return state + activation_cache + self._training_pass(tokens, budgets.activation_checkpointing) + guest

    def _training_pass(self, tokens: int, checkpointing: bool) -> int:
        workload = self.workload
        if self.kernels:
            return self.kernels.training_pass(tokens, workload.samples_at_once * workload.longest_prompt, checkpointing)
        layer = tokens * self.layer_per_token + (tokens - workload.longest_sequence) * self.prompt_copies_per_token
        layer += self.cast_per_layer
        activations = self.layers * layer
        if checkpointing:
            activations = self.layers * tokens * self.boundary_per_token + 2 * layer
        return activations + self.learner_logits + self.sliced_scores

    def peak(self, budgets: MemoryBudgets) -> int:
        return max(self.sampling(budgets), self.learning(budgets))


def estimate_memory(
    model: PreTrainedConfig,
    parameters: int,
    workload: Workload,
    hardware: Hardware,
    *,
    trains: bool = True,
    reference: bool = False,
    capabilities: ModelCapabilities | None = None,
    placement: Placement | None = None,
    adapter: int = 0,
    quantized: bool = False,
) -> MemoryEstimate:
    capabilities = capabilities or ModelCapabilities(None)
    fallback_reason = capabilities.fallback_reason
    sizes, width = ModelSizes.of(model), hardware.dtype.itemsize
    hidden, layers, vocabulary, inner = sizes.hidden, sizes.layers, sizes.vocabulary, sizes.intermediate
    query_size, key_size = sizes.query_width, sizes.key_width
    rows = min(MAX_DECODE_ROWS[hardware.device.type], workload.samples_at_once)
    logits = workload.max_new_tokens * vocabulary
    if not fallback_reason:
        logits = min(
            CHUNK_LOGITS[hardware.device.type], logits * workload.samples_per_prompt * workload.prompts_at_once
        )
    # Each block of attention keeps its own copy of the prompt's keys and values, for all heads on a GPU.
    # Our CPU kernel copies none, but whether it can be used shows only on the worker.
    copied = 2 * workload.longest_prompt * width * (key_size if hardware.device.type == "cpu" else query_size)
    # Experts are not cast: transformers computes them in the precision of their weights.
    reference_width = 4 if sizes.active_experts else width
    ranks, on_ray = (placement.ranks, placement.on_ray) if placement else (1, False)
    vllm, copies = (placement.uses_vllm, placement.copies_weights) if placement else (False, False)
    tensor_parallel = placement.config.vllm.tensor_parallel if placement and vllm else 1
    tied = getattr(model.get_text_config(), "tie_word_embeddings", False)
    outer = min(parameters, vocabulary * hidden * (1 if tied else 2))
    cast = parameters * reference_width + min(outer, vocabulary * hidden) * (4 - width)  # embeddings stay in fp32
    networks, trained = 1 + bool(placement and placement.config.algorithm.has_critic), adapter or parameters
    frozen = cast // ranks if adapter else 0
    if quantized:
        cast = frozen = outer * 4 + (parameters - outer) * 9 // 16
    # AdamW's two moments, and the reference, which a rank on Ray keeps in fp32.
    reference_copy = 4 * trained if on_ray or adapter else cast
    movable = (8 * networks * trained + reference * reference_copy) // ranks * trains
    replica = parameters * width // tensor_parallel if vllm else cast if on_ray or not adapter else 4 * adapter
    compute_copy = 0
    if capabilities.cuda and width < 4:
        # The LM head needs a copy unless it is frozen in bf16. A tied one never is: it is the fp32 embeddings.
        head_copy = width * vocabulary * hidden
        layers_copy = width * (adapter or parameters - outer) * networks
        if ranks == 1:
            compute_copy = layers_copy + (head_copy if tied or not adapter else 0)
        if tied and not vllm:
            replica += head_copy
    autocasts = width < 4 and not (capabilities.cuda or adapter)
    # What autograd keeps of two norms (in fp32), the attention and a gated MLP.
    layer_per_token = 4 * 4 * hidden + width * (2 * hidden + 3 * query_size + 4 * key_size + 4 * inner)
    kernels = KernelMemory.of(model, capabilities.cuda.features, is_lora=adapter > 0) if capabilities.cuda else None
    decode_buffers = 0
    if capabilities.cuda and not vllm:
        # Graphs of smaller batches mostly fit in the memory of the largest. Twice that covers the rest.
        step = kernels.forward_pass(rows, 0) if kernels else rows * layer_per_token
        decode_buffers = 4 * padded_rows(rows) * vocabulary + 2 * step
    samples_in_kernel = capabilities.cuda is not None and capabilities.cuda.uses_kernels
    keeps_gradients = hardware.device.type == "cpu" and ranks == 1
    reuses = (
        trains
        and hardware.device.type == "cpu"
        and width == 4
        and not (copies or fallback_reason or workload.multi_turn)
    )
    return MemoryEstimate(
        workload=workload,
        trains=trains,
        capabilities=capabilities,
        placement=placement,
        resident=frozen * (networks if on_ray else 1) + 4 * trained * networks // ranks + movable,
        movable=movable,
        gradients=4 * trained // ranks * trains * (networks if keeps_gradients else 1),
        keeps_gradients=keeps_gradients,
        # The embeddings and the head, and two layers; each as weights, gradients and a buffer for the collective.
        gathered=(8 if adapter else 12) * (outer + 2 * (parameters - outer) // layers) * (ranks > 1),
        replica=replica * copies,
        compute_copy=compute_copy,
        prompt_copies_per_token=2 * copied // BLOCK_TOKENS[hardware.device.type],
        cast_per_layer=(parameters - outer) // layers * width if autocasts else 0,
        sampler_weights=parameters * width if autocasts and not copies else 0,
        cache_per_token=2 * layers * key_size * width // tensor_parallel,
        activation_cache_per_token=4 * layers * (2 * hidden + query_size + 2 * key_size + 2 * inner) * reuses,
        layers=layers,
        layer_per_token=layer_per_token,
        boundary_per_token=4 * hidden,
        sliced_scores=4 * 4 * QUERY_SLICE * sizes.heads * workload.longest_sequence if capabilities.cuda else 0,
        learner_logits=4 * 3 * logits
        + (8 * (not adapter and (ranks > 1 or hardware.device.type != "cpu")) + width % 4) * vocabulary * hidden,
        sampler_logits=0 if samples_in_kernel and not vllm else 4 * 4 * rows * vocabulary,
        decode_buffers=decode_buffers,
        kernels=kernels,
    )
