"""Turning a run's metrics into curves, downsampled so that they fit into the report."""

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from rollgrove.monitor.plotted_metrics import plotted_metrics
from rollgrove.monitor.report.encoding import display_number, display_text, exact_number
from rollgrove.monitor.report.tasks import is_eval_metric, split_metric_name
from rollgrove.types import JsonRecord

_MAX_CURVES = 300
_MAX_POINTS = 2000
_MIN_POINTS = 50
# The approximate size of one step number and one value in the page's JSON.
_BYTES_PER_POINT = 18
_MAX_NAME_CHARS = 200
# Metrics with these suffixes are downsampled with the maximum, because a mean would hide a single bad step.
# `logprob_gap` is the mean absolute difference between the inference engine's and the trained model's log-probs.
_PEAK_SUFFIXES = ("logprob_gap", "grad_norm", "/max", "/failed", "/timed_out", "/not_finite")
# Each task keeps these curves, however many tasks there are. They don't count towards _MAX_CURVES.
_MAIN_TASK_METRICS = {"reward/mean", "reward/no_signal", "eval/reward", "eval/reward_stderr", "eval/loss"}
_PHASE_LABELS = {
    "time/learner_idle": "Sampling and scoring",
    "time/learn": "Learning",
    "time/sync": "Syncing weights",
    "time/eval": "Evaluating",
}
_SFT_PHASE_LABELS = _PHASE_LABELS | {"time/learner_idle": "Preparing the rows"}


def build_curves(
    history: Sequence[JsonRecord], max_bytes: float, kept_steps: Collection[int] = ()
) -> tuple[dict[str, list[list[Any]]], list[str]]:
    """Return [steps, values] for each metric, in about `max_bytes` in total, and notes on what was left out.

    Downsampling keeps a curve's point at each of `kept_steps`, or else its last point before that step.
    """
    points = defaultdict(list)
    for record in history:
        for name, value in plotted_metrics(record).items():
            points[name[:_MAX_NAME_CHARS]].append((record["step"], value))

    names = _choose_metrics(points)
    notes = []
    if len(names) < len(points):
        notes.append(f"{len(points) - len(names):,} of the {len(points):,} metrics are left out.")

    points_that_fit = int(max_bytes / _BYTES_PER_POINT / max(1, len(names)))
    max_points = max(_MIN_POINTS, min(_MAX_POINTS, points_that_fit))
    longest = max((len(points[name]) for name in names), default=0)
    if longest > max_points:
        notes.append(
            f"Long curves are downsampled: one point covers up to {math.ceil(longest / max_points)} steps, and shows "
            "their mean. For log-prob gaps, gradient norms, maxima and failures it shows the largest value, and for "
            "evaluations the last one."
        )
    return {name: _downsample(name, points[name], max_points, kept_steps) for name in names}, notes


def _choose_metrics(names: Collection[str]) -> list[str]:
    """If there are too many metrics, keep the general ones, which have the fewest levels in their names."""

    def is_main_metric_of_task(name: str) -> bool:
        task, metric = split_metric_name(name)
        return task is not None and metric in _MAIN_TASK_METRICS

    others = sorted(itertools.filterfalse(is_main_metric_of_task, names), key=lambda name: name.count("/"))
    return [*others[:_MAX_CURVES], *filter(is_main_metric_of_task, names)]


def evaluation_periods(history: Sequence[JsonRecord]) -> list[dict[str, Any]]:
    """Split the evaluations into periods within which the scores are comparable. A resume may start a new one.

    `id` changes with the data, the reward and the sampling, and `version` with the meaning of pass@k and maj@k.
    """
    evaluations = [record for record in history if "eval/test_id" in record]
    periods = itertools.groupby(evaluations, lambda record: (record["eval/test_id"], record.get("eval/version", 1)))
    return [
        {
            "id": display_text(test_id, max_chars=40),
            "version": exact_number(version),
            "lastStep": max(record["step"] for record in records),
        }
        for (test_id, version), records in periods
    ]


def time_by_phase(history: Sequence[JsonRecord], is_sft: bool) -> list[tuple[str, float]]:
    """Return the label and the total seconds of each phase of a step."""
    labels = _SFT_PHASE_LABELS if is_sft else _PHASE_LABELS
    return [
        (label, sum(display_number(record.get(metric)) or 0 for record in history)) for metric, label in labels.items()
    ]


def _downsample(
    name: str, points: Sequence[tuple[int, float]], max_points: int, kept_steps: Collection[int]
) -> list[list[Any]]:
    """Return [steps, values], with consecutive points merged so that about `max_points` remain."""
    bucket_size = math.ceil(len(points) / max_points)
    # The first and the last point are never merged, so that a curve spans the whole run.
    kept = {0, len(points) - 1}
    kept.update(max(0, bisect.bisect_right(points, step, key=lambda point: point[0]) - 1) for step in kept_steps)
    starts = {*range(1, len(points), bucket_size), *kept, *(index + 1 for index in kept)}
    buckets = [points[start:end] for start, end in itertools.pairwise(sorted(starts))]

    steps = []
    values = []
    for bucket in buckets:
        last_step, _ = bucket[-1]
        steps.append(last_step)
        values.append(display_number(_merge(name, [value for _, value in bucket])))
    return [steps, values]


def _merge(name: str, values: Sequence[float]) -> float:
    """Return the one value that represents consecutive values of a metric."""
    if is_eval_metric(name):
        return values[-1]
    if name.endswith(_PEAK_SUFFIXES):
        return max(values)
    return statistics.fmean(values)
