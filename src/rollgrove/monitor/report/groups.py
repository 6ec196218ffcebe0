"""Choosing the saved samples that a report shows, since a run can have gigabytes of them.

The unit is a group: the samples of one prompt in one step.
"""

import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_number, display_text, embedded_size
from rollgrove.runs.folder import RunFolder
from rollgrove.types import JsonRecord

# The subfolders of a run that hold samples, with their labels on the page.
_SUBFOLDER_LABELS = {"eval": "evaluation", "rollouts": "training"}
# Of the bytes that the report has for samples, evaluation samples may use this fraction. Training samples get the rest.
_EVAL_FRACTION = 0.3
# The limits on what is read from each subfolder. They also limit how long the end of a run waits for its report.
_MAX_FILES_READ = 500
_MAX_BYTES_READ = 150e6
# The largest file size is estimated from about this many files.
_FILES_MEASURED = 20

_MAX_SAMPLES_PER_GROUP = 64
_MAX_TURNS = 40
_MAX_REWARD_FIELDS = 20
_MAX_TEXT_CHARS = 8000
_MAX_GROUP_CHARS = 80_000
_MAX_SHORT_TEXT_CHARS = 300

StepFile = tuple[int, Path]
"""A step, and the file that holds its samples."""


@dataclass
class _Selection:
    """The groups that were chosen from one subfolder."""

    groups: list[dict[str, Any]] = field(default_factory=list)
    num_groups_read: int = 0
    num_damaged_lines: int = 0


def select_groups(folder: RunFolder, max_bytes: float) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the groups to show, in at most `max_bytes` of JSON, and notes on what was left out."""
    groups: list[dict[str, Any]] = []
    notes = []
    for subfolder, label in _SUBFOLDER_LABELS.items():
        step_files = folder.list_steps(subfolder)
        budget = max_bytes * _EVAL_FRACTION if subfolder == "eval" else max_bytes - embedded_size(groups)
        selection = _fill_budget(_choose_files(step_files), label, budget)
        groups += sorted(selection.groups, key=lambda group: group["step"])

        num_steps = len({group["step"] for group in selection.groups})
        if len(selection.groups) < selection.num_groups_read or num_steps < len(step_files):
            notes.append(
                f"The report shows {len(selection.groups):,} {label} groups, from {num_steps:,} of {len(step_files):,} "
                f"saved steps. It prefers the same prompts in every step. The other samples are in {subfolder}/."
            )
        if selection.num_damaged_lines:
            notes.append(f"{selection.num_damaged_lines:,} lines in {subfolder}/ can't be read, and are left out.")

    if any(group["size"] > _MAX_SAMPLES_PER_GROUP for group in groups):
        notes.append(f"Only the first {_MAX_SAMPLES_PER_GROUP} samples of a group are shown.")
    return groups, notes


def _choose_files(step_files: Sequence[StepFile]) -> list[StepFile]:
    """Return evenly spaced steps, within the reading limits. The list starts with the last step and the first step."""
    measured = step_files[:: len(step_files) // _FILES_MEASURED + 1]
    largest_size = max((_file_size(path) for _, path in measured), default=0)
    max_files = max(2, min(_MAX_FILES_READ, _MAX_BYTES_READ // max(1, largest_size)))
    stride = max(1, math.ceil(len(step_files) / max_files))
    return [*step_files[-1:], *step_files[:-1:stride]]


def _fill_budget(step_files: Sequence[StepFile], label: str, max_bytes: float) -> _Selection:
    """Take groups from each file until `max_bytes` are used.

    Each file may use an equal share of `max_bytes`, plus what the earlier files left unused. The first two files
    (the last and the first step) show one group even if it exceeds this allowance.
    """
    selection = _Selection()
    bytes_per_file = max_bytes / max(1, len(step_files))
    bytes_left = max_bytes
    allowance = 0.0
    for file_index, (step, path) in enumerate(step_files):
        records = list(_read_samples(path))
        record_groups = _split_into_groups(record for record in records if record is not None)
        selection.num_damaged_lines += records.count(None)
        selection.num_groups_read += len(record_groups)
        allowance += bytes_per_file

        # Sorting by a hash of the prompt gives the same order in every step, so the same prompts tend to be shown.
        record_groups.sort(key=lambda group_records: zlib.crc32(_prompt_id(group_records[0]).encode()))
        for group_index, group_records in enumerate(record_groups):
            group = _group_content(step, label, group_records)
            size = embedded_size(group) + 1  # one byte for the comma
            may_exceed_allowance = group_index == 0 and file_index < 2
            if size > bytes_left or (size > allowance and not may_exceed_allowance):
                break
            selection.groups.append(group)
            allowance -= size
            bytes_left -= size
    return selection


def _split_into_groups(records: Iterable[JsonRecord]) -> list[list[JsonRecord]]:
    """Split the samples of one step into groups.

    Two consecutive groups can have the same prompt, so sample number 0 also starts a new group.
    """
    groups: list[list[JsonRecord]] = []
    previous_prompt_id = None
    for record in records:
        prompt_id = _prompt_id(record)
        if record.get("sample") == 0 or prompt_id != previous_prompt_id:
            groups.append([])
        groups[-1].append(record)
        previous_prompt_id = prompt_id
    return groups


def _group_content(step: int, label: str, records: Sequence[JsonRecord]) -> dict[str, Any]:
    """Return a group in the form that web/samples.js reads."""
    first = records[0]
    shown_records = records[:_MAX_SAMPLES_PER_GROUP]
    max_chars = min(_MAX_TEXT_CHARS, _MAX_GROUP_CHARS // len(shown_records))
    return {
        "kind": label,
        "step": step,
        "dataset": display_text(first.get("dataset"), max_chars=80),
        "row": display_text(first.get("row_index"), max_chars=20),
        "prompt": display_text(first.get("prompt"), _MAX_TEXT_CHARS),
        "answer": display_text(first.get("answer"), _MAX_SHORT_TEXT_CHARS),
        # TTRL only: the number of samples that gave the majority answer, and the number in the majority vote.
        "votes": display_number(first.get("votes_for_answer")),
        "cast": display_number(first.get("votes_cast")),
        "size": len(records),
        "samples": [_sample_content(record, max_chars) for record in shown_records],
    }


def _sample_content(record: JsonRecord, max_chars: int) -> dict[str, Any]:
    """Return a sample in the form that web/samples.js reads. Empty entries are left out to save space."""
    turns = _turns_content(record, max_chars)
    sample = {
        "reward": display_number(record.get("reward")),
        "advantage": display_number(record.get("advantage")),
        "finish": display_text(record.get("finish_reason"), max_chars=20),
        "tokens": len(_get_or_empty(record, "tokens", list)),
        "text": None if turns else display_text(record.get("text"), max_chars),
        "turns": turns or None,
        "vote": display_text(record.get("vote"), _MAX_SHORT_TEXT_CHARS),
        "error": display_text(record.get("reward_error"), max_chars),
        "fields": _reward_fields_content(record) or None,
    }
    return {name: value for name, value in sample.items() if value is not None}


def _turns_content(record: JsonRecord, max_chars: int) -> list[list[str | None]]:
    """Return [role, content] for each turn of a multi-turn sample. A long episode loses its middle turns."""
    turns = [turn for turn in _get_or_empty(record, "turns", list) if isinstance(turn, dict)]
    if len(turns) > _MAX_TURNS:
        marker = {"role": "", "content": f"[{len(turns) - _MAX_TURNS} turns left out]"}
        half = _MAX_TURNS // 2
        turns = [*turns[:half], marker, *turns[-half:]]
    return [
        [display_text(turn.get("role"), max_chars=20), display_text(turn.get("content"), max_chars // len(turns))]
        for turn in turns
    ]


def _reward_fields_content(record: JsonRecord) -> list[list[Any]]:
    """Return [name, value] for each reward field of a sample."""
    fields = []
    for name, value in itertools.islice(_get_or_empty(record, "reward_fields", dict).items(), _MAX_REWARD_FIELDS):
        shown_value = display_number(value) if is_number(value) else display_text(value, _MAX_SHORT_TEXT_CHARS)
        fields.append([display_text(name, max_chars=80), shown_value])
    return fields


def _prompt_id(record: JsonRecord) -> str:
    dataset = display_text(record.get("dataset"), max_chars=80)
    row_index = display_text(record.get("row_index"), max_chars=20)
    return f"{dataset} row {row_index}"


def _get_or_empty(record: JsonRecord, key: str, container_type: type) -> Any:
    """Return `record[key]` if it has the given type, and an empty container of that type otherwise."""
    value = record.get(key)
    return value if isinstance(value, container_type) else container_type()


def _read_samples(path: Path) -> Iterator[JsonRecord | None]:
    """Yield the samples of a JSONL file, and None for each damaged line."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:  # a resuming run has just removed the steps after its checkpoint
        return
    for line in content.splitlines():
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        is_sample = isinstance(record, dict) and "text" in record
        yield record if is_sample else None


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
