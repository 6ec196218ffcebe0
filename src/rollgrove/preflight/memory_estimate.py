"""An estimate of one device's peak memory while sampling and while training, for given budgets.

The budgets (`MemoryBudgets`) are the memory settings: `train.micro_batch_tokens`, `rollout.cache_tokens`, activation
checkpointing and offloading. The placement says which processes and devices the learner and the samplers use. A replica
is a built-in sampler with its own copy of the weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from transformers import PreTrainedConfig

from rollgrove.model.capabilities import ModelCapabilities
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.hardware import Hardware
from rollgrove.model.loading.other_models import Role
from rollgrove.model.memory import FP32, ComputeMemory, RunShape
from rollgrove.model.sizes import ModelSizes
from rollgrove.model.vision.sizes import TowerSizes
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.plan.placement import Placement

MemoryParts = dict[str, int]
"""The bytes on one device by their purpose, such as `weights` or `kv_cache`. `plan --hardware --json` prints them."""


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
    """The weights of the policy, the critic, the reference model and the teacher, and AdamW's moments."""
    offloadable: int
    """The part of `weights_and_optimizer` that `train.offload` moves to host memory."""
    reference: int
    """The part of `offloadable` that is the reference model."""
    gradients: int
    fsdp_gathered: int
    """The unsharded weights and gradients that FSDP2 holds at one time."""
    sampler_replica: int
    """The sampler's own weights, or 0 if it reads the learner's."""
    kv_bytes_per_token: int
    other_models: Mapping[Role, "MemoryEstimate"] = field(default_factory=dict)
    """The estimate for each of `teacher.path`, `algorithm.kl_reference` and `critic.path` alone. The sizes above
    include them."""
    demonstrations: Workload | None = None
    """Under SFT, the sequences that the learner computes. `workload` then has only what the evaluations sample."""

    def frozen(self) -> Self:
        """Return the estimate for this model if it only computes log-probs."""
        run = replace(self.compute.run, trains=False, trains_embeddings=False, has_critic=False)
        weights = _frozen_model_bytes(run, quantized=False) // run.num_ranks
        return replace(
            self,
            compute=replace(self.compute, run=run),
            weights_and_optimizer=weights,
            offloadable=weights,
            gradients=0,
            fsdp_gathered=_fsdp_gathered_bytes(run),
        )

    def with_other_model(self, role: Role, other: "MemoryEstimate") -> Self:
        """Return this estimate with one more model on the learner's devices. The models' passes take turns."""
        weight_copy = other.compute.learner_weight_copy_bytes if other.trains else 0
        gradients = (self.gradients, other.gradients)
        return replace(
            self,
            weights_and_optimizer=self.weights_and_optimizer + other.weights_and_optimizer + weight_copy,
            offloadable=self.offloadable + other.offloadable,
            reference=other.offloadable if role == "reference" else self.reference,
            gradients=sum(gradients) if self.compute.run.keeps_gradient_buffers else max(gradients),
            fsdp_gathered=max(self.fsdp_gathered, other.fsdp_gathered),
            other_models={**self.other_models, role: other},
        )

    @property
    def teacher(self) -> int:
        """The part of `offloadable` that is the teacher."""
        return self.other_models["teacher"].offloadable if "teacher" in self.other_models else 0

    @property
    def workload(self) -> Workload:
        return self.compute.run.workload

    @property
    def learner_workload(self) -> Workload:
        return self.demonstrations or self.workload

    @property
    def samples(self) -> bool:
        """Whether anything is sampled. It is false for SFT without rewards."""
        return self.workload.prompts_at_once > 0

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

    def idle_learner_parts(self, budgets: MemoryBudgets) -> MemoryParts:
        """Return what the learner holds while the samplers generate."""
        parts = self._learner_state_parts(offloaded=budgets.offload)
        parts["activations"] = self._reused_activations(budgets)
        if self.compute.run.keeps_gradient_buffers:
            parts["gradients"] = self.gradients
        # To check a weight sync, the learner runs a forward pass while vLLM is awake. Without gradients, it needs two
        # of the three copies in `_fsdp_gathered_bytes`.
        if self.compute.run.uses_vllm:
            parts["fsdp_gathered"] = 2 * self.fsdp_gathered // 3
        return parts

    def sampler_parts(self, budgets: MemoryBudgets) -> MemoryParts:
        """Return what the sampler alone needs."""
        if not self.samples or (self.placement and self.placement.uses_vllm and not self.placement.starts_servers):
            return {}
        compute = self.compute
        kv_tokens = compute.allocated_kv_tokens(min(budgets.cache_tokens, compute.kv_cache_demand))
        largest_pass = max(compute.sampling_pass(budgets.micro_batch_tokens), self._tower_forward_pass)
        return {
            "sampler_weights": self.sampler_replica + compute.colocated_weight_copy_bytes,
            "kv_cache": kv_tokens * self.kv_bytes_per_token,
            "activations": largest_pass + compute.sampler_buffer_bytes,
        }

    def idle_sampler_parts(self) -> MemoryParts:
        """Return what a built-in sampler keeps after it has freed its KV cache."""
        if not self.samples:
            return {}
        return {"sampler_weights": self.sampler_replica, "activations": self.compute.sampler_buffer_bytes}

    def sampling_parts(self, budgets: MemoryBudgets) -> MemoryParts:
        """Return the peak of a sampling device, including a learner on the same device."""
        if self.colocated and self.samples:
            return _add_parts(self.idle_learner_parts(budgets), self.sampler_parts(budgets))
        return self.sampler_parts(budgets)

    def learning_parts(self, budgets: MemoryBudgets) -> MemoryParts:
        """Return the peak of a training device, including what a sampler on the same device keeps meanwhile."""
        if not (self.trains or self.demonstrations):  # An evaluation's held-out loss counts here too.
            return {}
        workload = self.learner_workload
        tokens = min(budgets.micro_batch_tokens, workload.prompts_at_once * workload.group_tokens)
        tokens = max(tokens, workload.longest_sequence)
        parts = self._learner_state_parts(offloaded=False)
        parts["gradients"] = self.gradients
        parts["fsdp_gathered"] = self.fsdp_gathered
        parts["activations"] = max(model._pass(tokens, budgets) for model in (self, *self.other_models.values()))
        parts["activations"] += self._reused_activations(budgets)
        if self.keeps_kv_cache:
            return _add_parts(parts, self.sampler_parts(budgets))
        if self.colocated and not self.compute.run.uses_vllm:  # vLLM sleeps, and then holds nothing
            return _add_parts(parts, self.idle_sampler_parts())
        return parts

    def idle_learner(self, budgets: MemoryBudgets) -> int:
        return sum(self.idle_learner_parts(budgets).values())

    def sampler(self, budgets: MemoryBudgets) -> int:
        return sum(self.sampler_parts(budgets).values())

    def sampling(self, budgets: MemoryBudgets) -> int:
        return sum(self.sampling_parts(budgets).values())

    def learning(self, budgets: MemoryBudgets) -> int:
        return sum(self.learning_parts(budgets).values())

    def peak(self, budgets: MemoryBudgets) -> int:
        return max(self.sampling(budgets), self.learning(budgets))

    def _learner_state_parts(self, offloaded: bool) -> MemoryParts:
        parts = {"weights": self.weights_and_optimizer - self.offloadable + self.compute.learner_weight_copy_bytes}
        if not offloaded:
            parts["optimizer"] = self.offloadable - self.reference - self.teacher
            parts["reference"] = self.reference
            if self.teacher:
                parts["teacher"] = self.teacher
        return parts

    def _pass(self, tokens: int, budgets: MemoryBudgets) -> int:
        """Return the activations of one model's largest pass over a micro-batch."""
        compute = replace(self.compute, run=replace(self.compute.run, workload=self.learner_workload))
        if not self.trains:
            return max(compute.scoring_pass(tokens), self._tower_forward_pass)
        run = compute.run
        image_tokens = min(tokens, run.workload.prompts_at_once * run.tower.image_tokens)
        tower = run.tower.training_pass(image_tokens, run.compute_dtype_bytes, budgets.activation_checkpointing)
        return max(compute.training_pass(tokens, budgets.activation_checkpointing) + tower, self._tower_forward_pass)

    @property
    def _tower_forward_pass(self) -> int:
        """A tower without a gradient has freed its activations before the decoder starts."""
        return self.compute.run.tower.forward_pass(self.compute.run.compute_dtype_bytes)

    def _reused_activations(self, budgets: MemoryBudgets) -> int:
        return budgets.reuse_tokens * self.compute.reuse_bytes_per_token


def _add_parts(first: MemoryParts, second: MemoryParts) -> MemoryParts:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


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
    experts: ExpertWeights | None = None,
    tower: TowerSizes | None = None,
    demonstrations: Workload | None = None,
) -> MemoryEstimate:
    """Estimate a run's memory. `adapter` is the number of LoRA parameters, and `reference` adds a reference model.

    A reference or a critic that the config names by its path is left out. `with_other_model` adds it.
    """
    capabilities = capabilities or ModelCapabilities(None)
    has_critic = False
    if placement:
        config = placement.config
        has_critic = config.algorithm.has_critic and not config.critic.path
        reference = reference and not config.algorithm.kl_reference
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
        has_critic=has_critic,
        num_ranks=placement.ranks if placement else 1,
        uses_vllm=placement is not None and placement.uses_vllm,
        sampler_has_own_weights=placement is not None and placement.copies_weights,
        experts=experts or ExpertWeights(),
        tower=tower or TowerSizes(),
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
    reference_weights = 0
    gradients = 0
    if trains:
        frozen_towers = 0 if adapter else FP32 * (run.tower.parameters - run.tower.trained_parameters)
        moments = 2 * (trained_weights - frozen_towers) * run.num_networks  # AdamW has two
        if reference:  # a rank on Ray keeps it in fp32, and under LoRA it is only the adapter's initial weights
            reference_weights = trained_weights if on_ray or adapter else frozen_model
        offloadable = (moments + reference_weights) // run.num_ranks
        gradients = (trained_weights - frozen_towers) // run.num_ranks
        if run.keeps_gradient_buffers:
            gradients *= run.num_networks

    if not (run.sampler_has_own_weights and workload.prompts_at_once):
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
        reference=reference_weights // run.num_ranks,
        gradients=gradients,
        fsdp_gathered=_fsdp_gathered_bytes(run),
        sampler_replica=sampler_replica,
        # A purely recurrent model has no KV, and the budgets divide by this number.
        kv_bytes_per_token=max(1, run.sizes.kv_width * run.compute_dtype_bytes // tensor_parallel),
        demonstrations=demonstrations,
    )


def _frozen_model_bytes(run: RunShape, quantized: bool) -> int:
    """Return the size of a copy of the model that is not trained."""
    experts = run.experts
    if quantized:  # 4.5 bits for each decoder weight, including the scales
        in_4_bits = run.decoder_parameters - experts.in_fp32 - experts.unquantized
        in_compute_dtype = experts.unquantized + experts.dequantized_at_once + run.tower.parameters
        in_fp32 = run.embedding_and_head_parameters + experts.in_fp32
        return FP32 * in_fp32 + run.compute_dtype_bytes * in_compute_dtype + in_4_bits * 9 // 16
    embeddings = run.embedding_table_parameters + run.sizes.per_layer_embedding_parameters
    fp32_embeddings = min(run.embedding_and_head_parameters, embeddings)
    return run.parameters * run.compute_dtype_bytes + (fp32_embeddings + experts.in_fp32) * (
        FP32 - run.compute_dtype_bytes
    )


def _fsdp_gathered_bytes(run: RunShape) -> int:
    """FSDP2 holds the embeddings, the LM head, any tower and two layers: as weights, a buffer, and any gradients."""
    if run.num_ranks == 1:
        return 0
    num_copies = 3 if run.trains_embeddings else 2
    in_root = run.embedding_and_head_parameters + run.tower.parameters
    return num_copies * FP32 * (in_root + 2 * run.decoder_parameters // run.sizes.layers)
