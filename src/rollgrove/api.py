"""From a config to parts to the loop. This is the one place that picks back ends."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import FROM_PYTHON, Config, ConfigSource, load_config
from rollgrove.errors import InputError, RunError
from rollgrove.health import Health
from rollgrove.learner.local import LocalLearner
from rollgrove.loop import Loop
from rollgrove.model.hardware import keeping_freed_memory
from rollgrove.model.probe import choose_policy
from rollgrove.preflight import Given, Preflight, plain_path_notice, preflight
from rollgrove.rewards.functions import function_name
from rollgrove.rewards.scorer import Scorer
from rollgrove.rollout.jobs import Vocabulary
from rollgrove.rollout.sampler import BuiltinSampler
from rollgrove.runs.console import Console, say
from rollgrove.runtime import Runtime
from rollgrove.text import first_line

Rows = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Reward = Callable[..., Any] | str | Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    config: Config
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, steps={self.summary['steps']})"


def train(
    config: ConfigSource | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    model: PreTrainedModel | str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Run:
    """Train, or resume the run in the config's `output`.

    `config` is a path, a recipe's name, a mapping or a Config, and `overrides` are as for `load_config`. The keywords
    replace `data.train`, `data.eval`, `reward.functions` and `model.path`. A model object is converted to fp32 and
    trained in place. Raises InputError, RunError or Interrupted.
    """
    changes, given = _objects(data, eval_data, reward, model, tokenizer)
    checked = preflight(load_config({} if config is None else config, overrides, changes), given)
    say(checked.describe() + "\n")
    folder, runtime = checked.folder, Runtime()
    resolved = checked.plan.config.model_copy(update={"output": str(folder.path.absolute())})
    with (
        folder.held(),
        keeping_freed_memory(checked.hardware.device),
        torch.inference_mode(False),  # whatever the caller has turned on
        Console(checked.plan.steps) as console,
    ):
        try:
            summary = runtime.run(_train(checked, resolved, runtime, console))
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{checked.hardware.device} ran out of memory. Lower train.micro_batch_tokens (now "
                f"{checked.budgets.micro_batch_tokens:,}) or rollout.cache_tokens ({checked.budgets.cache_tokens:,}), "
                f"or set train.activation_checkpointing=true, and resume. ({first_line(error)})"
            ) from error
    return Run(folder.path, resolved, summary, folder.history())


async def _train(checked: Preflight, config: Config, runtime: Runtime, console: Console) -> dict[str, Any]:
    folder, checkpoint = checked.folder, checked.checkpoint
    # Another run may have used the folder between the plan and the lock.
    folder.check(config, checked.train_data.fingerprint)
    if folder.latest_checkpoint() != checkpoint:
        raise InputError(f"output is {folder.path}, which another run has just written to. Run the command again.")
    async with Scorer(checked.rewards, config.reward) as scorer:
        console.phase("loading the model")
        sampler, learner = await runtime.compute(_local_parts, checked, runtime, console)
        if checkpoint:
            await learner.restore(checkpoint.path)
        folder.begin(config, {"data_fingerprint": checked.train_data.fingerprint, "plan": checked.record()}, checkpoint)
        loop = Loop(
            plan=checked.plan,
            prompts=checked.train_data.prompts,
            eval_prompts=checked.eval_data.prompts if checked.eval_data else (),
            sampler=sampler,
            scorer=scorer,
            learner=learner,
            health=Health(config, checked.hardware.precision),
            folder=folder,
            console=console,
            runtime=runtime,
        )
        return await loop.run(checkpoint)


def _local_parts(checked: Preflight, runtime: Runtime, console: Console) -> tuple[BuiltinSampler, LocalLearner]:
    source, work = checked.source, checked.footprint.workload
    model = source.load(checked.hardware.device)
    policy, plain_reason = choose_policy(model, checked.hardware.dtype, work.longest_sequence)
    if plain_reason and not checked.plain_reason:
        console.note(f"notice  {plain_path_notice(plain_reason)}")
    sampler = BuiltinSampler(policy, Vocabulary(source.tokenizer, source.stop_ids), checked.budgets, work, runtime)
    return sampler, LocalLearner(source, model, policy, checked.plan.config, checked.budgets, runtime)


def _objects(
    data: Rows | None,
    eval_data: Rows | None,
    reward: Reward | Sequence[Reward] | None,
    model: PreTrainedModel | str | os.PathLike[str] | None,
    tokenizer: PreTrainedTokenizerBase | None,
) -> tuple[dict[str, Any], Given]:
    """Overrides that record the keywords in the config, and the objects behind them."""
    changes: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    for key, value in (("model.path", model), ("data.train", data), ("data.eval", eval_data)):
        if isinstance(value, str | os.PathLike):
            changes[key] = value
        elif value is not None:
            changes[key], objects[key] = FROM_PYTHON, value

    functions: dict[str, Callable[..., Any]] = {}

    def named(entry: Any) -> Any:
        if isinstance(entry, Mapping) and "function" in entry:
            return {**entry, "function": named(entry["function"])}
        if not callable(entry):
            return entry
        spec = f"{FROM_PYTHON}:{function_name(entry)}"
        spec += f"_{len(functions) + 1}" if spec in functions else ""
        functions[spec] = entry
        return spec

    if reward is not None:
        changes["reward.functions"] = [
            named(entry) for entry in (reward if isinstance(reward, list | tuple) else [reward])
        ]
    return changes, Given(objects.pop("model.path", None), tokenizer, objects, functions)
