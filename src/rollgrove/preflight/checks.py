"""Everything about a training run that can be checked and decided before weights load."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.data.dataset import Dataset
from rollgrove.errors import InputError
from rollgrove.orchestrator.evaluation import comparison_id
from rollgrove.plan.budgets import Budgets
from rollgrove.plan.placement import Placement
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.inputs import Inputs, load_inputs
from rollgrove.preflight.memory_estimate import Footprint
from rollgrove.preflight.user_objects import Given
from rollgrove.rewards.functions import code_digest
from rollgrove.rollout.vllm.launch import check_vllm
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.identity import default_output
from rollgrove.utils import extras
from rollgrove.utils.text import count, gigabytes

_FEW_ROWS = 8


@dataclass(frozen=True)
class Preflight:
    plan: Plan
    inputs: Inputs
    data: Dataset
    footprint: Footprint
    budgets: Budgets
    folder: RunFolder
    checkpoint: Checkpoint | None
    reward_code: str
    notices: list[str]

    @property
    def placement(self) -> Placement:
        return Placement(self.plan.config)

    def as_json(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            **self.plan.counts(),
            "rows": self.data.rows,
            "rows_dropped": self.data.dropped,
            "rows_cut": self.data.cut,
            "prompt_columns": self.data.prompt_columns,
            "answer_columns": self.data.answer_columns,
            "data_fingerprint": self.data.fingerprint,
            "reward_code": self.reward_code,
            "eval_prompts": sum(map(len, inputs.held_out)),
            "parameters": inputs.source.parameters,
            "trained_parameters": inputs.trained_parameters,
            "algorithm": self.plan.config.algorithm.in_use(),
            "learner_workers": self.placement.ranks,
            "samplers": self.placement.samplers(inputs.hardware.device.type == "cuda"),
            "device": str(inputs.hardware.device),
            "precision": inputs.hardware.precision,
            **self.footprint.route.as_json(),
            "memory_needed": self.footprint.peak(self.budgets),
            "memory_sampling": self.footprint.sampling(self.budgets),
            "memory_learning": self.footprint.learning(self.budgets),
            "memory_available": inputs.hardware.free_bytes,
            "budgets": asdict(self.budgets),
            "resumes_after_step": self.checkpoint.step if self.checkpoint else None,
            "notices": self.notices,
        }


def preflight(config: Config, given: Given) -> Preflight:
    for tracker in config.log.trackers:
        extras.require(tracker, f"{tracker} in log.trackers")
    inputs = load_inputs(config, given, training=True)
    assert inputs.train is not None
    plan, reward_code = Plan(config, len(inputs.train)), code_digest(inputs.rewards, _other_code(config))
    contents = [inputs.source.path, inputs.train.fingerprint, reward_code if given.functions else None]
    folder = RunFolder(writable_folder(config.output or default_output(config, contents)))
    earlier, checkpoint = folder.check(config, inputs.train.fingerprint), folder.latest_checkpoint()
    if checkpoint and checkpoint.step > plan.steps:
        raise InputError(
            f"output is {folder.path}, which has already trained {count(checkpoint.step, 'step')}, but "
            f"{plan.stop_reason} ends the run after {plan.steps}. Lengthen the run, or choose another output."
        )

    placement = Placement(config)
    footprint = inputs.footprint(plan.prompts_per_step * len(plan.sampled_during(1)), plan.generated_per_prompt)
    if placement.vllm:
        check_vllm(config.vllm, footprint.workload.longest_sequence, lora=inputs.adapter is not None)
    saved = Budgets(**earlier["budgets"]) if earlier and earlier["device"] == str(inputs.hardware.device) else None
    budgets = fit_budgets(config, footprint, inputs.hardware, saved)

    notices = [*given.notices, *plan.notices(), *placement.notices(), *inputs.notices]
    notices += _disk_notices(config, inputs.trained_parameters * (1 + config.algorithm.has_critic), folder)
    rows = budgets.cache_tokens // footprint.workload.longest_sequence
    if config.rollout.cache_tokens is None and not placement.vllm and rows < min(_FEW_ROWS, plan.generated_per_step):
        notices.append(
            f"the KV cache has room for only {count(rows, 'sample')} of full length at a time, so sampling will be "
            "slow. More train.workers, or rollout.workers, would leave it more memory."
        )
    if config.log.project and set(config.log.trackers) <= {"tensorboard"}:
        notices.append("log.project: no effect, unless log.trackers has wandb, mlflow or trackio.")
    if config.train.offload and inputs.hardware.device.type == "cpu":
        notices.append("train.offload: no use on a CPU, whose memory is the host's.")
    if config.train.reuse_tokens and not footprint.tape_per_token:
        notices.append("train.reuse_tokens: no effect. It needs a CPU in fp32, one process, no staleness, no episodes.")
    if not config.rollout.cuda_graphs and (inputs.hardware.device.type != "cuda" or placement.vllm):
        notices.append("rollout.cuda_graphs: no effect. It is for the built-in sampler on a GPU.")
    if saved and saved != budgets:
        notices.append("the memory budgets differ from this run's earlier ones, which changes only float rounding.")
    if earlier and earlier["reward_code"] != reward_code:
        notices.append("your functions' code has changed since this run's earlier steps.")
    notices += _resume_notices(plan, inputs, folder, checkpoint.step) if checkpoint else []
    return Preflight(plan, inputs, inputs.train, footprint, budgets, folder, checkpoint, reward_code, notices)


def _resume_notices(plan: Plan, inputs: Inputs, folder: RunFolder, done: int) -> list[str]:
    notices = []
    tests = [line["eval/test_id"] for line in folder.history() if "eval/test_id" in line and line["step"] <= done]
    if tests and inputs.held_out and tests[-1] != comparison_id(plan.config, inputs.held_out):
        notices.append(
            "the evaluation's data or settings have changed. The earlier scores are kept, and can't be compared with "
            "new ones. `rollgrove eval` scores a run or a checkpoint without training."
        )
    if done == plan.steps:
        notices.append(f"this run has already made its {count(done, 'step')}, so nothing will be trained.")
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
    return [f"a checkpoint takes {gigabytes(size)}, and the disk has {gigabytes(free)} free: it may fill up."]
