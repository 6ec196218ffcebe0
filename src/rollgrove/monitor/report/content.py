"""All that a report says about one run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.monitor.report.curves import curves, time_spent
from rollgrove.monitor.report.encoding import embedded, rounded, shown
from rollgrove.monitor.report.groups import groups
from rollgrove.runs.folder import RunFolder
from rollgrove.utils.redaction import without_secrets

_CURVES_SHARE, _WARNINGS_SHARE = 0.25, 0.05
_WARNING_TEXT, _SETTING_TEXT = 1500, 600


def run_content(path: Path, budget: float) -> dict[str, Any]:
    """In about `budget` bytes. It reads the folder and no more, so the run may be going on, or from elsewhere."""
    folder = RunFolder(path)
    if (record := folder.record()) is None:
        inside = [str(each.parent) for each in sorted(path.glob("*/run.json"))] if os.path.isdir(path) else []  # noqa: PTH112
        cure = f"Name a run in it, such as {inside[-1]}." if inside else "Name the `output` of a run that has begun."
        raise InputError(f"{path} is not a run folder: it has no run.json. {cure}")
    history, summary = folder.history(), folder.summary() or {}
    if not all(type(line.get("step")) is int for line in history):
        raise InputError(f"{path / 'metrics.jsonl'} has a line without a step. Remove that line.")
    plan = record["plan"] if isinstance(record["plan"], dict) else {}
    settings = _settings(folder, plan)
    series, curve_notes = curves(history, budget * _CURVES_SHARE)
    warnings, warning_notes = _warnings(folder, budget * _WARNINGS_SHARE)
    test_ids = [line["eval/test_id"] for line in history if "eval/test_id" in line]
    content = {
        "name": shown(settings.get("log.name") or path.resolve().name, 200),
        "path": shown(str(path), 400),
        "ending": shown(summary.get("stop_reason"), 100),
        "step": history[-1]["step"] if history else 0,
        "steps": rounded(plan.get("steps")),
        "tokens": sum(rounded(line.get("tokens/generated")) or 0 for line in history),
        "tests": list(dict.fromkeys(map(str, test_ids))),
        "plan": [[shown(part, 2000) for part in line] for line in plan.get("in_words", ())],
        "settings": {key: shown(value, _SETTING_TEXT) for key, value in settings.items()},
        "time": time_spent(history),
        "curves": series,
        "warnings": warnings,
    }
    chosen, group_notes = groups(folder, budget - len(embedded(content)))
    return content | {"groups": chosen, "thinned": [*curve_notes, *warning_notes, *group_notes]}


def _settings(folder: RunFolder, plan: Mapping[str, Any]) -> dict[str, Any]:
    def flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            yield from flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]

    try:
        tree = parse_yaml((path := folder.path / "config.yaml").read_text("utf-8-sig"), str(path))
    except (OSError, UnicodeError):
        tree = None
    preset = {"algorithm": plan.get("algorithm", {})}  # config.yaml leaves its parts out
    settings = dict(flat(tree if isinstance(tree, dict) else {})) | dict(flat(preset))
    return dict(without_secrets(settings))


def _warnings(folder: RunFolder, budget: float) -> tuple[list[list[Any]], list[str]]:
    """The first of each kind come first, then the second of each, and so on."""
    every, counts, ranked = folder.warnings(), dict[str | None, int](), []
    for line in every:
        kind = shown(line.get("kind"), 40)
        counts[kind] = counts.get(kind, 0) + 1
        ranked.append((counts[kind], [rounded(line.get("step")) or 0, kind, shown(line.get("message"), _WARNING_TEXT)]))
    kept = []
    for _, warning in sorted(ranked, key=lambda pair: pair[0]):
        if (budget := budget - len(embedded(warning))) > 0:
            kept.append(warning)
    notes = [f"{len(kept):,} of {len(every):,} warnings are shown. All are in warnings.jsonl."]
    return sorted(kept, key=lambda warning: warning[0]), notes * (len(kept) < len(every))
