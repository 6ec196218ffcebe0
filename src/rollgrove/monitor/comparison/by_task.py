"""Splitting the evaluations of mixes into their tasks, and deciding which task is compared with which."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rollgrove.monitor.comparison.pairing import pair_prompts
from rollgrove.monitor.comparison.sources import Source
from rollgrove.monitor.report.tasks import task_of_row
from rollgrove.runs.prompt_scores import PromptScores


class TaskPair(NamedTuple):
    """A task of the baseline and one of the other run. Each source has only its task's rows and settings."""

    baseline_task: str | None
    other_task: str | None
    baseline: Source
    other: Source

    @property
    def name(self) -> str | None:
        return self.baseline_task or self.other_task


def pair_tasks(baseline: Source, other: Source) -> tuple[list[TaskPair], list[str]]:
    """Return the tasks to compare, and a note on each task that is left out or has two names.

    Tasks match by name. Those that are left, and a run without tasks, match the ones with which they share prompts.
    """
    before = _split_by_task(baseline)
    after = _split_by_task(other)
    pairs = [TaskPair(task, task, before[task], after[task]) for task in before if task in after]
    for baseline_task in (task for task in before if task not in after):
        for other_task in (task for task in after if task not in before):
            pair = TaskPair(baseline_task, other_task, before[baseline_task], after[other_task])
            if _shares_prompts(pair):
                pairs.append(pair)

    notes = [
        f"The task {pair.baseline_task} of {baseline.run.name} is compared with the task {pair.other_task} of "
        f"{other.run.name}, which has eval prompts in common with it."
        for pair in pairs
        if pair.baseline_task and pair.other_task and pair.baseline_task != pair.other_task
    ]
    for source, rival, tasks, paired in (
        (baseline, other, before, {pair.baseline_task for pair in pairs}),
        (other, baseline, after, {pair.other_task for pair in pairs}),
    ):
        notes += [
            f"The task {task} of {source.run.name} has no counterpart in {rival.run.name}, so it has no paired "
            "difference, and the scores over all prompts are not comparable."
            for task in tasks
            if task and task not in paired
        ]
    return pairs, notes


def _shares_prompts(tasks: TaskPair) -> bool:
    pairs = pair_prompts(tasks.baseline.prompt_scores.rows, tasks.other.prompt_scores.rows)
    return any(pair.baseline and pair.run for pair in pairs)


def _split_by_task(source: Source) -> dict[str | None, Source]:
    """Return each task's evaluation as a run of only that task would have saved it."""
    scores = source.prompt_scores
    rows_by_task = defaultdict(list)
    for row in scores.rows:
        rows_by_task[task_of_row(row)].append(row)
    if not any(rows_by_task):
        return {None: source}

    shared_settings = {key: value for key, value in scores.settings.items() if not key.startswith("tasks.")}
    sources: dict[str | None, Source] = {}
    for task, rows in rows_by_task.items():
        of_task = PromptScores(
            rows,
            settings=shared_settings | _under(f"tasks.{task}.", scores.settings),
            graders=_under(f"{task}/", scores.graders),
            user_code={kind: _under(f"{task}/", digests) for kind, digests in scores.user_code.items()},
        )
        sources[task] = replace(source, prompt_scores=of_task)
    return sources


def _under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
