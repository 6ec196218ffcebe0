"""The rewards at the top of a report. Each figure names the steps that it was measured at."""

import statistics
from collections.abc import Sequence
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_number
from rollgrove.types import JsonRecord

# A window of training steps is a tenth of the run, within these limits. The two windows never overlap.
_MIN_WINDOW_STEPS = 5
_MAX_WINDOW_STEPS = 50


def training_figures(history: Sequence[JsonRecord]) -> list[dict[str, Any]]:
    """Return the mean training reward of the first steps and of the last steps.

    A run of under four steps has one figure, since single steps are too noisy to compare.
    """
    records = [record for record in history if is_number(record.get("reward/mean"))]
    size = min(max(_MIN_WINDOW_STEPS, len(records) // 10), _MAX_WINDOW_STEPS, len(records) // 2)
    windows = [records[:size], records[-size:]] if size > 1 else [records]
    return [
        {
            "value": display_number(statistics.fmean(record["reward/mean"] for record in window)),
            "firstStep": window[0]["step"],
            "lastStep": window[-1]["step"],
        }
        for window in windows
        if window
    ]


def evaluation_figures(history: Sequence[JsonRecord], fork_step: int = -1) -> list[dict[str, Any]]:
    """Return the last evaluation's reward, after that of the first evaluation with the same data and settings.

    A branch starts from the last such evaluation that it has inherited, so that its parent's gain is not counted.
    """
    records = [record for record in history if is_number(record.get("eval/reward"))]
    comparable = [record for record in records if record.get("eval/test_id") == records[-1].get("eval/test_id")]
    num_inherited = sum(record["step"] <= fork_step for record in comparable)
    comparable = comparable[max(0, num_inherited - 1) :]
    return [
        {
            "value": display_number(record["eval/reward"]),
            "error": display_number(record.get("eval/reward_stderr")),
            "firstStep": record["step"],
            "lastStep": record["step"],
        }
        for record in [*comparable[:1], *comparable[1:][-1:]]
    ]
