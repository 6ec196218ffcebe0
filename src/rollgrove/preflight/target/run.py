"""A run on the target hardware: its budgets, whether it fits, and the memory of each GPU in each phase."""

from dataclasses import dataclass
from typing import Any

from rollgrove.model.lora import check_vllm_can_load
from rollgrove.plan.gpus import TargetHardware
from rollgrove.plan.placement import Placement
from rollgrove.preflight.checks import SizedRun, estimate_training_memory
from rollgrove.preflight.fit_budgets import USABLE_FRACTION, choose_budgets
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryParts
from rollgrove.rollout.vllm.launch import check_extra_flags


@dataclass(frozen=True)
class GpuGroup:
    """GPUs that do the same work, and the memory of each one."""

    indices: range
    role: str
    sampling: MemoryParts
    """The memory while the samplers generate."""
    training: MemoryParts
    """The memory while the learner trains."""

    @property
    def phases(self) -> dict[str, MemoryParts]:
        return {"sampling": self.sampling, "training": self.training}

    def as_json(self) -> dict[str, Any]:
        return {
            "first": self.indices.start,
            "count": len(self.indices),
            "role": self.role,
            "memory": {phase: sum(parts.values()) for phase, parts in self.phases.items()},
            "memory_parts": self.phases,
        }


@dataclass(frozen=True)
class TargetRun(SizedRun):
    """A run with the budgets that it would get on the target. It need not fit."""

    target: TargetHardware

    @property
    def placement(self) -> Placement:
        return Placement(self.plan.config, on_this_machine=False)

    @property
    def peak_bytes(self) -> int:
        return self.memory.peak(self.budgets)

    @property
    def has_enough_gpus(self) -> bool:
        return self.placement.num_devices <= self.target.count

    @property
    def fits(self) -> bool:
        return self.has_enough_gpus and self.peak_bytes <= self.inputs.hardware.free_bytes

    @property
    def is_tight(self) -> bool:
        """Whether the run needs a part of the memory that is normally left for fragmentation."""
        # The budgets are fitted up to that limit, and the KV cache is then rounded up to whole pages.
        return self.peak_bytes > (USABLE_FRACTION + 0.01) * self.inputs.hardware.free_bytes

    def gpu_groups(self) -> list[GpuGroup]:
        placement = self.placement
        memory = self.memory
        budgets = self.budgets
        sampler = "vLLM" if placement.uses_vllm else "sampler"
        training = memory.learning_parts(budgets)
        if not memory.samples:
            return [GpuGroup(range(placement.ranks), "learner", {}, training)]
        num_shared = 0
        if placement.colocated:  # a vLLM server takes `tensor_parallel` GPUs, and some may be left over
            num_shared = sum(map(len, placement.server_devices(gpus=True))) if placement.uses_vllm else placement.ranks

        sampler_parts = memory.sampler_parts(budgets)
        # A vLLM server with GPUs of its own never sleeps, and an async sampler goes on generating.
        keeps_sampling = placement.uses_vllm or placement.config.rollout.max_staleness > 0
        waiting_sampler = sampler_parts if keeps_sampling else memory.idle_sampler_parts()
        groups = [
            GpuGroup(range(num_shared), f"learner and {sampler}", memory.sampling_parts(budgets), training),
            GpuGroup(range(num_shared, placement.ranks), "learner", memory.idle_learner_parts(budgets), training),
            GpuGroup(range(placement.ranks, placement.num_devices), sampler, sampler_parts, waiting_sampler),
        ]
        return [group for group in groups if group.indices]


def size_on_target(inputs: RunInputs, target: TargetHardware) -> TargetRun:
    """Choose the run's budgets for the target. Raise `InputError` for settings that no number of GPUs could run."""
    config = inputs.config
    placement = Placement(config, on_this_machine=False)
    placement.check()
    placement.check_server_gpus()
    if placement.uses_vllm:
        check_extra_flags(config.vllm.args)
    if placement.uses_vllm and inputs.adapter:
        check_vllm_can_load(inputs.adapter.config)

    assert inputs.train_dataset is not None
    plan = inputs.plan()
    memory = estimate_training_memory(plan, inputs)
    budgets = choose_budgets(config, memory, inputs.hardware)
    return TargetRun(plan, inputs, inputs.train_dataset, memory, budgets, target)
