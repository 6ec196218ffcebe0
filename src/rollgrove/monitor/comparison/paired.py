"""The paired differences between one run and the baseline, with notes on the prompts that they leave out."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollgrove.monitor.comparison.by_task import TaskPair, pair_tasks
from rollgrove.monitor.comparison.comparability import judge_comparability
from rollgrove.monitor.comparison.interval import MIN_PROMPTS, paired_interval
from rollgrove.monitor.comparison.pairing import PromptPair, pair_prompts, prompt_score
from rollgrove.monitor.comparison.results import PairedDifference
from rollgrove.monitor.comparison.sources import Source
from rollgrove.utils.text import pluralize


@dataclass(frozen=True)
class _Subset:
    """Shared prompts that get a difference of their own."""

    task: str | None
    dataset: str | None
    pairs: Sequence[PromptPair]
    comparable_metrics: Collection[str]


def paired_differences(baseline: Source, other: Source) -> tuple[list[PairedDifference], list[str]]:
    """Return the differences over all shared prompts, then over those of each task and eval set, and the notes."""
    if not (baseline.prompt_scores.rows and other.prompt_scores.rows):
        # A run without rewards has its own note on that.
        have_rewards = "reward" in baseline.run.scores and "reward" in other.run.scores
        return [], judge_comparability(baseline, other).notes if have_rewards else []

    task_pairs, notes = pair_tasks(baseline, other)
    subsets = []
    for tasks in task_pairs:
        comparability = judge_comparability(tasks.baseline, tasks.other)
        pairs = pair_prompts(tasks.baseline.prompt_scores.rows, tasks.other.prompt_scores.rows)
        shared = [pair for pair in pairs if pair.baseline and pair.run]
        for dataset, of_dataset in _by_dataset(shared).items():
            subsets.append(_Subset(tasks.name, dataset, of_dataset, comparability.metrics))
        task_notes = comparability.notes + _overlap_notes(baseline.run.name, other.run.name, pairs, shared)
        notes += [f"In the task {tasks.name}: {note}" if tasks.name else note for note in task_notes]

    subsets = [*_all_tasks(task_pairs, subsets), *subsets]
    return [each for subset in subsets for each in _differences(baseline.run.name, other.run.name, subset)], notes


def _all_tasks(task_pairs: Sequence[TaskPair], subsets: Sequence[_Subset]) -> list[_Subset]:
    """Return the prompts of several tasks as one subset. Return none if a task would count twice."""
    num_baseline_tasks = len({pair.baseline_task for pair in task_pairs})
    num_other_tasks = len({pair.other_task for pair in task_pairs})
    if not 1 < len(task_pairs) == num_baseline_tasks == num_other_tasks:
        return []
    tasks = [subset for subset in subsets if subset.dataset is None and subset.pairs]
    metrics = [metric for metric in ("reward", "pass@1") if all(metric in task.comparable_metrics for task in tasks)]
    return [_Subset(None, None, [pair for task in tasks for pair in task.pairs], metrics)]


def _differences(baseline: str, run: str, subset: _Subset) -> Iterator[PairedDifference]:
    for metric in _metrics_of(subset.pairs):
        scores = _score_pairs(subset.pairs, metric)
        if len(scores) < MIN_PROMPTS:
            continue
        before, after = np.array(scores).T
        low, high = paired_interval(before, after)
        yield PairedDifference(
            run=run,
            baseline=baseline,
            metric=metric,
            dataset=subset.dataset,
            prompts=len(scores),
            baseline_mean=float(before.mean()),
            run_mean=float(after.mean()),
            difference=float((after - before).mean()),
            low=low,
            high=high,
            includes_zero=low <= 0 <= high,
            prompts_higher=int((after > before).sum()),
            prompts_lower=int((after < before).sum()),
            comparable=metric in subset.comparable_metrics,
            task=subset.task,
        )


def _by_dataset(shared: Sequence[PromptPair]) -> dict[str | None, Sequence[PromptPair]]:
    """Return all prompts under None. If they come from several eval sets of the baseline, also return those of each."""
    by_dataset: dict[str | None, list[PromptPair]] = defaultdict(list)
    for pair in shared:
        for dataset in dict.fromkeys(row.dataset for row in pair.baseline):
            by_dataset[dataset].append(pair)
    return {None: shared, **by_dataset} if len(by_dataset) > 1 else {None: shared}


def _metrics_of(pairs: Sequence[PromptPair]) -> list[str]:
    """Return the metrics to compare. As in an evaluation, there is no pass@1 if only some prompts have one."""
    has_verdicts = all(row.correct is not None for pair in pairs for row in (*pair.baseline, *pair.run))
    return ["reward", "pass@1"] if has_verdicts else ["reward"]


def _score_pairs(pairs: Sequence[PromptPair], metric: str) -> list[tuple[float, float]]:
    """Return the baseline's and the run's score of each prompt that has both."""
    scores = [(prompt_score(pair.baseline, metric), prompt_score(pair.run, metric)) for pair in pairs]
    return [(before, after) for before, after in scores if before is not None and after is not None]


def _overlap_notes(baseline: str, run: str, pairs: Sequence[PromptPair], shared: Sequence[PromptPair]) -> list[str]:
    names = f"{baseline} and {run}"
    if not shared:
        return [
            f"{names} share no eval prompts, so there is no paired difference, and their scores are not comparable. "
            "Score both models on the same data.eval, using rollgrove eval."
        ]

    notes = []
    if len(shared) < len(pairs):
        num_in_baseline = sum(bool(pair.baseline) for pair in pairs)
        num_in_run = sum(bool(pair.run) for pair in pairs)
        notes.append(
            f"{names} share only {pluralize(len(shared), 'prompt')}, of {num_in_baseline:,} and {num_in_run:,}. The "
            "paired difference covers the shared prompts. The scores of the whole sets are not comparable."
        )
    num_scored = len(_score_pairs(shared, "reward"))
    if num_scored < len(shared):
        notes.append(
            f"Left out of the difference between {names}: {pluralize(len(shared) - num_scored, 'prompt')} on which "
            "one of them has no sample with a reward."
        )
    if num_scored < MIN_PROMPTS:
        notes.append(
            f"{names} have no paired difference: an interval needs {MIN_PROMPTS} prompts that both have scored."
        )
    return notes
