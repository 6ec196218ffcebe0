"""Collecting the data that a report shows about one run.

The "plan" is the entry of run.json that describes the run: its counts, such as steps, and the text that `rollgrove
plan` prints.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.monitor.report.branches import describe_parent
from rollgrove.monitor.report.curves import build_curves, evaluation_periods, time_by_phase
from rollgrove.monitor.report.encoding import display_number, display_text, embedded_size, exact_number
from rollgrove.monitor.report.figures import headline_figures
from rollgrove.monitor.report.groups import select_groups
from rollgrove.monitor.report.outcome import describe_outcome
from rollgrove.monitor.report.reported_run import ReportedRun
from rollgrove.monitor.report.settings import read_plan, read_settings, task_names
from rollgrove.monitor.report.tasks import tasks_in
from rollgrove.runs.best import BestStep
from rollgrove.runs.folder import RunFolder

# Each run may use `max_bytes` of the report. Curves and warnings may use these fractions, and samples get the rest.
_CURVES_FRACTION = 0.25
_WARNINGS_FRACTION = 0.05
_MAX_WARNING_CHARS = 1500
_MAX_SETTING_CHARS = 20_000


def run_content(
    run: ReportedRun, all_runs: Sequence[ReportedRun], max_bytes: float, verify_checkpoints: bool
) -> dict[str, Any]:
    """Return the data of one of a report's runs for the page's scripts, in about `max_bytes` of JSON.

    The totals and the training reward of a branch cover only its own steps.
    """
    folder = run.folder
    path = folder.path
    history = run.history
    own_history = [record for record in history if record["step"] > run.fork_step]
    best_step = run.best.step if run.best else None
    # Lines meet only if each has a point where they fork, and the best step's mark must lie on its line.
    kept_steps = [other.parent.step for other in all_runs if other.parent]
    if run.best:
        kept_steps.append(run.best.step)

    plan = read_plan(folder)
    settings = read_settings(folder)
    is_sft = settings.get("algorithm.name") == "sft"
    tokens_metric = "tokens/trained" if is_sft else "tokens/generated"
    curves, curve_notes = build_curves(history, max_bytes * _CURVES_FRACTION, kept_steps)
    warnings, warning_notes = _select_warnings(folder, max_bytes * _WARNINGS_FRACTION)
    plan_rows = plan.get("in_words", ())  # the labelled lines that `rollgrove plan` prints
    content = {
        "name": display_text(settings.get("log.name") or path.resolve().name, max_chars=200),
        "path": display_text(str(path), max_chars=400),
        "outcome": describe_outcome(folder, verify_checkpoints),
        "step": history[-1]["step"] if history else 0,
        "steps": exact_number(plan.get("steps")),
        "parent": describe_parent(run, all_runs),
        "best": _best_content(run.best) if run.best else None,
        "tokens": sum(exact_number(record.get(tokens_metric)) or 0 for record in own_history),
        "isSft": is_sft,
        "trainsOnRewards": not is_sft and settings.get("algorithm.advantage") != "none",
        "hasCurriculum": any("curriculum/in_range" in record for record in own_history),
        **headline_figures(history, run.fork_step),
        "tasks": _tasks_content(run, settings),
        "evalPeriods": evaluation_periods(history),
        "plan": [[display_text(cell, max_chars=2000) for cell in row] for row in plan_rows],
        "settings": {key: display_text(value, _MAX_SETTING_CHARS) for key, value in settings.items()},
        "time": time_by_phase(own_history, is_sft),
        "curves": curves,
        "warnings": warnings,
    }
    sample_steps, group_notes = select_groups(folder, history, max_bytes - embedded_size(content), best_step)
    notes = [display_text(note, _MAX_WARNING_CHARS) for note in run.notes]
    return content | {"sampleSteps": sample_steps, "omitted": [*notes, *curve_notes, *warning_notes, *group_notes]}


def _tasks_content(run: ReportedRun, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the figures of the config's tasks, even if they were never drawn, and then of any that are inherited."""
    history = run.history
    names = dict.fromkeys(task_names(settings))
    for record in history:
        names |= dict.fromkeys(tasks_in(record))
    return [
        {"name": display_text(name, max_chars=200), **headline_figures(history, run.fork_step, name)} for name in names
    ]


def _best_content(best: BestStep) -> dict[str, Any]:
    return {"step": best.step, "metric": display_text(best.metric, max_chars=200), "value": display_number(best.value)}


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
