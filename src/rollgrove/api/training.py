"""`rollgrove.train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.build import RunBuilder, open_ray_context
from rollgrove.api.local_model import device_context
from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.errors import InputError, RanksLost, RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import RunLogger
from rollgrove.orchestrator.callbacks import FunctionCallback, MetricsCallback, TrainerCallback
from rollgrove.orchestrator.checkpoint_manager import CheckpointManager
from rollgrove.orchestrator.evaluation import Evaluator
from rollgrove.orchestrator.group_trainer import GroupTrainer
from rollgrove.orchestrator.health import HealthMonitor
from rollgrove.orchestrator.loop import TrainingLoop
from rollgrove.orchestrator.rollout_scheduler import RolloutScheduler
from rollgrove.preflight.checks import PreflightResult, run_preflight
from rollgrove.preflight.describe import describe_training, training_lines
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, UserObjects, collect_user_objects
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import pluralize, print_text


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
        return RunFolder(self.path).model

    @property
    def adapter_path(self) -> Path:
        """Where a run with `model.lora` has its adapter."""
        return RunFolder(self.path).adapter

    @property
    def report_path(self) -> Path:
        return RunFolder(self.path).report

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
) -> Run:
    """Train, or resume the run in the config's `output`.

    `config` is a path, a recipe's name, a mapping or a Config, and `overrides` are as for `load_config`. The keywords
    replace `data.train`, `data.eval`, `reward.functions`, `ttrl.extractor`, `episode.tools`, `episode.environment` and
    `model.path`. A model object is converted to fp32 and trained in place, except under LoRA, which leaves it alone.
    `callback` gets each step's metrics, and stops the run by returning True.
    Raises InputError, RunError or Interrupted.
    """
    user_objects = collect_user_objects(
        model, tokenizer, {"data.train": data, "data.eval": eval_data}, reward, extractor, tools, environment
    )
    if callback is not None:
        user_objects.callback = FunctionCallback(callback)
    return train_with_objects(
        load_config({} if config is None else config, overrides, user_objects.overrides), user_objects
    )


def train_with_objects(config: Config, user_objects: UserObjects) -> Run:
    with Redactor(config.flat()).in_errors():
        return _run_training(run_preflight(config, user_objects), user_objects.callback)


def _run_training(preflight: PreflightResult, callback: TrainerCallback) -> Run:
    print_text(describe_training(preflight) + "\n")
    folder, runtime = preflight.folder, Runtime()
    resolved = preflight.plan.config.model_copy(update={"output": str(folder.path)})
    device = preflight.inputs.hardware.device
    here = not preflight.placement.on_ray
    with (
        folder.locked(),
        device_context(device, preflight.budgets, here=here),
        Console(preflight.plan.steps) as console,
    ):
        # Another run may have used the folder between the plan and the lock.
        folder.check(resolved, preflight.train_dataset.fingerprint)
        if folder.latest_checkpoint() != preflight.checkpoint:
            raise InputError(f"output is {folder.path}, which another run has just written to. Run the command again.")
        with open_ray_context(preflight, console) as ray_context:
            run_logger = RunLogger(resolved, folder, console)
            runtime.run(_train(RunBuilder(preflight, ray_context, runtime, console, run_logger), resolved, callback))
        run_logger.show_result()
        if preflight.checkpoint and preflight.checkpoint.step == preflight.plan.steps:
            console.note("Nothing was trained now. To go on, lengthen the run; to start again, choose another output.")
    return Run(folder.path, resolved, run_logger.summary, folder.history())


async def _train(builder: RunBuilder, config: Config, callback: TrainerCallback) -> None:
    """When a rank of the learner is lost, the run resumes from its checkpoint, as a new command would."""
    inputs, losses = builder.preflight.inputs, list[str]()
    async with builder.run_logger, Scorer(inputs.rewards, inputs.extractor, config.reward) as scorer:
        builder.console.phase("loading the model")
        await builder.runtime.compute(builder.load)
        while True:
            try:
                return await _attempt(builder, config, scorer, callback, losses)
            except RanksLost as error:
                builder.runtime.check_stop()  # a scheduler signals the workers too
                if len(losses) == config.cluster.max_restarts:
                    raise RunError(
                        f"{error}. The learner has had {pluralize(len(losses), 'restart')}, all that cluster.max_restarts "
                        "allows. Remove the cause, and run the same command to resume."
                    ) from None
                losses.append(str(error))
                builder.console.phase("restarting the learner")


async def _attempt(
    builder: RunBuilder, config: Config, scorer: Scorer, callback: TrainerCallback, losses: Sequence[str]
) -> None:
    preflight, runtime = builder.preflight, builder.runtime
    folder, checkpoint = preflight.folder, preflight.folder.latest_checkpoint()
    async with builder.open_components() as (sampler, learner):
        ttrl_scorer = TtrlScorer(scorer, config.rollout.samples_per_prompt) if config.ttrl else None
        if checkpoint:
            await runtime.unless_stopped(learner.restore(checkpoint.path))
            if ttrl_scorer:
                ttrl_scorer.restore(checkpoint.state)
        runtime.defer_signals()
        plan = preflight.as_json() | builder.capabilities.as_json() | {"in_words": training_lines(preflight)}
        builder.run_logger.begin(plan, checkpoint)
        for fallback in builder.unplanned_fallbacks:
            builder.run_logger.warn_now("fallback", fallback)
        if losses:
            start = f"the checkpoint of step {checkpoint.step}" if checkpoint else "the beginning"
            limit = config.cluster.max_restarts
            builder.run_logger.worker_lost(
                f"{losses[-1]}. The run goes on from {start} (restart {len(losses)} of at most {limit})."
            )
        rollout_scheduler = RolloutScheduler(
            preflight.plan, preflight.train_dataset, sampler, preflight.inputs.episodes, scorer, ttrl_scorer
        )
        await callback.on_train_begin(checkpoint.step if checkpoint else 0, learner)
        loop = TrainingLoop(
            plan=preflight.plan,
            rollout_scheduler=rollout_scheduler,
            sampler=sampler,
            trainer=GroupTrainer(learner, preflight.algorithm, runtime.compute),
            evaluator=Evaluator(config, preflight.inputs.eval_datasets, rollout_scheduler.generate_episodes, scorer),
            health=HealthMonitor(config, preflight.inputs.hardware.precision),
            run_logger=builder.run_logger,
            checkpoint_manager=CheckpointManager(
                learner, rollout_scheduler.state, config, folder, builder.console, callback
            ),
            console=builder.console,
            runtime=runtime,
            callback=callback,
        )
        await loop.run(checkpoint)
