"""Choosing the samples that a report shows. A run can have gigabytes of them."""

import itertools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import embedded, rounded, shown
from rollgrove.runs.folder import RunFolder
from rollgrove.types import JsonRecord

_KINDS = {"eval": "evaluation", "rollouts": "training"}
_EVALUATIONS_SHARE = 0.3
# What is read of each kind, which is also how long the end of a run waits.
_MOST_FILES, _MOST_BYTES = 500, 150e6
_MOST_SAMPLES, _MOST_TURNS, _MOST_FIELDS = 64, 40, 20
_TEXT, _GROUP_TEXT, _SHORT_TEXT = 8000, 80_000, 300


def groups(folder: RunFolder, budget: float) -> tuple[list[dict[str, Any]], list[str]]:
    """In at most `budget` bytes, and what was thinned."""
    chosen: list[dict[str, Any]] = []
    notes = []
    for kind, label in _KINDS.items():
        saved = folder.list_steps(kind)
        room = budget * _EVALUATIONS_SHARE if kind == "eval" else budget - len(embedded(chosen))
        kept, seen, damaged = _within(_spread(saved), label, room)
        chosen += sorted(kept, key=lambda group: group["step"])
        steps = len({group["step"] for group in kept})
        if len(kept) < seen or steps < len(saved):
            notes.append(
                f"Of the {label} samples, {len(kept):,} groups from {steps:,} of {len(saved):,} saved steps are shown, "
                f"favouring the same prompts throughout. The rest is in {kind}/."
            )
        if damaged:
            notes.append(f"{damaged:,} lines in {kind}/ can't be read, and are left out.")
    if any(group["size"] > _MOST_SAMPLES for group in chosen):
        notes.append(f"A group shows its first {_MOST_SAMPLES} samples.")
    return chosen, notes


def _spread(saved: Sequence[tuple[int, Path]]) -> list[tuple[int, Path]]:
    """Evenly spaced, with the last and the first in front."""
    largest = max((_size(path) for _, path in saved[:: len(saved) // 20 + 1]), default=0)
    stride = math.ceil(len(saved) / max(2, min(_MOST_FILES, _MOST_BYTES // max(1, largest)))) or 1
    return [*saved[-1:], *saved[:-1:stride]]


def _within(saved: Sequence[tuple[int, Path]], label: str, room: float) -> tuple[list[dict[str, Any]], int, int]:
    """The groups that fit, how many were read, and how many lines were damaged. What a step leaves, the next gets."""
    kept, seen, damaged, allowance = [], 0, 0, 0.0
    share = room / max(1, len(saved))
    for place, (step, path) in enumerate(saved):
        lines = list(_lines(path))
        damaged += lines.count(None)
        found = [list(each) for _, each in itertools.groupby(_numbered(filter(None, lines)), lambda pair: pair[0])]
        seen, allowance = seen + len(found), allowance + share
        for rank, members in enumerate(sorted(found, key=lambda each: zlib.crc32(_prompt_id(each[0][1]).encode()))):
            group = _group(step, label, [line for _, line in members])
            size = len(embedded(group)) + 1
            if size > room or (size > allowance and (rank or place > 1)):
                break
            kept.append(group)
            allowance, room = allowance - size, room - size
    return kept, seen, damaged


def _numbered(lines: Iterator[JsonRecord]) -> Iterator[tuple[int, JsonRecord]]:
    """By group. One step can visit a row twice."""
    number, last = 0, None
    for line in lines:
        number += line.get("sample") == 0 or _prompt_id(line) != last
        last = _prompt_id(line)
        yield number, line


def _group(step: int, label: str, lines: Sequence[JsonRecord]) -> dict[str, Any]:
    first, limit = lines[0], min(_TEXT, _GROUP_TEXT // min(len(lines), _MOST_SAMPLES))
    return {
        "kind": label,
        "step": step,
        "dataset": shown(first.get("dataset"), 80),
        "row": shown(first.get("row_index"), 20),
        "prompt": shown(first.get("prompt"), _TEXT),
        "answer": shown(first.get("answer"), _SHORT_TEXT),
        "votes": rounded(first.get("votes_for_answer")),
        "cast": rounded(first.get("votes_cast")),
        "size": len(lines),
        "samples": [_sample(line, limit) for line in lines[:_MOST_SAMPLES]],
    }


def _sample(line: JsonRecord, limit: int) -> dict[str, Any]:
    turns = [turn for turn in _typed(line, "turns", list) if isinstance(turn, dict)]
    if len(turns) > _MOST_TURNS:
        gap = {"role": "", "content": f"[{len(turns) - _MOST_TURNS} turns left out]"}
        turns = [*turns[: _MOST_TURNS // 2], gap, *turns[-_MOST_TURNS // 2 :]]
    fields = itertools.islice(_typed(line, "reward_fields", dict).items(), _MOST_FIELDS)
    sample = {
        "reward": rounded(line.get("reward")),
        "advantage": rounded(line.get("advantage")),
        "finish": shown(line.get("finish_reason"), 20),
        "tokens": len(_typed(line, "tokens", list)),
        "text": None if turns else shown(line.get("text"), limit),
        "turns": [[shown(t.get("role"), 20), shown(t.get("content"), limit // len(turns))] for t in turns] or None,
        "vote": shown(line.get("vote"), _SHORT_TEXT),
        "error": shown(line.get("reward_error"), limit),
        "fields": [[shown(k, 80), rounded(v) if is_number(v) else shown(v, _SHORT_TEXT)] for k, v in fields] or None,
    }
    return {name: value for name, value in sample.items() if value is not None}


def _prompt_id(line: JsonRecord) -> str:
    return f"{shown(line.get('dataset'), 80)} row {shown(line.get('row_index'), 20)}"


def _typed(line: JsonRecord, key: str, kind: type) -> Any:
    return value if isinstance(value := line.get(key), kind) else kind()


def _lines(path: Path) -> Iterator[JsonRecord | None]:
    """None for a damaged one."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:  # a run that resumes removes the steps after its checkpoint
        return
    for text in filter(bytes.strip, content.splitlines()):
        try:
            yield line if isinstance(line := json.loads(text), dict) and "text" in line else None
        except (ValueError, RecursionError):
            yield None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
