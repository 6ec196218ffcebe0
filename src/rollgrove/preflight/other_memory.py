"""Adding a run's other models (the teacher, the KL reference and the critic) to its memory estimate."""

from dataclasses import replace

from rollgrove.errors import InputError
from rollgrove.model.capabilities import expected_capabilities
from rollgrove.model.experts.counts import ExpertWeights
from rollgrove.model.loading.other_models import KEYS, OtherModel
from rollgrove.model.vision.sizes import TowerSizes
from rollgrove.plan.budgets import MemoryBudgets, Workload
from rollgrove.preflight.host_memory import HostDemand, HostMemory
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate, estimate_memory


def count_other_models(memory: MemoryEstimate, inputs: RunInputs) -> MemoryEstimate:
    """Return the policy's estimate with the other models added. Raise `InputError` if a sequence can't fit in one."""
    for role, model in inputs.other_models.items():
        _check_context_length(model, memory.workload)
        memory = memory.with_other_model(role, _estimate_alone(model, memory, inputs))
    return memory


def count_offloaded_models(host: HostMemory, memory: MemoryEstimate, budgets: MemoryBudgets) -> HostMemory:
    """Return this machine's estimate with the other models' state that the ranks offload to it."""
    placement = memory.placement
    if not budgets.offload or not memory.other_models or placement is None or placement.address:
        return host
    demands = [
        HostDemand(KEYS[role], f"the offloaded {role}", 0, estimate.offloadable * placement.ranks)
        for role, estimate in memory.other_models.items()
    ]
    return replace(host, demands=[*host.demands, *demands], contents="samples, worker processes and offloaded models")


def _estimate_alone(model: OtherModel, memory: MemoryEstimate, inputs: RunInputs) -> MemoryEstimate:
    source = model.source
    adapter = model.adapter(inputs.adapter)
    trains_tower = inputs.config.model.train_vision and model.role == "critic"
    estimate = estimate_memory(
        source.config,
        source.parameters,
        memory.workload,
        inputs.hardware,
        capabilities=expected_capabilities(source.meta_model, inputs.hardware, memory.workload.longest_sequence),
        placement=memory.placement,
        adapter=adapter.parameters if adapter else 0,
        quantized=adapter is not None and adapter.settings.quantize,
        experts=ExpertWeights.of(source.meta_model, adapter),
        tower=TowerSizes.of(source.meta_model, trains_tower, inputs.most_image_tokens),
    )
    return estimate if model.role == "critic" else estimate.frozen()


def _check_context_length(model: OtherModel, workload: Workload) -> None:
    context_length = model.source.context_length
    if context_length is not None and workload.longest_sequence > context_length:
        raise InputError(
            f"{model.key} is {model.source.path}, which has only {context_length:,} positions, but a sequence of this "
            f"run can have {workload.longest_sequence:,} tokens. Lower rollout.max_new_tokens or "
            "data.max_prompt_tokens, or use a model with a longer context."
        )
