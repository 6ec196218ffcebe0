"""Listing the saved evaluations of a report's runs, by their importance."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollgrove.monitor.report.branches import parents_first
from rollgrove.monitor.report.reported_run import ReportedRun
from rollgrove.runs.prompt_scores import prompt_scores_path
from rollgrove.types import JsonRecord


class Evaluation(NamedTuple):
    """An evaluation that has saved its samples, the scores of its prompts, or both."""

    run: ReportedRun
    step: int
    samples_path: Path | None

    @property
    def scores_path(self) -> Path:
        return prompt_scores_path(self.run.folder.path, self.step)

    @property
    def metrics(self) -> JsonRecord:
        return self.run.metrics_by_step.get(self.step, {})


class EvaluationChoice(NamedTuple):
    """The evaluations of a report, by their importance. Each list has those of the list before it, at its start."""

    default_pair: list[Evaluation]
    """The two that the page compares at first."""
    notable: list[Evaluation]
    """Each run's first, last and best evaluation, and the last one that it has inherited."""
    all: list[Evaluation]
    """Every evaluation, in an order in which any start of the list is spread over the whole of each run."""


def choose_evaluations(runs: Sequence[ReportedRun]) -> EvaluationChoice:
    """Return the saved evaluations of the runs. One that a branch has copied from another run is listed only once."""
    by_run = _evaluations_by_run(runs)
    evaluated_runs = [run for run in runs if by_run[run]]
    if not evaluated_runs:
        return EvaluationChoice([], [], [])

    last_of_runs = list(dict.fromkeys(by_run[run][-1] for run in evaluated_runs))
    starts = [_starting_point(run, by_run[run]) for run in evaluated_runs]
    default_pair = last_of_runs[:2] if len(last_of_runs) > 1 else [starts[0], last_of_runs[0]]
    best = [each for run in evaluated_runs for each in by_run[run] if run.best and each.step == run.best.step]
    notable = [*default_pair, *last_of_runs, *best, *starts, *(by_run[run][0] for run in evaluated_runs)]

    # `index & -index` is the largest power of two that divides the index: every 8th comes before every 4th, and so on.
    spacings = {each: index & -index for run in evaluated_runs for index, each in enumerate(by_run[run])}
    spread_out = sorted(spacings, key=spacings.__getitem__, reverse=True)
    return EvaluationChoice(*(list(dict.fromkeys(each)) for each in (default_pair, notable, notable + spread_out)))


def _evaluations_by_run(runs: Sequence[ReportedRun]) -> dict[ReportedRun, list[Evaluation]]:
    """Return each run's evaluations by step. A copy is replaced by its original, if the report has that."""
    by_run: dict[ReportedRun, list[Evaluation]] = {run: [] for run in runs}
    originals = defaultdict(list)
    for run in parents_first(runs):
        for evaluation in _saved_evaluations(run):
            originals[evaluation.step].append(evaluation)
            equals = [each for each in originals[evaluation.step] if each.metrics == evaluation.metrics]
            by_run[run].append(equals[0] if evaluation.step <= run.fork_step else evaluation)
    return by_run


def _saved_evaluations(run: ReportedRun) -> list[Evaluation]:
    samples_paths = dict(run.folder.list_steps("eval"))
    logged_steps = {step for step, metrics in run.metrics_by_step.items() if "eval/reward" in metrics}
    evaluations = [Evaluation(run, step, samples_paths.get(step)) for step in sorted({*samples_paths, *logged_steps})]
    return [each for each in evaluations if each.samples_path or each.scores_path.exists()]


def _starting_point(run: ReportedRun, evaluations: Sequence[Evaluation]) -> Evaluation:
    """Return the evaluation that the run's last one is compared with: the first, or a branch's last inherited one.

    Those with the same data and settings as the last one are preferred.
    """
    *earlier, last = evaluations
    comparable = [each for each in earlier if each.metrics.get("eval/test_id") == last.metrics.get("eval/test_id")]
    candidates = comparable or earlier or [last]
    inherited = [each for each in candidates if each.step <= run.fork_step]
    return inherited[-1] if inherited else candidates[0]
