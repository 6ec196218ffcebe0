"""The paired differences between one run and the baseline, with notes on the prompts that they leave out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rollgrove.monitor.comparison.comparability import judge_comparability
from rollgrove.monitor.comparison.interval import MIN_PROMPTS, paired_interval
from rollgrove.monitor.comparison.pairing import PromptPair, pair_prompts, prompt_score
from rollgrove.monitor.comparison.results import PairedDifference
from rollgrove.monitor.comparison.sources import Source
from rollgrove.utils.text import pluralize


def paired_differences(baseline: Source, other: Source) -> tuple[list[PairedDifference], list[str]]:
    """Return the differences over all shared prompts and then over those of each eval set, and the notes."""
    if not (baseline.run.scores and other.run.scores):
        return [], []  # Each source has its own note on what it lacks.
    comparability = judge_comparability(baseline, other)
    if not (baseline.prompt_scores.rows and other.prompt_scores.rows):
        return [], comparability.notes

    pairs = pair_prompts(baseline.prompt_scores.rows, other.prompt_scores.rows)
    shared = [pair for pair in pairs if pair.baseline and pair.run]
    differences = []
    for dataset, subset in _subsets(shared).items():
        for metric in _metrics_of(subset):
            scores = _score_pairs(subset, metric)
            if len(scores) < MIN_PROMPTS:
                continue
            before, after = np.array(scores).T
            low, high = paired_interval(before, after)
            difference = PairedDifference(
                run=other.run.name,
                baseline=baseline.run.name,
                metric=metric,
                dataset=dataset,
                prompts=len(scores),
                baseline_mean=float(before.mean()),
                run_mean=float(after.mean()),
                difference=float((after - before).mean()),
                low=low,
                high=high,
                includes_zero=low <= 0 <= high,
                prompts_higher=int((after > before).sum()),
                prompts_lower=int((after < before).sum()),
                comparable=metric in comparability.metrics,
            )
            differences.append(difference)
    return differences, comparability.notes + _overlap_notes(baseline.run.name, other.run.name, pairs, shared)


def _subsets(shared: Sequence[PromptPair]) -> dict[str | None, Sequence[PromptPair]]:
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
