"""The preflight checks for target hardware. The run folder, and this machine's memory and packages, play no part."""

from dataclasses import dataclass
from typing import Any

from rollgrove.config import Config
from rollgrove.plan.gpus import TargetHardware
from rollgrove.plan.notices import plan_notices
from rollgrove.preflight.best_checks import check_best_metric
from rollgrove.preflight.host_memory import estimate_training_host_bytes
from rollgrove.preflight.notices import kv_cache_notices, repeated_row_notices, unused_setting_notices
from rollgrove.preflight.target.cures import Cure, find_cures, fits_with
from rollgrove.preflight.target.inputs import load_target_inputs
from rollgrove.preflight.target.run import TargetRun, size_on_target
from rollgrove.preflight.target.step_time import StepTime, estimate_step_time
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class TargetPlan:
    """The result of planning for target hardware. A run that fits has a step time, and any other run has cures."""

    run: TargetRun
    has_tokenizer: bool
    host_bytes: int
    """The host memory for samples and worker processes."""
    step_time: StepTime | None
    cures: list[Cure]
    notices: list[str]

    def as_json(self) -> dict[str, Any]:
        run = self.run
        target = run.target
        return {
            **run.as_json(),
            "memory_host": self.host_bytes,
            "hardware": {
                "name": target.gpu.name,
                "count": target.count,
                "used": run.placement.num_devices,
                "memory": target.gpu.total_bytes,
            },
            "fits": run.fits,
            "devices": [group.as_json() for group in run.gpu_groups()],
            "prompts_tokenized": self.has_tokenizer,
            "step_time_estimate": self.step_time.as_json() if self.step_time else None,
            "cures": [cure.as_json() for cure in self.cures],
            "notices": self.notices,
        }


def plan_for_target(config: Config, user_objects: UserObjects, target: TargetHardware) -> TargetPlan:
    """Check a training run, and plan it for `target`. Raises `InputError` for any mistake but that it doesn't fit."""
    loaded = load_target_inputs(config, user_objects, target)
    inputs = loaded.inputs
    check_best_metric(inputs, user_objects.callback)
    host_bytes = estimate_training_host_bytes(inputs.plan(), sum(map(len, inputs.eval_datasets)), inputs.train_dataset)
    run = size_on_target(inputs, target)

    notices = [
        *user_objects.notices,
        *target.notices,
        *plan_notices(run.plan),
        *run.placement.notices(),
        *inputs.notices,
    ]
    notices += unused_setting_notices(config, inputs, run.memory)
    if loaded.has_tokenizer:
        notices += repeated_row_notices(inputs)
    if not run.fits:
        return TargetPlan(run, loaded.has_tokenizer, host_bytes, None, find_cures(run), notices)

    notices += kv_cache_notices(run.plan, run.memory, run.budgets)
    notices += _target_notices(run)
    step_time = estimate_step_time(run, loaded.mean_prompt_tokens)
    return TargetPlan(run, loaded.has_tokenizer, host_bytes, step_time, [], notices)


def _target_notices(run: TargetRun) -> list[str]:
    config = run.plan.config
    placement = run.placement
    target = run.target
    notices = []
    if config.model.device == "cpu":
        notices.append("model.device is cpu, but this plan is for GPUs. Set model.device=auto to train on them.")
    if run.is_tight:
        notices.append(
            "the memory is tight: little is left for fragmentation and for errors in the estimate, so the run may "
            "still run out of memory."
        )

    num_idle = target.count - placement.num_devices
    if num_idle:
        notice = (
            f"the run uses {placement.num_devices:,} of the {pluralize(target.count, 'GPU')}, because of "
            f"{placement.describe_settings()}."
        )
        if fits_with(run, {"train.workers": placement.ranks + num_idle}):
            notice += f" To use them all, set train.workers={placement.ranks + num_idle}."
        notices.append(notice)
    num_nodes = target.nodes_for(placement.num_devices)
    if num_nodes > 1 and not config.cluster.address:
        notice = (
            f"with {pluralize(target.gpus_per_node, 'GPU')} in a node, the run spans {num_nodes:,} nodes. It then "
            "needs a Ray cluster, in cluster.address or RAY_ADDRESS."
        )
        if placement.starts_servers:
            notice += " On a cluster rollgrove starts no vLLM servers, so start them yourself and set vllm.urls."
        notices.append(notice)
    if placement.uses_vllm and not placement.starts_servers:
        notices.append("the servers of vllm.urls were not contacted. Their GPUs are not a part of --hardware.")
    return notices
