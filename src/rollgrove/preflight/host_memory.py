"""An estimate of the memory that a run needs on this machine besides the model: for its samples and its processes.

The length of the completions is not known in advance. So a run is refused only if it does not fit even with short ones,
and it gets a notice if it would not fit with the longest.
"""

import resource
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset
from rollgrove.errors import InputError
from rollgrove.model.hardware import free_host_memory
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.utils.text import format_bytes, pluralize

# These are low estimates. A sample is several Python objects, and each of its tokens has an entry in four lists.
_SAMPLE_BYTES = 1_500
_TOKEN_BYTES = 80
_SHORT_COMPLETION_TOKENS = 16
_UPDATE_BYTES = 100
_METRICS_RECORD_BYTES = 2_000
_REWARD_WORKER_BYTES = 30_000_000
_TORCH_PROCESS_BYTES = 200_000_000
# Python's floats count exactly up to about here, and the learning rate schedule is computed in floats.
_MAX_STEPS = 10**15
_LARGEST_HOST_BYTES = 10**14
_FILES_FOR_THE_RUN = 64
"""The open files that are left for all but the sockets to the reward workers."""


@dataclass(frozen=True)
class HostDemand:
    """One use of the host's memory."""

    settings: str
    """The settings that decide its size, with their values."""
    purpose: str
    least_bytes: int
    most_bytes: int


@dataclass(frozen=True)
class HostMemory:
    demands: Sequence[HostDemand]
    free_bytes: int
    contents: str = "samples and worker processes"

    @property
    def most_bytes(self) -> int:
        return sum(demand.most_bytes for demand in self.demands)

    def describe(self) -> str:
        return f"host: up to {_size(self.most_bytes)} of {_size(self.free_bytes)} available, for {self.contents}"

    def notices(self) -> list[str]:
        if self.most_bytes <= self.free_bytes:
            return []
        largest = max(self.demands, key=lambda demand: demand.most_bytes)
        return [
            f"{largest.settings}: {largest.purpose} can take up to {_size(largest.most_bytes)} of host memory, and "
            f"this machine has {_size(self.free_bytes)} free. The run may run out of memory."
        ]


def check_training_host_memory(
    plan: Plan, num_eval_prompts: int, *, starts_ray: bool, dataset: PromptDataset | None = None
) -> HostMemory:
    """Return the estimate for a training run. Raise `InputError` if it can't fit.

    `starts_ray` says whether Ray's workers, if the run has any, are on this machine. `dataset` is the training data.
    """
    return _check(plan.config, _training_demands(plan, num_eval_prompts, starts_ray, dataset))


def estimate_training_host_bytes(plan: Plan, num_eval_prompts: int, dataset: PromptDataset | None = None) -> int:
    """Return the most that a run needs on another machine. Raise `InputError` if no machine has enough."""
    demands = _training_demands(plan, num_eval_prompts, starts_ray=not plan.config.cluster.address, dataset=dataset)
    largest = max(demands, key=lambda demand: demand.least_bytes)
    if largest.least_bytes > _LARGEST_HOST_BYTES:
        raise InputError(
            f"{largest.settings}: {largest.purpose} would take at least {_size(largest.least_bytes)} of host memory, "
            "more than any machine has. Use a lower value."
        )
    return sum(demand.most_bytes for demand in demands)


def _training_demands(
    plan: Plan, num_eval_prompts: int, starts_ray: bool, dataset: PromptDataset | None
) -> list[HostDemand]:
    config = plan.config
    if plan.steps > _MAX_STEPS:
        raise InputError(f"{plan.stop_reason} makes more than {_MAX_STEPS:,} steps, which is the limit. Lower it.")

    steps_at_once = len(plan.steps_in_flight(1))
    group_key = "ttrl.votes_per_prompt" if config.ttrl else "rollout.samples_per_prompt"
    settings = f"{group_key}={plan.generated_per_prompt} and train.prompts_per_step={config.train.prompts_per_step}"
    if steps_at_once > 1:
        settings += f" and rollout.max_staleness={config.rollout.max_staleness}"
    step_samples = _samples(config, settings, plan.generated_per_step * steps_at_once)
    if config.is_sft:
        step_samples = _demonstrations(plan, dataset)
    update_bytes = plan.updates_per_step * _UPDATE_BYTES
    image_cache_bytes = int(config.model.image_cache_gb * 1e9) if dataset and dataset.images.rows else 0
    return [
        step_samples,
        HostDemand(f"model.image_cache_gb={config.model.image_cache_gb:g}", "the image cache", 0, image_cache_bytes),
        _eval_samples(config, num_eval_prompts),
        _reward_workers(config),
        _torch_processes(Placement(config), starts_ray),
        HostDemand(f"train.passes={config.train.passes}", "the updates of one step", update_bytes, update_bytes),
        # A callback or a signal may end the run long before its last step.
        HostDemand(plan.stop_reason, "the metrics of all steps", 0, plan.steps * _METRICS_RECORD_BYTES),
    ]


def check_evaluation_host_memory(config: Config, num_eval_prompts: int) -> HostMemory:
    """Return the estimate for an evaluation. Raise `InputError` if it can't fit."""
    return _check(config, [_eval_samples(config, num_eval_prompts), _reward_workers(config)])


def _check(config: Config, demands: Sequence[HostDemand]) -> HostMemory:
    memory = HostMemory(demands, free_host_memory())
    if sum(demand.least_bytes for demand in demands) > memory.free_bytes:
        largest = max(demands, key=lambda demand: demand.least_bytes)
        raise InputError(
            f"{largest.settings}: {largest.purpose} would take at least {_size(largest.least_bytes)} of host memory, "
            f"and this machine has {_size(memory.free_bytes)} free for the whole run. Use a lower value, or a machine "
            "with more memory."
        )

    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files != resource.RLIM_INFINITY and _num_reward_workers(config) > max(0, max_files - _FILES_FOR_THE_RUN):
        raise InputError(
            f"reward.workers is {_num_reward_workers(config)}, but each worker needs an open file, and a process may "
            f"have only {max_files:,}. Use fewer workers, or raise that limit with `ulimit -n`."
        )
    return memory


def _samples(config: Config, settings: str, count: int) -> HostDemand:
    longest = config.max_new_tokens
    least_bytes = count * (_SAMPLE_BYTES + _TOKEN_BYTES * min(longest, _SHORT_COMPLETION_TOKENS))
    most_bytes = count * (_SAMPLE_BYTES + _TOKEN_BYTES * longest)
    return HostDemand(settings, f"{pluralize(count, 'sample')} at a time", least_bytes, most_bytes)


def _demonstrations(plan: Plan, dataset: PromptDataset | None) -> HostDemand:
    """Return the demand of a step's rows under SFT. Without `dataset`, each is taken to be one short sequence."""
    count = plan.prompts_per_step
    least_bytes = count * (_SAMPLE_BYTES + _TOKEN_BYTES * _SHORT_COMPLETION_TOKENS)
    most_bytes = least_bytes
    if dataset:
        most_bytes = (
            count * dataset.most_demonstrations * (_SAMPLE_BYTES + _TOKEN_BYTES * dataset.longest_demonstration)
        )
    settings = f"train.prompts_per_step={plan.config.train.prompts_per_step}"
    return HostDemand(settings, f"{pluralize(count, 'row')} at a time", min(least_bytes, most_bytes), most_bytes)


def _eval_samples(config: Config, num_prompts: int) -> HostDemand:
    per_prompt = config.eval.samples_per_prompt
    settings = f"eval.samples_per_prompt={per_prompt} and {pluralize(num_prompts, 'row')} in data.eval"
    return _samples(config, settings, num_prompts * per_prompt if config.samples_completions else 0)


def _num_reward_workers(config: Config) -> int:
    """Return the total of all tasks, each of which has its own."""
    return sum(task.reward.workers for task in config.task_configs() if task.reward.functions)


def _reward_workers(config: Config) -> HostDemand:
    size = _num_reward_workers(config) * _REWARD_WORKER_BYTES
    return HostDemand(f"reward.workers={_num_reward_workers(config)}", "the worker processes", size, size)


def _torch_processes(placement: Placement, starts_ray: bool) -> HostDemand:
    """Return the demand of the Ray workers and vLLM servers on this machine, without their weights."""
    config = placement.config
    num_processes = 0
    if placement.on_ray and starts_ray:
        num_processes += placement.ranks + placement.sampler_actors
    if placement.starts_servers:
        num_processes += max(1, config.rollout.workers) * config.vllm.tensor_parallel
    size = num_processes * _TORCH_PROCESS_BYTES
    return HostDemand(placement.describe_settings(), "the worker processes", size, size)


def _size(num_bytes: int) -> str:
    return format_bytes(min(num_bytes, 10**30))  # a larger number may not fit in a float
