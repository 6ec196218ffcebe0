"""The rewards and losses at the top of a report. Each figure names the steps that it was measured at."""

import statistics
from collections.abc import Sequence
from typing import Any

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_number, exact_number
from rollgrove.types import JsonRecord

# A window of training steps is a tenth of the run, within these limits. The two windows never overlap.
_MIN_WINDOW_STEPS = 5
_MAX_WINDOW_STEPS = 50


def headline_figures(history: Sequence[JsonRecord], fork_step: int, task: str | None = None) -> dict[str, Any]:
    """Return the figures of a whole run, or of one task. A list is empty if the run does not have that metric.

    The training figures of a branch cover only its own steps.
    """
    prefix = task_metric_prefix(task)
    own_history = [record for record in history if record["step"] > fork_step]
    return {
        "prompts": sum(exact_number(record.get(f"{prefix}prompts")) or 0 for record in own_history),
        "trainingRewards": training_figures(own_history, f"{prefix}reward/mean"),
        "zeroVariance": training_figures(own_history, f"{prefix}reward/no_signal"),
        "trainingLosses": training_figures(own_history, f"{prefix}loss"),
        "teacherKl": training_figures(own_history, f"{prefix}teacher/kl"),
        "evalRewards": evaluation_figures(history, fork_step, f"{prefix}eval/reward"),
        "evalLosses": evaluation_figures(history, fork_step, f"{prefix}eval/loss"),
    }


def training_figures(history: Sequence[JsonRecord], metric: str = "reward/mean") -> list[dict[str, Any]]:
    """Return the mean of a training metric over the first steps that have it, and over the last ones.

    A run of under four steps has one figure, since single steps are too noisy to compare.
    """
    records = [record for record in history if is_number(record.get(metric))]
    size = min(max(_MIN_WINDOW_STEPS, len(records) // 10), _MAX_WINDOW_STEPS, len(records) // 2)
    windows = [records[:size], records[-size:]] if size > 1 else [records]
    return [
        {
            "value": display_number(statistics.fmean(record[metric] for record in window)),
            "firstStep": window[0]["step"],
            "lastStep": window[-1]["step"],
        }
        for window in windows
        if window
    ]


def evaluation_figures(
    history: Sequence[JsonRecord], fork_step: int = -1, metric: str = "eval/reward"
) -> list[dict[str, Any]]:
    """Return the last evaluation's score, after that of the first evaluation with the same data and settings.

    A branch starts from the last such evaluation that it has inherited, so that its parent's gain is not counted.
    """
    records = [record for record in history if is_number(record.get(metric))]
    comparable = [record for record in records if record.get("eval/test_id") == records[-1].get("eval/test_id")]
    num_inherited = sum(record["step"] <= fork_step for record in comparable)
    comparable = comparable[max(0, num_inherited - 1) :]
    return [
        {
            "value": display_number(record[metric]),
            "error": display_number(record.get(f"{metric}_stderr")),
            "firstStep": record["step"],
            "lastStep": record["step"],
        }
        for record in [*comparable[:1], *comparable[1:][-1:]]
    ]
