"""`rollgrove.train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.build import Assembler, site_for
from rollgrove.api.local_model import computing
from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.errors import InputError, RanksLost, RunError
from rollgrove.monitor.console import Console
from rollgrove.monitor.run_logger import Journal
from rollgrove.orchestrator.callbacks import Callback, CallingBack, Observer
from rollgrove.orchestrator.checkpoint_manager import Saver
from rollgrove.orchestrator.evaluation import Evaluator
from rollgrove.orchestrator.health import Health
from rollgrove.orchestrator.loop import Loop
from rollgrove.orchestrator.rollout_scheduler import Pipeline
from rollgrove.preflight.checks import Preflight, preflight
from rollgrove.preflight.describe import describe_training, training_lines
from rollgrove.preflight.user_objects import Data, Entry, Given, PathLike, collect
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import Voter
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import count, say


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
    data: Data | None = None,
    eval_data: Data | None = None,
    reward: Entry | Sequence[Entry] | None = None,
    extractor: Entry | None = None,
    tools: Sequence[Entry] | None = None,
    environment: Entry | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    callback: Callback | None = None,
) -> Run:
    """Train, or resume the run in the config's `output`.

    `config` is a path, a recipe's name, a mapping or a Config, and `overrides` are as for `load_config`. The keywords
    replace `data.train`, `data.eval`, `reward.functions`, `ttrl.extractor`, `episode.tools`, `episode.environment` and
    `model.path`. A model object is converted to fp32 and trained in place, except under LoRA, which leaves it alone.
    `callback` gets each step's metrics, and stops the run by returning True.
    Raises InputError, RunError or Interrupted.
    """
    given = collect(
        model, tokenizer, {"data.train": data, "data.eval": eval_data}, reward, extractor, tools, environment
    )
    if callback is not None:
        given.observer = CallingBack(callback)
    return train_given(load_config({} if config is None else config, overrides, given.overrides), given)


def train_given(config: Config, given: Given) -> Run:
    with Redactor(config.flat()).in_errors():
        return _carry_out(preflight(config, given), given.observer)


def _carry_out(checked: Preflight, observer: Observer) -> Run:
    say(describe_training(checked) + "\n")
    folder, runtime = checked.folder, Runtime()
    resolved = checked.plan.config.model_copy(update={"output": str(folder.path)})
    device = checked.inputs.hardware.device
    here = not checked.placement.on_ray
    with folder.held(), computing(device, checked.budgets, here=here), Console(checked.plan.steps) as console:
        # Another run may have used the folder between the plan and the lock.
        folder.check(resolved, checked.data.fingerprint)
        if folder.latest_checkpoint() != checked.checkpoint:
            raise InputError(f"output is {folder.path}, which another run has just written to. Run the command again.")
        with site_for(checked, console) as site:
            journal = Journal(resolved, folder, console)
            runtime.run(_train(Assembler(checked, site, runtime, console, journal), resolved, observer))
        journal.show_result()
        if checked.checkpoint and checked.checkpoint.step == checked.plan.steps:
            console.note("Nothing was trained now. To go on, lengthen the run; to start again, choose another output.")
    return Run(folder.path, resolved, journal.summary, folder.history())


async def _train(assembler: Assembler, config: Config, observer: Observer) -> None:
    """When a rank of the learner is lost, the run resumes from its checkpoint, as a new command would."""
    inputs, losses = assembler.checked.inputs, list[str]()
    async with assembler.journal, Scorer(inputs.rewards, inputs.extractor, config.reward) as scorer:
        assembler.console.phase("loading the model")
        await assembler.runtime.compute(assembler.load)
        while True:
            try:
                return await _attempt(assembler, config, scorer, observer, losses)
            except RanksLost as error:
                assembler.runtime.check_stop()  # a scheduler signals the workers too
                if len(losses) == config.cluster.max_restarts:
                    raise RunError(
                        f"{error}. The learner has had {count(len(losses), 'restart')}, all that cluster.max_restarts "
                        "allows. Remove the cause, and run the same command to resume."
                    ) from None
                losses.append(str(error))
                assembler.console.phase("restarting the learner")


async def _attempt(
    assembler: Assembler, config: Config, scorer: Scorer, observer: Observer, losses: Sequence[str]
) -> None:
    checked, runtime = assembler.checked, assembler.runtime
    folder, checkpoint = checked.folder, checked.folder.latest_checkpoint()
    async with assembler.parts() as (sampler, learner):
        voter = Voter(scorer, config.rollout.samples_per_prompt) if config.ttrl else None
        if checkpoint:
            await runtime.unless_stopped(learner.restore(checkpoint.path))
            if voter:
                voter.restore(checkpoint.state)
        runtime.defer_signals()
        plan = checked.as_json() | assembler.route.as_json() | {"in_words": training_lines(checked)}
        assembler.journal.begin(plan, checkpoint)
        for fallback in assembler.unplanned_fallbacks:
            assembler.journal.warn_now("fallback", fallback)
        if losses:
            start = f"the checkpoint of step {checkpoint.step}" if checkpoint else "the beginning"
            limit = config.cluster.max_restarts
            assembler.journal.worker_lost(
                f"{losses[-1]}. The run goes on from {start} (restart {len(losses)} of at most {limit})."
            )
        pipeline = Pipeline(checked.plan, checked.data, sampler, checked.inputs.episodes, scorer, voter)
        await observer.begins(checkpoint.step if checkpoint else 0, learner)
        loop = Loop(
            plan=checked.plan,
            pipeline=pipeline,
            sampler=sampler,
            learner=learner,
            evaluator=Evaluator(config, checked.inputs.held_out, pipeline.play, scorer),
            health=Health(config, checked.inputs.hardware.precision),
            journal=assembler.journal,
            saver=Saver(learner, pipeline.state, config, folder, assembler.console, observer),
            console=assembler.console,
            runtime=runtime,
            observer=observer,
        )
        await loop.run(checkpoint)
