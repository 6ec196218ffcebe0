"""Preflight: everything about a training run that can be checked and decided before weights load.

The `Plan` computes every count of a run (steps, prompts per step, ...) from the config and the dataset's size. The
budgets (`MemoryBudgets`) are the memory settings: `train.micro_batch_tokens`, `rollout.cache_tokens`, activation
checkpointing and offloading. A notice is an informational line that is printed before a run.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.cluster.session import caller_is_connected
from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset
from rollgrove.model.lora import check_vllm_can_load
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.notices import plan_notices
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.best_checks import best_notices, check_best_metric
from rollgrove.preflight.branch_source import BranchSource, find_branch_source
from rollgrove.preflight.describe_tasks import tasks_as_json
from rollgrove.preflight.earlier_runs import DataMatch, match_data
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.host_memory import HostMemory, check_training_host_memory
from rollgrove.preflight.inputs import RunInputs, load_inputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.new_branch import NewBranch
from rollgrove.preflight.notices import disk_notices, kv_cache_notices, repeated_row_notices, unused_setting_notices
from rollgrove.preflight.other_memory import count_offloaded_models, count_other_models
from rollgrove.preflight.other_models import other_models_json, with_other_models
from rollgrove.preflight.run_start import start_from_parent, start_in_folder
from rollgrove.preflight.user_code import UserCode, describe_user_code
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rollout.vllm.launch import check_vllm
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.parent import Parent
from rollgrove.runs.slurm import RunIdentity, find_default_folder
from rollgrove.runs.stage import Stage
from rollgrove.utils import extras


@dataclass(frozen=True)
class SizedRun:
    """A training run's counts and memory on some hardware. None of it depends on the run folder."""

    plan: Plan
    inputs: RunInputs
    train_dataset: PromptDataset
    memory: MemoryEstimate
    budgets: MemoryBudgets

    @property
    def algorithm(self) -> Algorithm:
        assert self.inputs.algorithm is not None
        return self.inputs.algorithm

    @property
    def placement(self) -> Placement:
        return Placement(self.plan.config)

    @property
    def num_samplers(self) -> int:
        if not self.memory.samples:
            return 0
        return self.placement.num_samplers(self.inputs.hardware.device.type == "cuda")

    def as_json(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            **self.plan.counts(),
            "rows": self.train_dataset.rows,
            "rows_dropped": self.train_dataset.dropped,
            "rows_cut": self.train_dataset.cut,
            "prompt_columns": self.train_dataset.prompt_columns,
            "answer_columns": self.train_dataset.answer_columns,
            "eval_prompts": sum(map(len, inputs.eval_datasets)),
            "tasks": tasks_as_json(inputs.tasks, self.plan),
            "parameters": inputs.model_source.parameters,
            "trained_parameters": inputs.trained_parameters,
            "algorithm": self.plan.config.algorithm.in_use(),
            "learner_workers": self.placement.ranks,
            "samplers": self.num_samplers,
            "device": str(inputs.hardware.device),
            "precision": inputs.hardware.precision,
            **self.memory.capabilities.as_json(),
            **other_models_json(inputs, self.memory),
            "memory_needed": self.memory.peak(self.budgets),
            "memory_sampling": self.memory.sampling(self.budgets),
            "memory_learning": self.memory.learning(self.budgets),
            "memory_available": inputs.hardware.free_bytes,
            "budgets": asdict(self.budgets),
            "keep_best": self.plan.config.checkpoint.keep_best,
        }


@dataclass(frozen=True)
class PreflightResult(SizedRun):
    """A training run that has passed its checks, with all that was decided about it."""

    folder: RunFolder
    checkpoint: Checkpoint | None
    """The checkpoint to resume from."""
    user_code: UserCode
    identity: RunIdentity
    host_memory: HostMemory
    notices: list[str]
    data_match: DataMatch
    parent: Parent | None
    new_branch: NewBranch | None
    """Set if the run is a branch that begins now. `checkpoint` is then its parent's, until that is copied."""
    stage: Stage | None
    """Set if the run's initial weights are those of another run's checkpoint."""
    new_stage: BranchSource | None
    """Set if the run is a stage that begins now, and those weights have yet to be copied."""

    def as_json(self) -> dict[str, Any]:
        """Return the output of `rollgrove plan --json`, which is also stored in run.json."""
        return {
            **super().as_json(),
            "memory_host": self.host_memory.most_bytes,
            "data_fingerprint": self.train_dataset.fingerprint,
            "rendering": self.data_match.rendering,
            **self.user_code.as_json(),
            "slurm": self.identity.as_json(),
            "resumes_after_step": self.checkpoint.step if self.checkpoint else None,
            "parent": self.parent.as_json() if self.parent else None,
            "stage": self.stage.as_json() if self.stage else None,
            "notices": self.notices,
        }


def run_preflight(config: Config, user_objects: UserObjects) -> PreflightResult:
    """Check a training run, and make its plan. Raises InputError. Nothing is written, and no weights are read."""
    for tracker in config.log.trackers:
        extras.require(tracker, f"{tracker} in log.trackers")
    source = None if user_objects.branch_from is None else find_branch_source(user_objects.branch_from, config)
    # A branch goes on with its parent's prompts, and so with the date in them. A stage has data of its own.
    parent_run = source.run if source and not source.stage_for(config) else None
    inputs = load_inputs(config, user_objects, training=True, run=parent_run.path if parent_run else None)
    inputs = with_other_models(inputs)
    dataset = inputs.train_dataset
    assert dataset is not None
    check_best_metric(inputs, user_objects.callback)
    plan = inputs.plan()
    placement = Placement(config)
    starts_ray = placement.on_ray and not (placement.address or caller_is_connected())
    host_memory = check_training_host_memory(
        plan, sum(map(len, inputs.eval_datasets)), starts_ray=starts_ray, dataset=dataset
    )
    user_code = describe_user_code(inputs, user_objects.functions)

    first_fingerprint = match_data(dataset, inputs.earlier_runs).first_fingerprint
    model_path = inputs.model_source.path
    identity = RunIdentity(config, model_path, first_fingerprint, user_code.objects, user_code.objects_state)
    folder, folder_notices = _find_folder(plan, inputs, identity)
    data_match = replace(_match_data_in(parent_run or folder, inputs), first_fingerprint=first_fingerprint)
    if source:
        start = start_from_parent(source, inputs, data_match, user_code)
    else:
        start = start_in_folder(plan, folder, inputs, data_match, user_code)
    plan = start.plan

    memory = estimate_training_memory(plan, inputs)
    if placement.uses_vllm and inputs.adapter:
        check_vllm_can_load(inputs.adapter.config)
    if placement.uses_vllm:
        has_images = inputs.model_source.image_processor is not None
        check_vllm(config.vllm, memory.workload.longest_sequence, lora=inputs.adapter is not None, images=has_images)
    budgets = fit_budgets(config, memory, inputs.hardware, start.earlier_budgets)
    host_memory = count_offloaded_models(host_memory, memory, budgets)

    notices = [*user_objects.notices, *plan_notices(plan), *placement.notices(), *inputs.notices]
    notices += folder_notices
    notices += host_memory.notices()
    notices += disk_notices(inputs, folder, copies_weights=bool(source and start.stage))
    notices += kv_cache_notices(plan, memory, budgets)
    notices += unused_setting_notices(config, inputs, memory)
    notices += repeated_row_notices(inputs)
    notices += start.notices
    notices += best_notices(plan, inputs, folder, None if source else start.checkpoint, user_objects.callback)
    if start.earlier_budgets and start.earlier_budgets != budgets:
        notices.append("the memory budgets differ from this run's earlier ones, which changes only float rounding.")
    return PreflightResult(
        plan,
        inputs,
        dataset,
        memory,
        budgets,
        folder,
        start.checkpoint,
        user_code,
        identity,
        host_memory,
        notices,
        data_match,
        start.parent,
        start.new_branch,
        start.stage,
        start.new_stage,
    )


def estimate_training_memory(plan: Plan, inputs: RunInputs) -> MemoryEstimate:
    prompts_at_once = plan.prompts_per_step * len(plan.steps_in_flight(plan.start.step + 1))
    return count_other_models(inputs.estimate_memory(prompts_at_once, plan.generated_per_prompt), inputs)


def _find_folder(plan: Plan, inputs: RunInputs, identity: RunIdentity) -> tuple[RunFolder, list[str]]:
    """Return the run's folder, and notices about the choice if the config names none."""
    config = plan.config
    if config.output:
        return RunFolder(writable_folder(config.output)), []
    path, notices = find_default_folder(
        identity, plan.steps, lambda folder: folder.check(config, _match_data_in(folder, inputs).stored_fingerprint)
    )
    return RunFolder(writable_folder(path)), notices


def _match_data_in(folder: RunFolder, inputs: RunInputs) -> DataMatch:
    """Compare the data with that of one folder. A job's other runs may have stored another release's fingerprint."""
    assert inputs.train_dataset is not None
    runs = [run for run in inputs.earlier_runs if run.folder.path.resolve() == folder.path.resolve()]
    return match_data(inputs.train_dataset, runs)
