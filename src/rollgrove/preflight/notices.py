"""Notices: informational lines that are printed before a run.

They are about settings that have no effect, memory and disk space, and resuming.
"""

import shutil

from rollgrove.config import Config
from rollgrove.orchestrator.evaluation import comparison_id
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.text import format_bytes, pluralize

# A checkpoint has each trained parameter and AdamW's two moments for it, all in fp32.
_CHECKPOINT_BYTES_PER_PARAMETER = 12
# Decoding fewer samples than this at a time is slow.
_MIN_EFFICIENT_BATCH = 8


def disk_notices(inputs: RunInputs, folder: RunFolder) -> list[str]:
    config = inputs.config
    num_networks = 2 if config.algorithm.has_critic else 1
    checkpoint_bytes = _CHECKPOINT_BYTES_PER_PARAMETER * inputs.trained_parameters * num_networks
    existing_folder = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_folder).free
    # A new checkpoint is written before an old one is deleted.
    if free_bytes >= ((config.checkpoint.keep or 1) + 1) * checkpoint_bytes:
        return []
    return [
        f"a checkpoint takes {format_bytes(checkpoint_bytes)}, and the disk has {format_bytes(free_bytes)} free: it "
        "may fill up."
    ]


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
    test_ids = [
        record["eval/test_id"]
        for record in folder.history(skip_damaged=True)
        if "eval/test_id" in record and record["step"] <= finished_steps
    ]
    if test_ids and inputs.eval_datasets and test_ids[-1] != comparison_id(plan.config, inputs.eval_datasets):
        notices.append(
            "the evaluation's data or settings have changed. The earlier scores are kept, and can't be compared with "
            "new ones. `rollgrove eval` scores a run or a checkpoint without training."
        )
    if finished_steps == plan.steps:
        notices.append(
            f"this run has already made its {pluralize(finished_steps, 'step')}, so nothing will be trained."
        )
    return notices
