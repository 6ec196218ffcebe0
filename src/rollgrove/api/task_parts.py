"""Building the parts of a run that each task has its own of: scorers, evaluators and the checks of its rewards."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import TypeVar

from rollgrove.config.tasks import about_task
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.orchestrator.constant_rewards import ConstantRewards
from rollgrove.orchestrator.evaluation import Evaluator, RunEvaluator
from rollgrove.orchestrator.sft import HeldOutLoss
from rollgrove.plan.training_plan import Plan
from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.task_inputs import naming_task
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import TtrlScorer
from rollgrove.types import RolloutFn

S = TypeVar("S", bound=Scorer)


@contextlib.asynccontextmanager
async def open_tasks(
    inputs: RunInputs, scorer_class: type[S], warn: Callable[[str], None]
) -> AsyncIterator[dict[str | None, S]]:
    """Start what the tasks need to run episodes and to score them. Yield each task's scorer.

    Each scorer has its own reward workers, so one task's slow rewards don't delay another's.
    """
    async with contextlib.AsyncExitStack() as stack:
        scorers: dict[str | None, S] = {}
        for task in inputs.tasks:
            with naming_task(task.name):
                scorers[task.name] = scorer_class(task.rewards, task.extractor, task.config.reward)
                await stack.enter_async_context(scorers[task.name])
                if task.episodes:
                    await stack.enter_async_context(task.episodes.open(partial(_warn_about_task, warn, task.name)))
        yield scorers


def _warn_about_task(warn: Callable[[str], None], name: str | None, message: str) -> None:
    warn(about_task(name, message))


def build_ttrl_scorers(inputs: RunInputs, scorers: Mapping[str | None, Scorer]) -> dict[str | None, TtrlScorer]:
    config = inputs.config
    if not config.ttrl:
        return {}
    return {task: TtrlScorer(scorer, config.rollout.samples_per_prompt, task) for task, scorer in scorers.items()}


def build_evaluator(
    inputs: RunInputs, scorers: Mapping[str | None, Scorer], rollout: RolloutFn, held_out_loss: HeldOutLoss | None
) -> RunEvaluator:
    tasks = [task for task in inputs.tasks if task.eval_datasets]
    evaluators = {task.name: Evaluator(task.config, task.eval_datasets, rollout, scorers[task.name]) for task in tasks}
    return RunEvaluator(evaluators, held_out_loss)


def build_reward_checks(inputs: RunInputs, detokenizer: Detokenizer) -> dict[str | None, ConstantRewards]:
    checks = {}
    for task in inputs.tasks:
        assert task.train_dataset is not None
        checks[task.name] = ConstantRewards(Plan(task.config, len(task.train_dataset)), task.rewards, detokenizer)
    return checks
