"""Collecting the data that a report shows about one run.

The "plan" is the entry of run.json that describes the run: its counts, such as steps, and the text that `rollgrove
plan` prints.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.monitor.report.curves import build_curves, time_by_phase
from rollgrove.monitor.report.encoding import display_number, display_text, embedded_size
from rollgrove.monitor.report.groups import select_groups
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import without_secrets

# Each run may use `max_bytes` of the report. Curves and warnings may use these fractions, and samples get the rest.
_CURVES_FRACTION = 0.25
_WARNINGS_FRACTION = 0.05
_MAX_WARNING_CHARS = 1500
_MAX_SETTING_CHARS = 600


def run_content(path: Path, max_bytes: float) -> dict[str, Any]:
    """Return the data of one run for the page's scripts, in about `max_bytes` of JSON.

    This only reads the run folder. So the run may still be training, or may come from another machine.
    """
    folder = RunFolder(path)
    run_json = folder.read_run_info()
    if run_json is None:
        raise InputError(f"{path} is not a run folder: it has no run.json. {_suggest_run_folder(path)}")
    history = folder.history()
    summary = folder.summary() or {}
    if not all(type(record.get("step")) is int for record in history):
        raise InputError(f"{path / 'metrics.jsonl'} has a line without a step. Remove that line.")

    plan = run_json["plan"] if isinstance(run_json["plan"], dict) else {}
    settings = _read_settings(folder, plan)
    curves, curve_notes = build_curves(history, max_bytes * _CURVES_FRACTION)
    warnings, warning_notes = _select_warnings(folder, max_bytes * _WARNINGS_FRACTION)
    # Two evaluations have the same id if their data, reward and sampling are the same, so that scores are comparable.
    eval_ids = [str(record["eval/test_id"]) for record in history if "eval/test_id" in record]
    plan_rows = plan.get("in_words", ())  # the labelled lines that `rollgrove plan` prints
    content = {
        "name": display_text(settings.get("log.name") or path.resolve().name, max_chars=200),
        "path": display_text(str(path), max_chars=400),
        "stopReason": display_text(summary.get("stop_reason"), max_chars=100),
        "step": history[-1]["step"] if history else 0,
        "steps": display_number(plan.get("steps")),
        "tokens": sum(display_number(record.get("tokens/generated")) or 0 for record in history),
        "evalIds": list(dict.fromkeys(eval_ids)),
        "plan": [[display_text(cell, max_chars=2000) for cell in row] for row in plan_rows],
        "settings": {key: display_text(value, _MAX_SETTING_CHARS) for key, value in settings.items()},
        "time": time_by_phase(history),
        "curves": curves,
        "warnings": warnings,
    }
    groups, group_notes = select_groups(folder, max_bytes - embedded_size(content))
    return content | {"groups": groups, "omitted": [*curve_notes, *warning_notes, *group_notes]}


def _suggest_run_folder(path: Path) -> str:
    # os.path.isdir never raises, while Path.is_dir does for some errors.
    run_files = sorted(path.glob("*/run.json")) if os.path.isdir(path) else []  # noqa: PTH112
    if run_files:
        return f"Pass one of the run folders in it, such as {run_files[-1].parent}."
    return "Pass the `output` folder of a run that has started."


def _read_settings(folder: RunFolder, plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's config by dotted key, without secrets."""
    path = folder.path / "config.yaml"
    try:
        config = parse_yaml(path.read_text("utf-8-sig"), str(path))
    except (OSError, UnicodeError):
        config = None
    settings = dict(_flatten(config)) if isinstance(config, dict) else {}
    # config.yaml leaves out the values that the algorithm's preset fills in. The plan has them.
    settings.update(_flatten({"algorithm": plan.get("algorithm", {})}))
    return dict(without_secrets(settings))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _select_warnings(folder: RunFolder, max_bytes: float) -> tuple[list[list[Any]], list[str]]:
    """Return the warnings that fit as [step, kind, message], and a note if some were left out.

    The first warning of every kind is chosen first, then the second of every kind, and so on. So one frequent kind
    can't push out the others.
    """
    records = folder.warnings()
    count_by_kind: Counter[str | None] = Counter()
    ranked = []
    for record in records:
        step = display_number(record.get("step")) or 0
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
