"""Finding the steps that the runs of a report share, so that a branch and its parent are drawn as one line that forks.

Runs are related by their metrics, of which a branch has a copy. The recorded path is not enough: the parent may have
been moved, another run may have taken its place, and two branches share steps even if their parent is gone.
"""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rollgrove.monitor.report.encoding import display_text
from rollgrove.monitor.report.reported_run import ReportedRun
from rollgrove.monitor.report.tasks import is_eval_metric
from rollgrove.types import JsonRecord


def parents_first(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Return the runs in an order in which a step that several of them share belongs to the first."""
    return sorted(runs, key=lambda run: run.fork_step)


def describe_parent(branch: ReportedRun, runs: Sequence[ReportedRun]) -> dict[str, Any] | None:
    """Return where a run has branched off, or None if it is not a branch.

    `run` is the parent's index in `runs`, if it is there. `lastSharedStep` is the last step that another run draws,
    and `lastSharedEvaluation` is the same for the curves of evaluations.
    """
    if branch.parent is None:
        return None
    ordered = parents_first(runs)
    earlier_runs = ordered[: ordered.index(branch)]
    return {
        "name": display_text(PurePath(branch.parent.path).name, max_chars=200),
        "path": display_text(branch.parent.path, max_chars=400),
        "step": branch.parent.step,
        "run": _find_parent(branch, branch.parent.path, runs),
        "lastSharedStep": max((_last_shared_step(branch, other) for other in earlier_runs), default=-1),
        "lastSharedEvaluation": max((_last_shared_evaluation(branch, other) for other in earlier_runs), default=-1),
    }


def _find_parent(branch: ReportedRun, recorded_path: str, runs: Sequence[ReportedRun]) -> int | None:
    """Return the index of the run at the recorded path, or else of the one that has trained the step of the fork."""
    # A branch that has failed while it was loading may have no metrics at all.
    last_copied = max((step for step in branch.metrics_by_step if step <= branch.fork_step), default=-1)
    relatives = [run for run in runs if run is not branch and _last_shared_step(branch, run) == last_copied]
    at_path = [run for run in relatives if os.path.realpath(run.folder.path) == os.path.realpath(recorded_path)]
    moved = [run for run in relatives if run.fork_step < last_copied]
    return next((runs.index(run) for run in [*at_path, *moved]), None)


def _last_shared_step(branch: ReportedRun, other: ReportedRun) -> int:
    """Return the last step up to which `other` has the metrics that `branch` has inherited, or -1 if there is none."""
    last_shared = -1
    for step in sorted(branch.metrics_by_step.keys() & other.metrics_by_step.keys()):
        if step > branch.fork_step:
            break
        if _lasting_metrics(branch.metrics_by_step[step]) != _lasting_metrics(other.metrics_by_step[step]):
            break
        last_shared = step
    return last_shared


def _last_shared_evaluation(branch: ReportedRun, other: ReportedRun) -> int:
    """Return the last shared step at which both runs have the same evaluation, or -1 if there is none.

    A branch evaluates the step of the fork itself. Its parent may have no evaluation there, or one on other data.
    """
    last_shared_step = _last_shared_step(branch, other)
    for step in sorted(branch.metrics_by_step.keys() & other.metrics_by_step.keys(), reverse=True):
        scores = _eval_metrics(branch.metrics_by_step[step])
        if step <= last_shared_step and scores and scores == _eval_metrics(other.metrics_by_step[step]):
            return step
    return -1


def _eval_metrics(record: JsonRecord) -> JsonRecord:
    return {name: value for name, value in record.items() if is_eval_metric(name)}


def _lasting_metrics(record: JsonRecord) -> JsonRecord:
    """Return a step's metrics without its evaluation, which either run may have added after the copy was made."""
    if record["step"] == 0:  # it has nothing else
        return record
    return {name: value for name, value in record.items() if not is_eval_metric(name) and name != "time/eval"}
