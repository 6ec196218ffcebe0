"""The entry `best` of summary.json, and the lines about it that a finished run prints."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrove.config.best_metric import BestMetric
from rollgrove.runs.best import BestStep, comparable_steps, select_best
from rollgrove.types import JsonRecord


def summarise_best(best: BestStep | None, history: Sequence[JsonRecord], parent_step: int) -> dict[str, Any] | None:
    """Return the best step next to the last one that has the metric. docs/formats.md describes the fields."""
    if best is None:
        return None
    steps = comparable_steps(best.rule, history, best, parent_step)
    # Step 0 has no checkpoint, and neither may the steps from before `checkpoint.keep_best` was set.
    best_of_all = select_best(steps) or best
    unsaved = best_of_all if best_of_all.step != best.step else None
    return {
        "step": best.step,
        "metric": best.metric,
        "lowest": best.lowest,
        "value": best.value,
        "last_step": steps[-1].step,
        "last_value": steps[-1].value,
        "unsaved_step": unsaved.step if unsaved else None,
        "unsaved_value": unsaved.value if unsaved else None,
        "note": _selection_note(best.rule),
    }


def describe_best(best: Mapping[str, Any], run: Path) -> list[str]:
    """Return the console's lines for `best`, the result of `summarise_best`."""
    rule = BestMetric(best["metric"], best["lowest"])
    comparison = f"the last is {best['last_value']:.4g}, at step {best['last_step']}"
    if best["last_step"] == best["step"]:
        comparison = "that is also the last"
    lines = [f"Best step: {best['step']}, with {rule.in_words}, {best['value']:.4g}; {comparison}.", best["note"]]
    if best["unsaved_step"] == 0:
        lines.append(f"No saved step is better than the model before training, which had {best['unsaved_value']:.4g}.")
    elif best["unsaved_step"] is not None:
        lines.append(
            f"Step {best['unsaved_step']} had {best['unsaved_value']:.4g}, but this run has no checkpoint of it."
        )
    lines.append(f"The best step's checkpoint is {run}:best")
    return lines


def _selection_note(rule: BestMetric) -> str:
    if rule.is_from_evaluation:
        return (
            "The best step was selected on the eval set, so its score there is optimistic. To report a score, evaluate "
            "it on other data."
        )
    return (
        "The best step was selected on the training batches. Each step has other prompts, and samples them before its "
        "update, so the value is only a rough measure of its checkpoint."
    )
