"""`rollgrove.train`: check the inputs, lock the run folder, build the components, and run the training loop.

The preflight checks are all checks that run before the weights load. Their result includes the `Plan`, which computes
every count of the run (steps, prompts per step, ...).
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.build import RunBuilder, open_ray_context
from rollgrove.api.local_model import device_context
from rollgrove.api.loop_parts import build_loop
from rollgrove.api.task_parts import open_tasks
from rollgrove.checkpoint.initial_weights import write_initial_weights
from rollgrove.checkpoint.open_checkpoint import OpenCheckpoint
from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.errors import InputError, RanksLost, RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.callbacks import FunctionCallback, MetricsCallback, TrainerCallback
from rollgrove.preflight.branch_source import check_unused
from rollgrove.preflight.checks import PreflightResult, run_preflight
from rollgrove.preflight.describe import describe_training, training_lines
from rollgrove.preflight.notices import source_run_notices
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, UserObjects, collect_user_objects
from rollgrove.rewards.scorer import Scorer
from rollgrove.runs.branching import start_branch, start_stage
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.stage import read_stage
from rollgrove.utils.logs import LogFile, log_phase, log_to_file
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import pluralize, print_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It can be used wherever the path of its folder can."""

    path: Path
    config: Config
    summary: dict[str, Any]
    """The content of summary.json."""
    metrics: list[dict[str, Any]]
    """The records of metrics.jsonl, one for each step."""

    @property
    def model_path(self) -> Path:
        return RunFolder(self.path).model

    @property
    def adapter_path(self) -> Path:
        """The folder of the LoRA adapter. It exists only in a run with `model.lora`."""
        return RunFolder(self.path).adapter

    @property
    def report_path(self) -> Path:
        return RunFolder(self.path).report

    @property
    def best_step(self) -> int | None:
        """The step that `checkpoint.keep_best` has selected, if any. `summary["best"]` has its value."""
        best = self.summary.get("best")
        return best["step"] if best else None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, steps={self.summary['steps']})"


def train(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    data: DataArgument | None = None,
    eval_data: DataArgument | None = None,
    reward: FunctionArgument | Sequence[FunctionArgument] | None = None,
    extractor: FunctionArgument | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    callback: MetricsCallback | None = None,
    branch_from: PathLike | None = None,
) -> Run:
    """Train a model, or resume the run in the config's `output` folder. This blocks until the run ends.

    Args:
        config: A YAML file, a run folder, the name of a recipe (a built-in config), a mapping or a Config.
        overrides: `key=value` strings, or a mapping from dotted keys to values, as for `load_config`.
        data: Replaces `data.train`.
        eval_data: Replaces `data.eval`.
        reward: Replaces `reward.functions`.
        extractor: Replaces `ttrl.extractor`, the function that finds a completion's final answer for majority voting.
        tools: Replaces `episode.tools`.
        environment: Replaces `episode.environment`.
        model: Replaces `model.path`. A model object is converted to fp32 and trained in place. With LoRA, it is not
            changed.
        tokenizer: Replaces the tokenizer that is saved with the model.
        callback: A function that gets each step's metrics. It stops the run by returning True.
        branch_from: A checkpoint of another run to go on from, as `RUN`, `RUN:STEP` or `RUN:best` (`--from`). If
            `algorithm.name` changes to or from `sft` or `distill`, only its weights carry over.

    Raises:
        InputError: The config, data, model or reward is wrong.
        RunError: The run started, but can't continue.
        Interrupted: A signal stopped the run.
    """
    datasets = {"data.train": data, "data.eval": eval_data}
    user_objects = collect_user_objects(model, tokenizer, datasets, reward, extractor, tools, environment)
    if callback is not None:
        user_objects.callback = FunctionCallback(callback)
    loaded_config = load_config({} if config is None else config, overrides, user_objects.overrides)
    user_objects.branch_from = branch_from
    user_objects.notices = source_run_notices(config, loaded_config, branch_from)
    return train_with_objects(loaded_config, user_objects)


def train_with_objects(config: Config, user_objects: UserObjects) -> Run:
    """Train with a loaded config and the Python objects that it refers to.

    The verl and TRL compatibility layers call this.
    """
    redactor = Redactor(config.flat())
    with redactor.hide_in_errors(), log_to_file(redactor) as log_file:
        logger.info("the run starts in process %d", os.getpid())
        with log_phase(logger, "preflight checks"):
            preflight = run_preflight(config, user_objects)
        print_text(describe_training(preflight) + "\n")
        return _train_in_folder(preflight, user_objects.callback, log_file)


def _train_in_folder(preflight: PreflightResult, callback: TrainerCallback, log_file: LogFile) -> Run:
    """Lock the run folder, start Ray if the run needs it, and train."""
    folder = preflight.folder
    config = preflight.plan.config.model_copy(update={"output": str(folder.path)})
    with (
        folder.locked(),
        device_context(preflight.inputs.hardware.device, preflight.budgets, in_process=not preflight.placement.on_ray),
        Console(preflight.plan.steps) as console,
    ):
        plan = preflight.as_json() | {"in_words": training_lines(preflight)}
        preflight = _prepare_folder(preflight, config, plan, console)
        if folder.has_run:  # In a new folder, `RunLogger.begin` opens the file.
            log_file.open(folder.logs)

        decode = preflight.inputs.model_source.tokenizer.decode
        run_logger = RunLogger(config, folder, console, log_file, decode, callback.how_to_resume)
        with run_logger.recording_failures(plan), open_ray_context(preflight, console) as ray_context:
            runtime = Runtime()
            builder = RunBuilder(preflight, ray_context, runtime, console, run_logger)
            runtime.run(_train_with_restarts(builder, config, callback))

        run_logger.print_summary()
        if preflight.checkpoint and preflight.checkpoint.step == preflight.plan.steps:
            console.note(
                "Nothing was trained, because this run had already finished. To continue it, raise train.steps or "
                "train.epochs. To start again, choose another output."
            )
    return Run(folder.path, config, run_logger.summary, folder.history())


def _prepare_folder(
    preflight: PreflightResult, config: Config, plan: Mapping[str, Any], console: Console
) -> PreflightResult:
    """Copy what a new branch or stage takes from its parent. Return `preflight`, with a branch's own checkpoint."""
    folder = preflight.folder
    # Another run may have used the folder between the preflight checks and the lock, so it is checked again.
    if preflight.new_branch:
        check_unused(folder)
        console.phase("copying the checkpoint")
        branch = preflight.new_branch
        return replace(preflight, checkpoint=start_branch(folder, config, plan, branch.source.run, branch.checkpoint))
    if preflight.new_stage:
        check_unused(folder)
        console.phase("copying the weights")
        with OpenCheckpoint(preflight.new_stage.checkpoint.path) as checkpoint:
            start_stage(folder, config, plan, partial(write_initial_weights, checkpoint))
    else:
        _check_is_unchanged(preflight, config)
    return preflight


def _check_is_unchanged(preflight: PreflightResult, config: Config) -> None:
    folder = preflight.folder
    folder.check(config, preflight.data_match.stored_fingerprint)
    if folder.latest_checkpoint() != preflight.checkpoint or read_stage(folder.read_run_info()) != preflight.stage:
        raise InputError(f"output is {folder.path}, which another run has just written to. Run the command again.")


async def _train_with_restarts(builder: RunBuilder, config: Config, callback: TrainerCallback) -> None:
    """Load the model and train. If a rank of the learner is lost, start new workers from the latest checkpoint."""
    inputs = builder.preflight.inputs
    max_restarts = config.cluster.max_restarts
    restart_reasons: list[str] = []
    async with builder.run_logger, open_tasks(inputs, Scorer) as scorers:
        builder.console.phase("loading the model")
        with log_phase(logger, "loading the model"):
            await builder.runtime.compute(builder.load)

        while True:
            try:
                return await _train_from_latest_checkpoint(builder, config, scorers, callback, restart_reasons)
            except RanksLost as error:
                # A job scheduler signals the workers too. If that is why they are gone, stop instead of restarting.
                builder.runtime.check_stop()
                if len(restart_reasons) == max_restarts:
                    raise RunError(
                        f"{error}. The learner has had {pluralize(len(restart_reasons), 'restart')}, all that "
                        "cluster.max_restarts allows. Remove the cause, and start the run again with "
                        f"output={config.output} to resume."
                    ) from None
                restart_reasons.append(str(error))
                logger.info("restarting the learner (restart %d of at most %d)", len(restart_reasons), max_restarts)
                builder.console.phase("restarting the learner")


async def _train_from_latest_checkpoint(
    builder: RunBuilder,
    config: Config,
    scorers: Mapping[str | None, Scorer],
    callback: TrainerCallback,
    restart_reasons: Sequence[str],
) -> None:
    """Start the sampler and the learner, restore the latest checkpoint if there is one, and run the training loop."""
    preflight = builder.preflight
    runtime = builder.runtime
    checkpoint = preflight.folder.latest_checkpoint()
    async with builder.open_components() as (sampler, learner):
        if checkpoint:
            with log_phase(logger, f"restoring the checkpoint of step {checkpoint.step}"):
                await runtime.unless_stopped(learner.restore(checkpoint.path))
        loop = build_loop(builder, config, sampler, learner, scorers, checkpoint, callback)

        runtime.defer_signals()
        _record_start(builder, checkpoint, restart_reasons)
        await callback.on_train_begin(checkpoint.step if checkpoint else 0, learner)
        await loop.run(checkpoint)


def _record_start(builder: RunBuilder, checkpoint: Checkpoint | None, restart_reasons: Sequence[str]) -> None:
    """Write the run's description into its folder. Warn about unexpectedly unused optimizations, and a restart."""
    preflight = builder.preflight
    # The stored key "in_words" has the lines that `rollgrove plan` prints.
    plan = preflight.as_json() | builder.capabilities.as_json() | {"in_words": training_lines(preflight)}
    builder.run_logger.begin(plan, checkpoint)
    builder.save_model_description(is_resumed=checkpoint is not None)

    for warning in preflight.folder.damage_warnings:
        builder.run_logger.warn_now("damage", warning)
    for warning in builder.load_warnings:
        builder.run_logger.warn_now("fallback", warning)
    if restart_reasons:
        start = f"the checkpoint of step {checkpoint.step}" if checkpoint else "the beginning"
        max_restarts = preflight.plan.config.cluster.max_restarts
        builder.run_logger.worker_lost(
            f"{restart_reasons[-1]}. The run goes on from {start} "
            f"(restart {len(restart_reasons)} of at most {max_restarts})."
        )
