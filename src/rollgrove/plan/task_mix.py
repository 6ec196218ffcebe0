"""Which row of which task each prompt draw gets, in a run with `tasks`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollgrove.config import Config
from rollgrove.plan.epochs import BranchPoint, Passes
from rollgrove.plan.shares import Shares


def task_rows(config: Config, task_sizes: Sequence[int]) -> dict[str, range]:
    """Return the indices of each task's prompts. The training prompts are the tasks' rows, in the config's order."""
    ends = itertools.accumulate(task_sizes)
    return {task.name: range(end - size, end) for task, size, end in zip(config.tasks, task_sizes, ends, strict=True)}


class TaskMix:
    """The prompts of a mix. Draws are counted from the run's own first draw, which is 0 in a branch too.

    Each task goes through its rows in passes of its own, which have nothing to do with the epochs of the run.
    """

    def __init__(self, config: Config, task_sizes: Sequence[int], start: BranchPoint) -> None:
        self._passes = {name: Passes(config, name, rows) for name, rows in task_rows(config, task_sizes).items()}
        self._start = start
        self._shares = Shares(task.weight for task in config.tasks)
        self._counts_at_start = self._shares.counts_after(start.mix_position)

    def draws_by_task(self, num_draws: int) -> dict[str, int]:
        """Return how many of the first `num_draws` draws each task gets."""
        counts = self._shares.counts_after(self._start.mix_position + num_draws)
        triples = zip(self._passes, counts, self._counts_at_start, strict=True)
        return {name: count - at_start for name, count, at_start in triples}

    def prompts_of(self, first: int, num_draws: int) -> list[tuple[str, int]]:
        """Return the task and the prompt index of `num_draws` draws, beginning with the draw `first`."""
        names = list(self._passes)
        counts = self.draws_by_task(first)
        prompts = []
        for task_index in self._shares.tasks_of(self._start.mix_position + first, num_draws):
            name = names[task_index]
            prompts.append((name, self._passes[name].prompt_at(self._start.task_draws.get(name, 0) + counts[name])))
            counts[name] += 1
        return prompts


def continue_mix(
    start: BranchPoint, config: Config, parent_start: BranchPoint, parent_weights: Mapping[str, float], num_draws: int
) -> BranchPoint:
    """Return `start` with the place in the mix that a parent has reached after `num_draws` draws of its own.

    Each task goes on with its next row. With new weights, the shares count from the branch's first draw: no task
    catches up on the draws that it would have had in the parent.
    """
    shares = Shares(parent_weights.values())
    mix_position = parent_start.mix_position + num_draws
    counts = zip(shares.counts_after(parent_start.mix_position), shares.counts_after(mix_position), strict=True)
    task_draws = {
        name: parent_start.task_draws.get(name, 0) + after - before
        for name, (before, after) in zip(parent_weights, counts, strict=True)
    }
    has_same_tasks = [task.name for task in config.tasks] == list(parent_weights)
    has_same_shares = has_same_tasks and Shares(task.weight for task in config.tasks).parts == shares.parts
    return replace(start, task_draws=task_draws, mix_position=mix_position if has_same_shares else 0)
