"""Notices: informational lines that are printed before a run.

They are about settings that have no effect, memory and disk space, the eval data, and where a run starts or resumes.
"""

import math
import os
import shutil
from pathlib import Path

from rollgrove.checkpoint.rounding import EXPORT_DTYPES
from rollgrove.config import FROM_PYTHON, Config, ConfigSource
from rollgrove.config.tasks import about_task
from rollgrove.orchestrator.questions import count_questions
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.task_inputs import TaskInputs
from rollgrove.preflight.user_objects import PathLike
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.stage import Stage
from rollgrove.types import JsonRecord
from rollgrove.utils.text import format_bytes, pluralize

# A checkpoint has each trained parameter and AdamW's two moments for it, all in fp32.
_CHECKPOINT_BYTES_PER_PARAMETER = 12
# Decoding fewer samples than this at a time is slow.
_MIN_EFFICIENT_BATCH = 8


def disk_notices(inputs: RunInputs, folder: RunFolder, *, copies_weights: bool = False) -> list[str]:
    """`copies_weights` is true if the folder has yet to get the initial weights of a stage."""
    config = inputs.config
    trained_parameters = inputs.trained_parameters
    critic = inputs.other_models.get("critic")
    if critic:
        trained_parameters += (critic.adapter(inputs.adapter) or critic.source).parameters
    elif config.algorithm.has_critic:
        trained_parameters *= 2
    checkpoint_bytes = _CHECKPOINT_BYTES_PER_PARAMETER * trained_parameters
    model_bytes = EXPORT_DTYPES[config.model.export_dtype].itemsize * inputs.model_source.parameters
    if config.model.lora and not config.model.lora.merge:
        model_bytes = 0
    existing_folder = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_folder).free
    if config.checkpoint.save_model:
        adapter_bytes = EXPORT_DTYPES["fp32"].itemsize * inputs.adapter.parameters if inputs.adapter else 0
        checkpoint_bytes += model_bytes + adapter_bytes
    num_kept = config.checkpoint.keep or 1
    if config.checkpoint.keep_best:
        num_kept += 1
    copied_parameters = (inputs.adapter or inputs.model_source).parameters
    copy_bytes = EXPORT_DTYPES["fp32"].itemsize * copied_parameters if copies_weights else 0
    # A new checkpoint is written before an old one is deleted. The model is written after that.
    if free_bytes >= copy_bytes + num_kept * checkpoint_bytes + max(checkpoint_bytes, model_bytes):
        return []
    sizes = f"a checkpoint takes {format_bytes(checkpoint_bytes)}"
    if config.checkpoint.keep_best:
        sizes += " (checkpoint.keep_best keeps one more)"
    if copy_bytes:
        sizes += f", initial_weights/ takes {format_bytes(copy_bytes)}"
    if model_bytes:
        sizes += f" and model/ takes {format_bytes(model_bytes)}"
    return [f"{sizes}, and the disk has {format_bytes(free_bytes)} free: it may fill up."]


def kv_cache_notices(plan: Plan, memory: MemoryEstimate, budgets: MemoryBudgets) -> list[str]:
    if plan.config.rollout.cache_tokens is not None or Placement(plan.config).uses_vllm:
        return []
    num_samples = budgets.cache_tokens // memory.workload.longest_sequence
    if num_samples >= min(_MIN_EFFICIENT_BATCH, plan.generated_per_step):
        return []
    return [
        f"the KV cache has room for only {pluralize(num_samples, 'sample')} of full length at a time, so sampling "
        "will be slow. More train.workers, or rollout.workers, would leave it more memory."
    ]


def unused_setting_notices(config: Config, inputs: RunInputs, memory: MemoryEstimate) -> list[str]:
    on_gpu = inputs.hardware.device.type == "cuda"
    notices = []
    if config.log.project and set(config.log.trackers) <= {"tensorboard"}:
        notices.append("log.project: no effect, unless log.trackers has wandb, mlflow or trackio.")
    if config.train.offload and not on_gpu:
        notices.append("train.offload: no use on a CPU, where the optimizer state is already in host memory.")
    if config.train.reuse_tokens and not memory.compute.reuse_bytes_per_token:
        notices.append(
            "train.reuse_tokens: no effect. Activations are reused only on a CPU in fp32, in one process, without "
            "staleness and without multi-turn episodes."
        )
    if not config.rollout.cuda_graphs and (not on_gpu or Placement(config).uses_vllm):
        notices.append("rollout.cuda_graphs: no effect. It is for the built-in sampler on a GPU.")
    return notices


def resume_notices(plan: Plan, inputs: RunInputs, folder: RunFolder, finished_steps: int) -> list[str]:
    notices = []
    evaluations = [
        record
        for record in folder.history(skip_damaged=True)
        if "eval/test_id" in record and record["step"] <= finished_steps
    ]
    if evaluations and inputs.eval_datasets:
        notices += _earlier_score_notices(inputs, evaluations[-1])
    if finished_steps == plan.steps:
        notices.append(
            f"this run has already made its {pluralize(finished_steps, 'step')}, so nothing will be trained."
        )
    return notices


def _earlier_score_notices(inputs: RunInputs, last_evaluation: JsonRecord) -> list[str]:
    """Return a notice if a resumed run's new eval scores will not mean the same as its earlier ones."""
    is_version_1 = "eval/version" not in last_evaluation
    if last_evaluation["eval/test_id"] != inputs.comparison_id:
        change = "the evaluation's data or settings have changed"
        if is_version_1 and repeated_row_notices(inputs):
            change = "an earlier release counted each repeated row of data.eval as a prompt"
        return [
            f"{change}. The earlier scores are kept, and can't be compared with new ones. `rollgrove eval` scores a "
            "run or a checkpoint without training."
        ]
    has_grader = any(reward.builtin_info.grader for task in inputs.tasks for reward in task.rewards)
    if is_version_1 and "eval/pass@1" in last_evaluation and not has_grader:
        return [
            f"pass@k up to step {last_evaluation['step']} is from an earlier release, which took a reward of 1 for a "
            "correct answer even if it was paid for the format. It may not be comparable with the new pass@k."
        ]
    return []


def repeated_row_notices(inputs: RunInputs) -> list[str]:
    return [about_task(task.name, notice) for task in inputs.tasks for notice in _repeated_row_notices(task)]


def _repeated_row_notices(task: TaskInputs) -> list[str]:
    config = task.config
    # Only the episodes show whether equal rows are the same.
    if config.episode.environment or config.episode.agent or not task.rewards:
        return []
    num_rows = sum(map(len, task.eval_datasets))
    num_questions = count_questions(config, task.rewards, task.eval_datasets)
    if num_questions == num_rows:
        return []
    notice = (
        f"data.eval has repeated rows: its {num_rows:,} rows hold {pluralize(num_questions, 'distinct prompt')}. The "
        "scores count each prompt once, and its copies as more samples of it."
    )
    if not config.eval.temperature:
        notice += " With eval.temperature=0 the copies all get the same completion. Raise it, or remove the copies."
    return [notice]


def start_notices(plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None, stage: Stage | None) -> list[str]:
    """Return a notice if the run in `folder` does not simply go on from its last logged step."""
    if checkpoint:
        return _schedule_change_notices(plan, checkpoint)
    last_step = max((record["step"] for record in folder.history(skip_damaged=True)), default=0)
    if not last_step:
        return []
    return [
        f"output has the metrics of {pluralize(last_step, 'step')}, but no checkpoint. The run starts again from "
        f"{stage.describe() if stage else 'the base model'}, and replaces them."
    ]


def _schedule_change_notices(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    """Return a notice if a new run length has moved the learning rate schedule under a resumed run."""
    earlier_rate = checkpoint.metrics.get("lr")
    if checkpoint.step in (plan.start.step, plan.steps) or earlier_rate is None:
        return []
    if math.isclose(earlier_rate, plan.lr(checkpoint.step)):
        return []
    train = plan.config.train
    schedule = "warm-up" if train.schedule == "constant" else f"{train.schedule} schedule"
    return [
        f"the run now has {pluralize(plan.steps, 'step')}, and its {schedule} is computed for that length. So the "
        f"learning rate jumps from {earlier_rate:.3g} in step {checkpoint.step} to {plan.lr(checkpoint.step + 1):.3g} "
        f"in step {checkpoint.step + 1}."
    ]


def source_run_notices(source: ConfigSource | None, config: Config, branch_from: PathLike | None = None) -> list[str]:
    """Return a notice if `config` was loaded from the run `source`, but does not go on from that run's weights."""
    run = _source_run(source) if branch_from is None else None
    if run is None or not (_has_start_weights(run) or run.model.is_dir() or run.adapter.is_dir()):
        return []
    if config.output and _has_start_weights(RunFolder(writable_folder(config.output))):
        return []  # The run resumes.

    adapter = config.model.lora.adapter if config.model.lora else None
    start_paths = {os.path.realpath(path) for path in (config.model.path, adapter) if path}
    if start_paths & {os.path.realpath(run.model), os.path.realpath(run.adapter)}:
        return []

    start = f"the base model {config.model.path}"
    if config.model.path == FROM_PYTHON:
        start = "the model object that you passed"
    if run.model.is_dir():
        cure = f"To train its result further, add model.path={run.model}"
        if adapter:  # That adapter is merged into the result, and must not be applied twice.
            cure += " model.lora.adapter=null"
    elif run.adapter.is_dir():
        cure = f"To train its result further, set model.lora.adapter={run.adapter}, without a rank, alpha or targets"
    else:
        cure = f"It has no result yet: `rollgrove train {run.path}` finishes it"
    if run.list_steps("checkpoints"):
        cure += f". To go on from its last checkpoint, with its optimizer state, add --from {run.path}"
    return [f"this run starts from {start}. Of the run {run.path} it takes the settings, not the weights. {cure}."]


def _has_start_weights(run: RunFolder) -> bool:
    """Return whether the run, if it is started again, goes on from other weights than the base model's."""
    return bool(run.list_steps("checkpoints")) or run.initial_weights.is_dir()


def _source_run(source: ConfigSource | None) -> RunFolder | None:
    """Return the run that a config comes from: its folder, its config.yaml, or `Run.config`."""
    location = source.output if isinstance(source, Config) else source
    if not isinstance(location, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (os.path never raises)
    run = RunFolder(path.parent if path.name == "config.yaml" else path)
    return run if run.has_run else None
