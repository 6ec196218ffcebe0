"""`rollgrove.evaluate`: score a model, a checkpoint or the result of a run, on one device."""

import logging
import os
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.local_model import device_context, load_sampler
from rollgrove.api.task_parts import build_evaluator, open_tasks
from rollgrove.config import Config, ConfigSource, Overrides
from rollgrove.config.load import load_for_evaluation
from rollgrove.config.tasks import about_task
from rollgrove.episodes.setup import run_episodes
from rollgrove.learner.inference import PolicyColumns
from rollgrove.monitor.console import Console
from rollgrove.monitor.score_table import describe_scores
from rollgrove.orchestrator.by_task import groups_by_task
from rollgrove.orchestrator.correctness import Correctness, judge_correctness
from rollgrove.orchestrator.sft import HeldOutLoss
from rollgrove.preflight.describe import describe_evaluation
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.host_memory import check_evaluation_host_memory
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.notices import repeated_row_notices
from rollgrove.preflight.user_code import describe_user_code
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, UserObjects, collect_user_objects
from rollgrove.rewards.scorer import Scorer
from rollgrove.runs.evaluations import (
    TrainedWeights,
    evaluation_folder,
    find_trained_weights,
    select_weights,
    without_untrained_adapter,
    write_evaluation,
)
from rollgrove.runs.prompt_scores import PROMPT_SCORES_FILE, PromptScores, write_prompt_scores
from rollgrove.types import GenerationRequest, Group, Metrics, Prompt, Trajectory
from rollgrove.utils.logs import hide_secrets_in_logs, log_phase
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    path: Path
    """The folder with the scores and all samples."""
    scores: dict[str, Any]
    """The metrics that training logs under `eval/`, without that prefix."""


def evaluate(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    data: DataArgument | None = None,
    reward: FunctionArgument | Sequence[FunctionArgument] | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    agent: FunctionArgument | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Evaluation:
    """Evaluate a model on `data.eval`, in the same way as training does.

    The arguments are those of `train`, except that `data` replaces `data.eval`. If `config` is a run folder or a Run,
    the model is that run's result, or its latest checkpoint if the run is unfinished. `config` can also be `RUN:STEP`,
    `RUN:best`, or the folder of a checkpoint or of a model.
    """
    user_objects = collect_user_objects(model, tokenizer, {"data.eval": data}, reward, None, tools, environment, agent)
    return evaluate_with_objects(config, overrides, user_objects)


def evaluate_with_objects(config: ConfigSource | None, overrides: Overrides, user_objects: UserObjects) -> Evaluation:
    """Evaluate with Python objects that have already been collected. The TRL compatibility layer calls this."""
    target = _resolve_target(config, overrides, user_objects)
    redactor = Redactor(target.config.flat())
    with hide_secrets_in_logs(redactor):
        metrics, groups, correctness, prompt_scores = _run_evaluation(target, user_objects, redactor)

    scores = {key.removeprefix("eval/"): value for key, value in metrics.items()}
    step = target.trained_weights.step if target.trained_weights else None
    if prompt_scores.rows:  # There are none without rewards.
        write_prompt_scores(target.output / PROMPT_SCORES_FILE, prompt_scores)
    write_evaluation(target.output, target.config, step, scores, groups)
    deciders = [f"{name} in {task}" if task else name for task, each in correctness.items() for name in each.deciders]
    doubts = [about_task(task, doubt) for task, each in correctness.items() for doubt in each.doubts]
    print_text(describe_scores(scores, deciders, doubts))
    return Evaluation(target.output, scores)


@dataclass(frozen=True)
class _EvaluationTarget:
    """The weights to evaluate, the settings to use, and the folder for the results."""

    config: Config
    trained_weights: TrainedWeights | None
    """The weights from a run folder. None if the model is just `model.path`."""
    output: Path
    notices: list[str]


def _resolve_target(source: ConfigSource | None, overrides: Overrides, user_objects: UserObjects) -> _EvaluationTarget:
    """Work out what to evaluate. `source` is a config, or the folder of a run, a checkpoint or a model."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    trained = find_trained_weights(source)
    run_path = trained.run.path if trained else None
    if run_path:
        source = run_path
    elif path and os.path.isfile(path / "config.json"):  # noqa: PTH113 (unlike Path.is_file, it never raises)
        source = {"model": {"path": source}}
    elif source is None:
        source = {}
    config, changed_keys, notices = load_for_evaluation(source, overrides, user_objects.overrides)

    trained, config, weight_notices = select_weights(trained, config, changed_keys, "eval")
    notices += weight_notices

    ignored_keys = config.changed("train.workers", "rollout.workers", "rollout.engine", "cluster.address")
    if ignored_keys:
        notices.append(f"{ignored_keys}: no effect here. This command uses one device, and the built-in sampler.")

    config = without_untrained_adapter(config, trained)
    output = evaluation_folder(run_path, config.output if "output" in changed_keys else None)
    return _EvaluationTarget(config, trained, output, notices)


def _run_evaluation(
    target: _EvaluationTarget, user_objects: UserObjects, redactor: Redactor
) -> tuple[Metrics, list[Group], dict[str | None, Correctness], PromptScores]:
    """Check the inputs, print a summary, load the model, and sample and score the eval sets."""
    config = target.config
    with log_phase(logger, "preflight checks"):
        run = target.trained_weights.run.path if target.trained_weights else None
        inputs = load_inputs(config, user_objects, training=False, run=run)
        user_code = describe_user_code(inputs, user_objects.functions)
        host_memory = check_evaluation_host_memory(config, sum(map(len, inputs.eval_datasets)))
        memory = inputs.estimate_memory(0, 0)
        budgets = fit_budgets(config, memory, inputs.hardware)
        notices = target.notices + repeated_row_notices(inputs) + host_memory.notices()
    print_text(describe_evaluation(inputs, memory, budgets, target.output, notices) + "\n")
    runtime = Runtime()

    async def sample_and_score(console: Console) -> tuple[Metrics, list[Group], PromptScores]:
        async with open_tasks(inputs, Scorer, console.warn) as scorers:
            sampler, _ = await load_sampler(inputs, memory, budgets, target.trained_weights, runtime, console)
            console.phase("evaluating", count_tokens=lambda: sampler.tokens_generated)

            def rollout(prompt: Prompt, request: GenerationRequest) -> Awaitable[list[Trajectory]]:
                return run_episodes(sampler.generate, inputs.episodes_by_task.get(prompt.task), prompt, request)

            held_out_loss = None
            if config.is_sft:
                columns = PolicyColumns(sampler.policy, budgets.micro_batch_tokens, runtime)
                held_out_loss = HeldOutLoss(columns, runtime.compute)
            evaluator = build_evaluator(inputs, scorers, rollout, held_out_loss)
            with log_phase(logger, "evaluation"):
                metrics, groups = await evaluator.run()
            await user_objects.callback.on_evaluate(metrics, groups)
            return metrics, groups, evaluator.prompt_scores(groups, user_code.as_json())

    with redactor.hide_in_errors(), device_context(inputs.hardware.device, budgets), Console(total_steps=0) as console:
        metrics, groups, prompt_scores = runtime.run(sample_and_score(console))
    rewards = {task.name: task.rewards for task in inputs.tasks}
    correctness = {task: judge_correctness(rewards[task], each) for task, each in groups_by_task(groups).items()}
    return metrics, groups, correctness, prompt_scores
