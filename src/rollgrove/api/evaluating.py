"""`rollgrove.evaluate`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.local_model import build_sampler_context, device_context, load_model
from rollgrove.checkpoint.state import read_weights_into
from rollgrove.config import ConfigSource, Overrides, load_config
from rollgrove.config.load import load_for_evaluation
from rollgrove.episodes.runner import run_episodes
from rollgrove.errors import InputError
from rollgrove.monitor.console import Console
from rollgrove.orchestrator.evaluation import Evaluator
from rollgrove.preflight.describe import describe_evaluation, describe_scores
from rollgrove.preflight.fit_budgets import fit_budgets
from rollgrove.preflight.inputs import load_inputs
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, UserObjects, collect_user_objects
from rollgrove.rewards.scorer import Scorer
from rollgrove.rollout.builtin.sampler import BuiltinSampler
from rollgrove.runs.evaluations import config_for, evaluation_folder, find_trained_weights, write_evaluation
from rollgrove.runs.folder import RunFolder
from rollgrove.types import Group, Metrics
from rollgrove.utils.redaction import Redactor
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import print_text


@dataclass(frozen=True)
class Evaluation:
    path: Path
    """The folder with the scores and all samples."""
    scores: dict[str, Any]
    """What training logs under `eval/`, without that prefix."""


def evaluate(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    data: DataArgument | None = None,
    reward: FunctionArgument | Sequence[FunctionArgument] | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Evaluation:
    """Score a model on `data.eval`, as training does.

    The arguments are those of `train`, except that `data` replaces `data.eval`. For a run folder or a Run, the model
    is the run's result, or its latest checkpoint if it is unfinished. A checkpoint's folder can be named too.
    """
    user_objects = collect_user_objects(model, tokenizer, {"data.eval": data}, reward, None, tools, environment)
    return evaluate_with_objects(config, overrides, user_objects)


def evaluate_with_objects(config: ConfigSource | None, overrides: Overrides, user_objects: UserObjects) -> Evaluation:
    path = Path(config) if isinstance(config, str | os.PathLike) else None
    trained = find_trained_weights(path) if path else None
    run = trained.run.path if trained else None
    source = run or ({} if config is None else config)
    if path and not run and os.path.isfile(path / "config.json"):  # noqa: PTH113 (it never raises)
        source = {"model": {"path": config}}
    resolved, changed, notices = load_for_evaluation(source, overrides, user_objects.overrides)
    if "model.path" in changed:
        if trained and trained.is_chosen:
            raise InputError(f"{path} is a checkpoint, and another model is given too. Score one of them.")
        trained = None
    elif trained:
        resolved = config_for(trained, resolved)
        if trained.checkpoint and not trained.is_chosen:
            notices.append(f"the run is unfinished, so this is its checkpoint of step {trained.step}.")
    elif resolved.output and RunFolder(Path(resolved.output)).has_run:
        notices.append(f"this is the model before training. For the trained one: rollgrove eval {resolved.output}")
    checkpoint = trained.checkpoint if trained else None
    if keys := resolved.changed("train.workers", "rollout.workers", "rollout.engine", "cluster.address"):
        notices.append(f"{keys}: no effect here. This command uses one device, and the built-in sampler.")
    if (lora := resolved.model.lora) and not (checkpoint or lora.adapter or lora.quantize):
        resolved = load_config(resolved, {"model.lora": None})  # a new adapter changes nothing
    output = evaluation_folder(run, resolved.output if "output" in changed else None)

    inputs = load_inputs(resolved, user_objects, training=False)
    memory = inputs.estimate_memory(0, 0)
    budgets, runtime = fit_budgets(resolved, memory, inputs.hardware), Runtime()
    print_text(describe_evaluation(inputs, memory, budgets, output, notices) + "\n")

    async def main(console: Console) -> tuple[Metrics, list[Group]]:
        async with Scorer(inputs.rewards, inputs.extractor, resolved.reward) as scorer:
            console.phase("loading the model")
            start, fallbacks = await runtime.compute(load_model, inputs, memory, console, here=True)
            for fallback in fallbacks:
                console.warn(fallback)
            policy = start.capabilities.policy(start.model, inputs.hardware.dtype)
            sampler = BuiltinSampler(
                policy, build_sampler_context(inputs, memory, budgets, console.warn), runtime.compute
            )
            if checkpoint:
                await runtime.compute(read_weights_into, checkpoint.path, start.model)
            console.phase("evaluating", tokens=lambda: sampler.tokens_generated)
            player = partial(run_episodes, sampler.generate, inputs.episodes)
            metrics, groups = await Evaluator(resolved, inputs.eval_datasets, player, scorer).run()
            await user_objects.callback.on_evaluate(metrics, groups)
            return metrics, groups

    with Redactor(resolved.flat()).in_errors(), device_context(inputs.hardware.device, budgets), Console(0) as console:
        metrics, groups = runtime.run(main(console))
    scores = {key.removeprefix("eval/"): value for key, value in metrics.items()}
    write_evaluation(output, resolved, trained.step if trained else None, scores, groups)
    print_text(describe_scores(scores))
    return Evaluation(output, scores)
