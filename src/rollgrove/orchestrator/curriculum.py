"""The curriculum: it chooses each step's prompts by the pass rates of earlier steps. See docs/curriculum.md.

The `Plan` still says how many prompts a step draws, from which tasks, and with which seeds. The prompts of step
`s + 1 + rollout.max_staleness` are chosen when step `s` has been trained, and at no other time. So a step's prompts
don't depend on when its rollouts start, on which rollouts finish first, or on where the run ends.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.errors import InputError
from rollgrove.orchestrator.pass_rates import PassRateJudge
from rollgrove.plan.prompt_pool import PromptPool
from rollgrove.plan.training_plan import Plan, PromptDraw
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.runs.checkpoints import Checkpoint
from rollgrove.types import Group, Metrics

STATE_KEY = "curriculum"
"""The curriculum's entry in the training loop's state in a checkpoint."""
STATE_FORMAT = 1
METRIC_NAMES = ("unseen", "too_hard", "in_range", "solved", "revisits", "by_reward", "pass_rate")


@dataclass(frozen=True)
class _StepChoice:
    draws: list[PromptDraw]
    spares: dict[str | None, list[int]]
    """For each task, all the prompts that dynamic sampling may add to the step."""


class Curriculum:
    def __init__(
        self, plan: Plan, rewards: Mapping[str | None, Sequence[LoadedFunction]], checkpoint: Checkpoint | None
    ) -> None:
        """Begin a run, or go on from `checkpoint`. `rewards` has the reward functions of each task."""
        self._plan = plan
        self._pools = {
            task: PromptPool(plan.config, task, rows, plan.draws_before_start(task))
            for task, rows in plan.rows_by_task.items()
        }
        self._judges = {task: PassRateJudge(rewards[task]) for task in self._pools}
        self._upcoming: dict[int, _StepChoice] = {}
        """The steps whose prompts are chosen, and which are not yet trained."""

        if checkpoint and STATE_KEY in checkpoint.state:  # A branch may begin a curriculum that its parent lacked.
            self._restore(checkpoint)
        next_step = checkpoint.step + 1 if checkpoint else 1
        for step in range(next_step, next_step + plan.config.rollout.max_staleness + 1):
            self._choose(step)

    def prompt_draws(self, step: int) -> list[PromptDraw]:
        return self._upcoming[step].draws

    def choose_resamples(
        self, step: int, resamples: Sequence[PromptDraw], earlier_draws: Sequence[PromptDraw]
    ) -> list[PromptDraw]:
        """Return a round of dynamic sampling with the curriculum's prompts. The step has had `earlier_draws`."""
        num_used = Counter(draw.task for draw in earlier_draws if draw.resample)
        draws = []
        for draw in resamples:
            draws.append(draw._replace(prompt_index=self._upcoming[step].spares[draw.task][num_used[draw.task]]))
            num_used[draw.task] += 1
        return draws

    def finish_step(self, step: int, results: Sequence[tuple[PromptDraw, Group]]) -> Metrics:
        """Learn from all groups that a trained step has drawn, and choose a later step. Return the step's metrics."""
        tallies = {task: self._record(task, [pair for pair in results if pair[0].task == task]) for task in self._pools}
        del self._upcoming[step]
        self._choose(step + 1 + self._plan.config.rollout.max_staleness)

        metrics = _pool_metrics("curriculum/", tallies.values())
        for task in self._plan.config.tasks:
            metrics |= _pool_metrics(f"{task_metric_prefix(task.name)}curriculum/", [tallies[task.name]])
        return metrics

    def state(self) -> dict[str, Any]:
        """Return the state to store in the checkpoint of the last finished step."""
        entries = []
        for task, pool in self._pools.items():
            choices = self._upcoming.values()
            chosen = [draw.prompt_index for choice in choices for draw in choice.draws if draw.task == task]
            spares = [prompt_index for choice in choices for prompt_index in choice.spares.get(task, ())]
            reward_range = list(self._judges[task].reward_range)
            entries.append({"task": task, "reward_range": reward_range, **pool.state(chosen, spares)})
        return {STATE_KEY: {"format": STATE_FORMAT, "pools": entries}}

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state[STATE_KEY]
        if state["format"] > STATE_FORMAT:
            raise InputError(
                f"the curriculum in {checkpoint.path} has format {state['format']}, and this version of rollgrove "
                f"reads up to {STATE_FORMAT}. Upgrade rollgrove."
            )
        for entry in state["pools"]:
            self._pools[entry["task"]].restore(entry)
            self._judges[entry["task"]].reward_range = tuple(entry["reward_range"])

    def _choose(self, step: int) -> None:
        draws = [draw._replace(prompt_index=self._pools[draw.task].draw()) for draw in self._plan.prompt_draws(step)]
        spares = {
            task: self._pools[task].draw_spares(step, count * self._plan.config.algorithm.max_resamples)
            for task, count in Counter(draw.task for draw in draws).items()
        }
        self._upcoming[step] = _StepChoice(draws, spares)

    def _record(self, task: str | None, results: Sequence[tuple[PromptDraw, Group]]) -> Mapping[str, float]:
        """Update a task's pass rates. Return figures of its pool that can be summed over the tasks."""
        pool = self._pools[task]
        revisits = sum(pool.is_out_of_range(draw.prompt_index) for draw, _ in results)
        by_reward = 0
        for (draw, _), result in zip(results, self._judges[task].judge([group for _, group in results]), strict=True):
            if result.pass_rate is not None:
                pool.record(draw.prompt_index, result.pass_rate)
                by_reward += result.is_by_reward
        return {**pool.counts(), "revisits": revisits, "by_reward": by_reward, "rate_sum": pool.sum_of_pass_rates()}


def _pool_metrics(prefix: str, tallies: Iterable[Mapping[str, float]]) -> Metrics:
    totals: Counter[str] = Counter()
    for tally in tallies:
        totals.update(tally)
    rate_sum = totals.pop("rate_sum")
    num_seen = totals["too_hard"] + totals["in_range"] + totals["solved"]
    metrics = {**totals, "pass_rate": rate_sum / num_seen if num_seen else None}
    return {prefix + name: metrics[name] for name in METRIC_NAMES}
