"""A run's metrics as series of a size that a page can hold."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rollgrove.monitor.plotted_metrics import plotted_metrics
from rollgrove.monitor.report.encoding import rounded
from rollgrove.types import JsonRecord

_MOST_POINTS, _FEWEST_POINTS, _MOST_SERIES = 2000, 50, 300
_BYTES_PER_POINT = 18
# One bad step must stay visible, where a mean would hide it.
_PEAKS = ("logprob_gap", "grad_norm", "/max", "/failed", "/timed_out", "/not_finite")
_PHASES = {
    "time/learner_idle": "Sampling and scoring",
    "time/learn": "Learning",
    "time/sync": "Syncing weights",
    "time/eval": "Evaluating",
}


def curves(history: Sequence[JsonRecord], budget: float) -> tuple[dict[str, list[list[Any]]], list[str]]:
    """Each metric's steps and values, in about `budget` bytes, and what was thinned."""
    points = defaultdict(list)
    for line in history:
        for name, value in plotted_metrics(line).items():
            points[name[:200]].append((line["step"], value))
    notes, names = [], sorted(points, key=lambda name: name.count("/"))[:_MOST_SERIES]
    if len(names) < len(points):
        notes.append(f"{len(points) - len(names):,} of the {len(points):,} metrics are left out.")
    limit = max(_FEWEST_POINTS, min(_MOST_POINTS, int(budget / _BYTES_PER_POINT / max(1, len(names)))))
    if (longest := max((len(points[name]) for name in names), default=0)) > limit:
        notes.append(
            f"A point of a long curve stands for up to {math.ceil(longest / limit)} steps. It is their mean, or for "
            "log-prob gaps, gradient norms, maxima and failures their largest. Evaluations are picked, not averaged."
        )
    return {name: _thinned(name, points[name], limit) for name in names}, notes


def time_spent(history: Sequence[JsonRecord]) -> list[tuple[str, float]]:
    return [(label, sum(rounded(line.get(key)) or 0 for line in history)) for key, label in _PHASES.items()]


def _thinned(name: str, points: Sequence[tuple[int, float]], limit: int) -> list[list[Any]]:
    size = math.ceil(len(points) / limit)
    # The first and the last stay as they are, for the page's "before" and "after".
    inner = points[1:-1]
    runs = [points[:1], *(inner[start : start + size] for start in range(0, len(inner), size)), points[1:][-1:]]

    def merged(values: list[float]) -> float:
        return (
            values[-1]
            if name.startswith("eval/")
            else max(values)
            if name.endswith(_PEAKS)
            else statistics.fmean(values)
        )

    return [[run[-1][0] for run in runs if run], [rounded(merged([v for _, v in run])) for run in runs if run]]
