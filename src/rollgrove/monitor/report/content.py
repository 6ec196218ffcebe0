"""Collecting the data that a report shows about one run.

The "plan" is the entry of run.json that describes the run: its counts, such as steps, and the text that `rollgrove
plan` prints.
"""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from rollgrove.errors import InputError
from rollgrove.monitor.report.curves import build_curves, evaluation_periods, time_by_phase
from rollgrove.monitor.report.encoding import display_text, embedded_size, exact_number
from rollgrove.monitor.report.figures import evaluation_figures, training_figures
from rollgrove.monitor.report.groups import select_groups
from rollgrove.monitor.report.outcome import describe_outcome
from rollgrove.monitor.report.settings import read_plan, read_settings
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import LOCK_NAME

# Each run may use `max_bytes` of the report. Curves and warnings may use these fractions, and samples get the rest.
_CURVES_FRACTION = 0.25
_WARNINGS_FRACTION = 0.05
_MAX_WARNING_CHARS = 1500
_MAX_SETTING_CHARS = 20_000


def run_content(path: Path, max_bytes: float, verify_checkpoints: bool) -> dict[str, Any]:
    """Return the data of one run for the page's scripts, in about `max_bytes` of JSON.

    This only reads the run folder. So the run may still be training, or may come from another machine.
    """
    folder = RunFolder(path)
    if folder.read_run_info() is None:
        raise InputError(f"{path} is not a run folder: it has no run.json. {_suggest_run_folder(path)}")
    history = folder.history(skip_damaged=True)
    if not all(type(record.get("step")) is int for record in history):
        raise InputError(f"{path / 'metrics.jsonl'} has a line without a step. Remove that line.")

    plan = read_plan(folder)
    settings = read_settings(folder)
    curves, curve_notes = build_curves(history, max_bytes * _CURVES_FRACTION)
    warnings, warning_notes = _select_warnings(folder, max_bytes * _WARNINGS_FRACTION)
    plan_rows = plan.get("in_words", ())  # the labelled lines that `rollgrove plan` prints
    content = {
        "name": display_text(settings.get("log.name") or path.resolve().name, max_chars=200),
        "path": display_text(str(path), max_chars=400),
        "outcome": describe_outcome(folder, verify_checkpoints),
        "step": history[-1]["step"] if history else 0,
        "steps": exact_number(plan.get("steps")),
        "tokens": sum(exact_number(record.get("tokens/generated")) or 0 for record in history),
        "trainingRewards": training_figures(history),
        "evalRewards": evaluation_figures(history),
        "evalPeriods": evaluation_periods(history),
        "plan": [[display_text(cell, max_chars=2000) for cell in row] for row in plan_rows],
        "settings": {key: display_text(value, _MAX_SETTING_CHARS) for key, value in settings.items()},
        "time": time_by_phase(history),
        "curves": curves,
        "warnings": warnings,
    }
    sample_steps, group_notes = select_groups(folder, history, max_bytes - embedded_size(content))
    notes = [f"{name} has damaged lines, which are left out." for name in folder.damaged_logs()]
    return content | {"sampleSteps": sample_steps, "omitted": [*notes, *curve_notes, *warning_notes, *group_notes]}


def _suggest_run_folder(path: Path) -> str:
    # os.path.isdir never raises, while Path.is_dir does for some errors.
    run_files = sorted(path.glob("*/run.json")) if os.path.isdir(path) else []  # noqa: PTH112
    if run_files:
        return f"Pass one of the run folders in it, such as {run_files[-1].parent}."
    if os.path.lexists(path / LOCK_NAME):
        return "Its run is still loading the model, or was killed while it did, as happens when the memory runs out."
    return "Pass the `output` folder of a run that has started."


def _select_warnings(folder: RunFolder, max_bytes: float) -> tuple[list[list[Any]], list[str]]:
    """Return the warnings that fit as [step, kind, message], and a note if some were left out.

    The first warning of every kind is chosen first, then the second of every kind, and so on. So one frequent kind
    can't push out the others.
    """
    records = folder.warnings(skip_damaged=True)
    count_by_kind: Counter[str | None] = Counter()
    ranked = []
    for record in records:
        step = exact_number(record.get("step")) or 0
        kind = display_text(record.get("kind"), max_chars=40)
        message = display_text(record.get("message"), _MAX_WARNING_CHARS)
        count_by_kind[kind] += 1
        ranked.append((count_by_kind[kind], [step, kind, message]))

    kept: list[list[Any]] = []
    bytes_left = max_bytes
    for _, warning in sorted(ranked, key=lambda pair: pair[0]):
        bytes_left -= embedded_size(warning)
        if bytes_left > 0:
            kept.append(warning)
    kept.sort(key=lambda warning: warning[0])

    notes = []
    if len(kept) < len(records):
        notes.append(f"{len(kept):,} of {len(records):,} warnings are shown. All of them are in warnings.jsonl.")
    return kept, notes
