"""Everything that can be checked and decided before weights load."""

import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import Config
from rollgrove.data.prompts import Dataset, build_dataset
from rollgrove.data.readers import given_rows, read_rows
from rollgrove.errors import InputError
from rollgrove.model.hardware import Hardware, find_hardware
from rollgrove.model.memory import Budgets, Footprint, Workload, estimate_footprint, fit_budgets
from rollgrove.model.probe import config_obstacle
from rollgrove.model.source import ModelSource, find_model
from rollgrove.plan import Plan
from rollgrove.rewards.functions import RewardFunction, load_rewards
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.identity import default_output
from rollgrove.text import count, gigabytes


@dataclass(frozen=True)
class Given:
    """What a Python caller passed as objects, in place of names in the config."""

    model: PreTrainedModel | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    rows: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    """By config key."""
    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the text that stands for each in `reward.functions`."""


@dataclass(frozen=True)
class Preflight:
    plan: Plan
    source: ModelSource
    train_data: Dataset
    eval_data: Dataset | None
    rewards: list[RewardFunction]
    hardware: Hardware
    footprint: Footprint
    budgets: Budgets
    plain_reason: str | None
    folder: RunFolder
    checkpoint: Checkpoint | None
    notices: list[str]

    def record(self) -> dict[str, Any]:
        """The plan as JSON, for `plan --json` and the run folder."""
        return {
            **self.plan.counts(),
            "rows": self.train_data.rows,
            "rows_dropped": self.train_data.rows - len(self.train_data.prompts),
            "eval_prompts": len(self.eval_data.prompts) if self.eval_data else 0,
            "parameters": self.source.parameters,
            "device": str(self.hardware.device),
            "precision": self.hardware.precision,
            "memory_needed": self.footprint.peak(self.budgets),
            "memory_available": self.hardware.free_bytes,
            "budgets": asdict(self.budgets),
            "resumes_after_step": self.checkpoint.step if self.checkpoint else None,
            "notices": self.notices,
        }

    def describe(self) -> str:
        plan, config, budgets, hardware = self.plan, self.plan.config, self.budgets, self.hardware
        evaluation = "none"
        if self.eval_data:
            during = f", every {count(config.eval.every, 'step')}" if config.eval.every else ""
            evaluation = (
                f"{_kept(self.eval_data, config)}; {count(config.eval.samples_per_prompt, 'sample')} each at "
                f"temperature {config.eval.temperature:g}; before{during} and after training"
            )
        lines = {
            "model": f"{self.source.path}: {self.source.config.model_type}, {self.source.parameters:,} parameters",
            "data": _kept(self.train_data, config),
            "reward": " + ".join(f"{f.entry.weight:g} × {f.name}".removeprefix("1 × ") for f in self.rewards),
            "step": f"{count(plan.prompts_per_step, 'prompt')} × {config.rollout.samples_per_prompt} = "
            f"{plan.generated_per_step:,} samples of up to {count(config.rollout.max_new_tokens, 'token')}, then "
            f"{count(plan.updates_per_step, 'update')} of {count(plan.prompts_per_update, 'prompt')} by "
            f"{config.algorithm.name} at rate {config.train.lr:g} ({config.train.schedule})",
            "run": f"{count(plan.steps, 'step')}, {count(plan.prompt_visits, 'prompt visit')} "
            f"({plan.prompt_visits / plan.prompts:.3g} epochs), ended by {plan.stop_reason}",
            "eval": evaluation,
            "device": f"{hardware.device} ({hardware.description}), computing in {hardware.precision}",
            "memory": f"about {gigabytes(self.footprint.peak(budgets))} of {gigabytes(hardware.free_bytes)} available; "
            f"micro-batches of {count(budgets.micro_batch_tokens, 'token')}, a KV cache of up to "
            f"{budgets.cache_tokens:,}, activation checkpointing {'on' if budgets.activation_checkpointing else 'off'}",
            "output": f"{self.folder.path}"
            + (f", resuming after step {self.checkpoint.step}" if self.checkpoint else ""),
        }
        rows = [*lines.items(), *(("notice", notice) for notice in self.notices)]
        width = max(60, shutil.get_terminal_size((200, 0)).columns)
        return "\n".join(
            textwrap.fill(
                text,
                width,
                initial_indent=f"{label:<8}",
                subsequent_indent=" " * 8,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for label, text in rows
        )


def preflight(config: Config, given: Given) -> Preflight:
    rewards = load_rewards(config.reward, given.rewards)
    hardware = find_hardware(config.model)
    sources = {
        key: given_rows(key, given.rows[key]) if key in given.rows else read_rows(key, name)
        for key, name in (("data.train", config.data.train), ("data.eval", config.data.eval))
        if name is not None
    }
    source = find_model(config.model.path, given.model, given.tokenizer)
    needs_answer = any("answer" in reward.required for reward in rewards)
    data = {
        key: build_dataset(key, records, source.tokenizer, config.data, needs_answer=needs_answer)
        for key, records in sources.items()
    }
    train_data, eval_data = data["data.train"], data.get("data.eval")
    plan = Plan(config, len(train_data.prompts))

    folder = RunFolder(Path(config.output).expanduser().absolute() if config.output else default_output(config))
    earlier = folder.check(config, train_data.fingerprint)
    checkpoint = folder.latest_checkpoint()
    if checkpoint and checkpoint.step > plan.steps:
        raise InputError(
            f"output is {folder.path}, which has already trained {count(checkpoint.step, 'step')}, but "
            f"{plan.stop_reason} ends the run after {plan.steps}. Lengthen the run, or choose another output."
        )

    work = Workload(
        longest_prompt=max(dataset.longest for dataset in data.values()),
        max_new_tokens=config.rollout.max_new_tokens,
        samples_per_prompt=max(config.rollout.samples_per_prompt, config.eval.samples_per_prompt if eval_data else 0),
        prompts_at_once=max(plan.prompts_per_step, len(eval_data.prompts) if eval_data else 0),
    )
    _check_context(source, work)
    plain_reason = config_obstacle(source.config, work.longest_sequence)
    footprint = estimate_footprint(
        source.config,
        source.parameters,
        work,
        hardware,
        reference=config.algorithm.kl_coef > 0,
        plain=bool(plain_reason),
    )
    same_device = earlier is not None and earlier["plan"]["device"] == str(hardware.device)
    saved = Budgets(**earlier["plan"]["budgets"]) if earlier and same_device else None
    budgets = fit_budgets(config, footprint, hardware, saved)

    notices = plan.notices() + _disk_notices(config, source, folder)
    if plain_reason:
        notices.append(plain_path_notice(plain_reason))
    if not source.stop_ids and not config.rollout.stop:
        notices.append("the model has no end-of-text token, so every reply runs to the limit. Set rollout.stop.")
    if saved and saved != budgets:
        notices.append("the memory budgets differ from this run's earlier ones, which changes only float rounding.")
    return Preflight(
        plan,
        source,
        train_data,
        eval_data,
        rewards,
        hardware,
        footprint,
        budgets,
        plain_reason,
        folder,
        checkpoint,
        notices,
    )


def plain_path_notice(reason: str) -> str:
    return f"this model takes the plain path, which is correct but shares no prompt and is slower: {reason}."


def _kept(data: Dataset, config: Config) -> str:
    dropped = data.rows - len(data.prompts)
    why = f" as longer than {config.data.max_prompt_tokens:,} tokens" if dropped else ""
    longest = count(data.longest, "token")
    return f"{count(len(data.prompts), 'row')} kept, {dropped:,} dropped{why}; the longest prompt has {longest}"


def _check_context(source: ModelSource, work: Workload) -> None:
    if source.context is not None and work.longest_sequence > source.context:
        room = source.context - work.longest_prompt
        cure = f"Set it to {room:,} or less, or lower" if room > 0 else "Lower it and"
        raise InputError(
            f"rollout.max_new_tokens is {work.max_new_tokens:,} and the longest prompt has {work.longest_prompt:,} "
            f"tokens, but the model has only {source.context:,} positions. {cure} data.max_prompt_tokens."
        )


def _disk_notices(config: Config, source: ModelSource, folder: RunFolder) -> list[str]:
    """A new checkpoint is written before an old one goes."""
    size = 12 * source.parameters
    needed = ((config.checkpoint.keep or 1) + 1) * size
    free = shutil.disk_usage(next(path for path in (folder.path, *folder.path.parents) if path.exists())).free
    if free >= needed:
        return []
    return [f"a checkpoint takes {gigabytes(size)}, and the disk has {gigabytes(free)} free: it may fill up."]
