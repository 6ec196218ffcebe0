"""An estimate of one device's peak memory while sampling and while training, for given budgets.

The budgets (`MemoryBudgets`) are the memory settings: `train.micro_batch_tokens`, `rollout.cache_tokens`, activation
checkpointing and offloading. The placement says which processes and devices the learner and the samplers use. A replica
is a built-in sampler with its own copy of the weights.
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.hardware import Hardware
from rollgrove.model.memory import FP32, ComputeMemory, RunShape
from rollgrove.model.sizes import ModelSizes
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.plan.placement import Placement


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a run needs. All sizes are bytes on one device."""

    capabilities: ModelCapabilities
    """The optimizations that the model is expected to support, judging by its config."""
    placement: Placement | None
    """The run's workers, or None in an evaluation, which has a single process."""
    compute: ComputeMemory
    """The activations, buffers and weight copies, which depend on the device."""
    weights_and_optimizer: int
    """The weights of the policy, the critic and the reference model, and AdamW's moments."""
    offloadable: int
    """The part of `weights_and_optimizer` that `train.offload` moves to host memory."""
    gradients: int
    fsdp_gathered: int
    """The unsharded weights and gradients that FSDP2 holds at one time."""
    sampler_replica: int
    """The sampler's own weights, or 0 if it reads the learner's."""
    kv_bytes_per_token: int

    @property
    def workload(self) -> Workload:
        return self.compute.run.workload

    @property
    def trains(self) -> bool:
        return self.compute.run.trains

    @property
    def colocated(self) -> bool:
        return self.placement is None or self.placement.colocated

    @property
    def keeps_kv_cache(self) -> bool:
        """Whether the KV cache of running samples stays on the learner's device while it trains."""
        if self.placement is None or self.placement.uses_vllm:
            return False
        return self.colocated and self.placement.config.rollout.max_staleness > 0

    @property
    def training_state(self) -> int:
        """The learner's memory that no budget can reduce."""
        return self.weights_and_optimizer + self.compute.learner_weight_copy_bytes + self.gradients

    def idle_learner(self, budgets: MemoryBudgets) -> int:
        """Return what the learner holds while its device is sampling."""
        total = self.weights_and_optimizer + self.compute.learner_weight_copy_bytes + self._reused_activations(budgets)
        if self.compute.run.keeps_gradient_buffers:
            total += self.gradients
        if budgets.offload:
            total -= self.offloadable
        # To check a weight sync, the learner runs a forward pass while vLLM is awake. Without gradients, it needs two
        # of the three copies in `_fsdp_gathered_bytes`.
        if self.compute.run.uses_vllm:
            total += 2 * self.fsdp_gathered // 3
        return total

    def sampler(self, budgets: MemoryBudgets) -> int:
        """Return what the sampler alone needs."""
        if self.placement and self.placement.uses_vllm and not self.placement.starts_servers:
            return 0
        compute = self.compute
        weights = self.sampler_replica + compute.colocated_weight_copy_bytes
        kv_tokens = compute.allocated_kv_tokens(min(budgets.cache_tokens, compute.kv_cache_demand))
        activations = compute.sampling_pass(budgets.micro_batch_tokens) + compute.sampler_buffer_bytes
        return weights + kv_tokens * self.kv_bytes_per_token + activations

    def sampling(self, budgets: MemoryBudgets) -> int:
        """Return the peak of a sampling device, including a learner on the same device."""
        if self.colocated:
            return self.sampler(budgets) + self.idle_learner(budgets)
        return self.sampler(budgets)

    def learning(self, budgets: MemoryBudgets) -> int:
        """Return the peak of a training device, including what a sampler on the same device keeps meanwhile."""
        if not self.trains:
            return 0
        workload = self.workload
        tokens = min(budgets.micro_batch_tokens, workload.prompts_at_once * workload.group_tokens)
        tokens = max(tokens, workload.longest_sequence)
        total = self.training_state + self.fsdp_gathered + self._reused_activations(budgets)
        total += self.compute.training_pass(tokens, budgets.activation_checkpointing)
        if self.keeps_kv_cache:
            total += self.sampler(budgets)
        elif self.colocated and not self.compute.run.uses_vllm:  # vLLM sleeps, and then holds nothing
            total += self.sampler_replica + self.compute.sampler_buffer_bytes
        return total

    def peak(self, budgets: MemoryBudgets) -> int:
        return max(self.sampling(budgets), self.learning(budgets))

    def _reused_activations(self, budgets: MemoryBudgets) -> int:
        return budgets.reuse_tokens * self.compute.reuse_bytes_per_token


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
    adapter_trains_embeddings: bool = False,
    quantized: bool = False,
) -> MemoryEstimate:
    """Estimate a run's memory. `adapter` is the number of LoRA parameters, and `reference` adds a reference model."""
    capabilities = capabilities or ModelCapabilities(None)
    run = RunShape(
        model_config=model,
        sizes=ModelSizes.from_config(model),
        parameters=parameters,
        adapter_parameters=adapter,
        trains_embeddings=adapter_trains_embeddings or not adapter,
        workload=workload,
        device=hardware.device,
        compute_dtype_bytes=hardware.dtype.itemsize,
        uses_fallback_path=capabilities.fallback_reason is not None,
        trains=trains,
        has_critic=placement is not None and placement.config.algorithm.has_critic,
        num_ranks=placement.ranks if placement else 1,
        uses_vllm=placement is not None and placement.uses_vllm,
        sampler_has_own_weights=placement is not None and placement.copies_weights,
    )
    compute = capabilities.fast_path.memory(run)
    on_ray = placement is not None and placement.on_ray
    tensor_parallel = placement.config.vllm.tensor_parallel if placement and run.uses_vllm else 1
    frozen_model = _frozen_model_bytes(run, quantized)
    trained_weights = FP32 * (adapter or parameters)

    weights = trained_weights * run.num_networks // run.num_ranks
    if adapter or quantized:
        # Quantized weights are not sharded. In one process, the critic shares the policy's frozen weights.
        base_weights = frozen_model if quantized else frozen_model // run.num_ranks
        weights += base_weights * run.num_networks if on_ray else base_weights

    offloadable = 0
    gradients = 0
    if trains:
        offloadable = 2 * trained_weights * run.num_networks  # AdamW's two moments
        if reference:  # a rank on Ray keeps it in fp32, and under LoRA it is only the adapter's initial weights
            offloadable += trained_weights if on_ray or adapter else frozen_model
        offloadable //= run.num_ranks
        gradients = trained_weights // run.num_ranks
        if run.keeps_gradient_buffers:
            gradients *= run.num_networks

    if not run.sampler_has_own_weights:
        sampler_replica = 0
    elif run.uses_vllm:
        sampler_replica = parameters * run.compute_dtype_bytes // tensor_parallel
    elif adapter and not on_ray:  # in the learner's process, a replica shares the frozen weights
        sampler_replica = trained_weights + compute.replica_weight_copy_bytes
    else:
        sampler_replica = frozen_model + compute.replica_weight_copy_bytes

    return MemoryEstimate(
        capabilities=capabilities,
        placement=placement,
        compute=compute,
        weights_and_optimizer=weights + offloadable,
        offloadable=offloadable,
        gradients=gradients,
        fsdp_gathered=_fsdp_gathered_bytes(run),
        sampler_replica=sampler_replica,
        kv_bytes_per_token=2 * run.sizes.layers * run.sizes.key_width * run.compute_dtype_bytes // tensor_parallel,
    )


def _frozen_model_bytes(run: RunShape, quantized: bool) -> int:
    """Return the size of a copy of the model that is not trained."""
    if quantized:  # 4.5 bits for each decoder weight, including the scales
        return FP32 * run.embedding_and_head_parameters + run.decoder_parameters * 9 // 16
    # Experts are not cast, since transformers computes them in the precision of their weights.
    bytes_per_weight = FP32 if run.sizes.active_experts else run.compute_dtype_bytes
    fp32_embeddings = min(run.embedding_and_head_parameters, run.embedding_table_parameters)
    return run.parameters * bytes_per_weight + fp32_embeddings * (FP32 - run.compute_dtype_bytes)


def _fsdp_gathered_bytes(run: RunShape) -> int:
    """FSDP2 holds the embeddings, the LM head and two layers: as weights, a collective's buffer, and any gradients."""
    if run.num_ranks == 1:
        return 0
    num_copies = 3 if run.trains_embeddings else 2
    return num_copies * FP32 * (run.embedding_and_head_parameters + 2 * run.decoder_parameters // run.sizes.layers)
