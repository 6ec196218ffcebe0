"""Everything about a training run that can be checked and decided before weights load."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollgrove.algorithms.algorithm import Algorithm
from rollgrove.config import Config
from rollgrove.data.dataset import PromptDataset
from rollgrove.errors import InputError
from rollgrove.orchestrator.evaluation import comparison_id
from rollgrove.plan.budgets import MemoryBudgets
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.inputs import RunInputs, load_inputs
from rollgrove.preflight.memory_estimate import MemoryEstimate
from rollgrove.preflight.user_objects import UserObjects
from rollgrove.rewards.functions import code_digest
from rollgrove.rollout.vllm.launch import check_vllm
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.identity import default_output
from rollgrove.utils import extras
from rollgrove.utils.text import format_bytes, pluralize

_FEW_ROWS = 8


@dataclass(frozen=True)
class PreflightResult:
    plan: Plan
    inputs: RunInputs
    train_dataset: PromptDataset
    memory: MemoryEstimate
    budgets: MemoryBudgets
    folder: RunFolder
    checkpoint: Checkpoint | None
    reward_code: str
    notices: list[str]

    @property
    def algorithm(self) -> Algorithm:
        assert self.inputs.algorithm is not None
        return self.inputs.algorithm

    @property
    def placement(self) -> Placement:
        return Placement(self.plan.config)

    def as_json(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            **self.plan.counts(),
            "rows": self.train_dataset.rows,
            "rows_dropped": self.train_dataset.dropped,
            "rows_cut": self.train_dataset.cut,
            "prompt_columns": self.train_dataset.prompt_columns,
            "answer_columns": self.train_dataset.answer_columns,
            "data_fingerprint": self.train_dataset.fingerprint,
            "reward_code": self.reward_code,
            "eval_prompts": sum(map(len, inputs.eval_datasets)),
            "parameters": inputs.model_source.parameters,
            "trained_parameters": inputs.trained_parameters,
            "algorithm": self.plan.config.algorithm.in_use(),
            "learner_workers": self.placement.ranks,
            "samplers": self.placement.num_samplers(inputs.hardware.device.type == "cuda"),
            "device": str(inputs.hardware.device),
            "precision": inputs.hardware.precision,
            **self.memory.capabilities.as_json(),
            "memory_needed": self.memory.peak(self.budgets),
            "memory_sampling": self.memory.sampling(self.budgets),
            "memory_learning": self.memory.learning(self.budgets),
            "memory_available": inputs.hardware.free_bytes,
            "budgets": asdict(self.budgets),
            "resumes_after_step": self.checkpoint.step if self.checkpoint else None,
            "notices": self.notices,
        }


def run_preflight(config: Config, user_objects: UserObjects) -> PreflightResult:
    for tracker in config.log.trackers:
        extras.require(tracker, f"{tracker} in log.trackers")
    inputs = load_inputs(config, user_objects, training=True)
    assert inputs.train_dataset is not None
    plan, reward_code = Plan(config, len(inputs.train_dataset)), code_digest(inputs.rewards, _other_code(config))
    contents = [
        inputs.model_source.path,
        inputs.train_dataset.fingerprint,
        reward_code if user_objects.functions else None,
    ]
    folder = RunFolder(writable_folder(config.output or default_output(config, contents)))
    earlier, checkpoint = folder.check(config, inputs.train_dataset.fingerprint), folder.latest_checkpoint()
    if checkpoint and checkpoint.step > plan.steps:
        raise InputError(
            f"output is {folder.path}, which has already trained {pluralize(checkpoint.step, 'step')}, but "
            f"{plan.stop_reason} ends the run after {plan.steps}. Lengthen the run, or choose another output."
        )

    placement = Placement(config)
    memory = inputs.estimate_memory(plan.prompts_per_step * len(plan.sampled_during(1)), plan.generated_per_prompt)
    if placement.uses_vllm:
        check_vllm(config.vllm, memory.workload.longest_sequence, lora=inputs.adapter is not None)
    saved = (
        MemoryBudgets(**earlier["budgets"]) if earlier and earlier["device"] == str(inputs.hardware.device) else None
    )
    budgets = fit_budgets(config, memory, inputs.hardware, saved)

    notices = [*user_objects.notices, *plan.notices(), *placement.notices(), *inputs.notices]
    notices += _disk_notices(config, inputs.trained_parameters * (1 + config.algorithm.has_critic), folder)
    rows = budgets.cache_tokens // memory.workload.longest_sequence
    if (
        config.rollout.cache_tokens is None
        and not placement.uses_vllm
        and rows < min(_FEW_ROWS, plan.generated_per_step)
    ):
        notices.append(
            f"the KV cache has room for only {pluralize(rows, 'sample')} of full length at a time, so sampling will be "
            "slow. More train.workers, or rollout.workers, would leave it more memory."
        )
    if config.log.project and set(config.log.trackers) <= {"tensorboard"}:
        notices.append("log.project: no effect, unless log.trackers has wandb, mlflow or trackio.")
    if config.train.offload and inputs.hardware.device.type == "cpu":
        notices.append("train.offload: no use on a CPU, whose memory is the host's.")
    if config.train.reuse_tokens and not memory.compute.reuse_bytes_per_token:
        notices.append("train.reuse_tokens: no effect. It needs a CPU in fp32, one process, no staleness, no episodes.")
    if not config.rollout.cuda_graphs and (inputs.hardware.device.type != "cuda" or placement.uses_vllm):
        notices.append("rollout.cuda_graphs: no effect. It is for the built-in sampler on a GPU.")
    if saved and saved != budgets:
        notices.append("the memory budgets differ from this run's earlier ones, which changes only float rounding.")
    if earlier and earlier["reward_code"] != reward_code:
        notices.append("your functions' code has changed since this run's earlier steps.")
    notices += _resume_notices(plan, inputs, folder, checkpoint.step) if checkpoint else []
    return PreflightResult(
        plan, inputs, inputs.train_dataset, memory, budgets, folder, checkpoint, reward_code, notices
    )


def _resume_notices(plan: Plan, inputs: RunInputs, folder: RunFolder, done: int) -> list[str]:
    notices = []
    tests = [line["eval/test_id"] for line in folder.history() if "eval/test_id" in line and line["step"] <= done]
    if tests and inputs.eval_datasets and tests[-1] != comparison_id(plan.config, inputs.eval_datasets):
        notices.append(
            "the evaluation's data or settings have changed. The earlier scores are kept, and can't be compared with "
            "new ones. `rollgrove eval` scores a run or a checkpoint without training."
        )
    if done == plan.steps:
        notices.append(f"this run has already made its {pluralize(done, 'step')}, so nothing will be trained.")
    return notices


def _other_code(config: Config) -> list[bytes]:
    """The files of the user's advantage, loss, tools and environment."""
    specs = [config.algorithm.advantage, config.algorithm.loss, *config.episode.tools]
    specs += [config.episode.environment.function] if config.episode.environment else []
    return [Path(place).read_bytes() for spec in specs if (place := spec.rpartition(":")[0]).endswith(".py")]


def _disk_notices(config: Config, parameters: int, folder: RunFolder) -> list[str]:
    """A new checkpoint is written before an old one goes."""
    size = 12 * parameters
    free = shutil.disk_usage(next(path for path in (folder.path, *folder.path.parents) if path.exists())).free
    if free >= ((config.checkpoint.keep or 1) + 1) * size:
        return []
    return [f"a checkpoint takes {format_bytes(size)}, and the disk has {format_bytes(free)} free: it may fill up."]
