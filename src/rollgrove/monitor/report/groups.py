"""Choosing the saved samples that a report shows, since a run can have gigabytes of them.

The unit is a group: the samples of one prompt in one step. A step is shown with its worst and its best completion and
a failure, or not at all.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.monitor.report.encoding import display_text, embedded_size, exact_number
from rollgrove.monitor.report.samples import as_candidate, group_content, is_version_1
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.samples import join_branches
from rollgrove.runs.thinning import prioritize
from rollgrove.types import JsonRecord


class _Kind(NamedTuple):
    """A subfolder that holds samples, with its label on the page and the names of its metrics."""

    subfolder: str
    label: str
    reward_metric: str
    failures_metric: str
    groups_metric: str


_EVALUATION = _Kind("eval", "evaluation", "eval/reward", "eval/failed", "eval/prompts")
_TRAINING = _Kind("rollouts", "training", "reward/mean", "reward/failed", "prompts")

# Of the bytes that the report has for samples, evaluation samples may use this fraction. Training samples get the rest.
_EVAL_FRACTION = 0.3
# Of the bytes of each kind, the last step may use at least this fraction, since it is the one that people read most.
_LAST_STEP_FRACTION = 0.35
# Any other step may use at least this fraction. In a long run, that leaves out more steps and cuts fewer texts.
_MIN_STEP_FRACTION = 1 / 16
# A step's smallest selection: the three essential groups, and one prompt that can be followed from step to step.
_MIN_GROUPS_PER_STEP = 4
_MAX_FAILED_STEPS_PREFERRED = 3

# The limits on what is read from each subfolder. They also limit how long the end of a run waits for its report.
MAX_FILES_READ = 500
MAX_BYTES_READ = 150e6
# The largest file size is estimated from about this many files.
_FILES_MEASURED = 20


def select_groups(
    folder: RunFolder, history: Sequence[JsonRecord], max_bytes: float, best_step: int | None = None
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the steps to show with their groups, in at most `max_bytes` of JSON, and notes on what was left out."""
    metrics_by_step = {record["step"]: record for record in history}
    steps: list[dict[str, Any]] = []
    notes = []
    for kind in (_EVALUATION, _TRAINING):
        budget = max_bytes * _EVAL_FRACTION if kind is _EVALUATION else max_bytes - embedded_size(steps)
        selector = _StepSelector(kind, dict(folder.list_steps(kind.subfolder)), metrics_by_step, budget, best_step)
        selector.fill()
        steps += sorted(selector.steps, key=lambda step: step["step"])
        notes += selector.notes()
    return steps, notes


@dataclass
class _StepSelector:
    """The selection of steps and groups from one subfolder."""

    kind: _Kind
    files: dict[int, Path]
    metrics_by_step: dict[int, JsonRecord]
    max_bytes: float
    best_step: int | None

    steps: list[dict[str, Any]] = field(default_factory=list)
    _used_bytes: int = 0
    _num_damaged_lines: int = 0

    def fill(self) -> None:
        """Take the last step, then the other notable ones, and then evenly spaced steps, until the bytes are used."""
        if not self.files:
            return
        last_step, *notable_steps = self._notable_steps()
        other_steps = [step for step in self._evenly_spaced_steps() if step not in (last_step, *notable_steps)]
        num_steps_left = len(notable_steps) + len(other_steps)

        share = self.max_bytes * max(_LAST_STEP_FRACTION, 1 / (1 + num_steps_left))
        self._add_step(last_step, share, share)
        share = (self.max_bytes - self._used_bytes) / max(1, num_steps_left)
        room = max(share, self.max_bytes * _MIN_STEP_FRACTION)
        for step in notable_steps:
            self._add_step(step, share, room)

        # A step that needs more than its share borrows from the steps after it, which are skipped.
        share = (self.max_bytes - self._used_bytes) / max(1, len(other_steps))
        allowance = 0.0
        for step in other_steps:
            allowance += share
            if allowance > 0:
                allowance -= self._add_step(step, allowance, max(allowance, room))

    def notes(self) -> list[str]:
        label = self.kind.label
        subfolder = self.kind.subfolder
        num_shown = sum(len(step["groups"]) for step in self.steps)
        notes = []
        if len(self.steps) < len(self.files) or num_shown < sum(step["numSaved"] for step in self.steps):
            notes.append(
                f"The report shows {num_shown:,} {label} groups, from {len(self.steps):,} of {len(self.files):,} saved "
                f"steps. The other samples are in {subfolder}/."
            )
        num_thinned = sum(step["numSaved"] < (step["numGroups"] or 0) for step in self.steps)
        if num_thinned:
            notes.append(
                f"In {num_thinned:,} of the {label} steps shown, log.rollout_mb kept some groups from being saved."
            )
        if self._num_damaged_lines:
            notes.append(f"{self._num_damaged_lines:,} lines in {subfolder}/ can't be read, and are left out.")
        return notes

    def _notable_steps(self) -> list[int]:
        """Return the last step, the first, the best, those with the extreme rewards, and those that failed most."""
        best = [step for step in self.files if step == self.best_step]
        rewards = self._metric_by_step(self.kind.reward_metric)
        by_reward = sorted(rewards, key=rewards.__getitem__)
        failures = self._metric_by_step(self.kind.failures_metric)
        by_failures = sorted(filter(failures.get, failures), key=failures.__getitem__)
        most_failed = by_failures[-_MAX_FAILED_STEPS_PREFERRED:]
        steps = [max(self.files), min(self.files), *best, *by_reward[:1], *by_reward[-1:], *most_failed]
        return list(dict.fromkeys(steps))

    def _metric_by_step(self, name: str) -> dict[int, float]:
        values: dict[int, Any] = {step: self.metrics_by_step.get(step, {}).get(name) for step in self.files}
        return {step: value for step, value in values.items() if is_number(value)}

    def _evenly_spaced_steps(self) -> list[int]:
        """Return as many steps as the reading limits allow."""
        steps = sorted(self.files)
        largest_size = max(file_size(self.files[step]) for step in steps[:: len(steps) // _FILES_MEASURED + 1])
        max_files = max(2, min(MAX_FILES_READ, MAX_BYTES_READ // max(1, largest_size)))
        return steps[:: math.ceil(len(steps) / max_files)]

    def _add_step(self, step: int, share: float, room: float) -> int:
        """Add a step, and return its size. Its smallest selection may use `room` bytes, and further groups `share`."""
        lines = list(read_samples(self.files[step]))
        self._num_damaged_lines += lines.count(None)
        groups = split_into_groups(record for record in lines if record is not None)
        if not groups:
            return 0

        first = groups[0][0]
        metrics = self.metrics_by_step.get(step, {})
        content: dict[str, Any] = {
            "kind": self.kind.label,
            "step": step,
            "numGroups": exact_number(first.get("step_groups", metrics.get(self.kind.groups_metric))),
            "numSaved": len(groups),
            "numResampled": exact_number(metrics.get("resample/drawn")) if self.kind is _TRAINING else None,
            "isVersion1": is_version_1(first),
            "groups": _choose_groups(groups, share, room),
        }
        size = embedded_size(content) + 1  # one byte for the comma
        if self._used_bytes + size <= self.max_bytes:
            self.steps.append(content)
            self._used_bytes += size
        return size


def _choose_groups(groups: Sequence[Sequence[JsonRecord]], share: float, room: float) -> list[dict[str, Any]]:
    """Return the contents of the most wanted groups of a step, in the order in which they were saved."""
    priorities = prioritize([as_candidate(_prompt_id(records[0]), records) for records in groups])
    max_group_bytes = room / min(len(groups), _MIN_GROUPS_PER_STEP)
    chosen: list[dict[str, Any]] = []
    size = 0
    for index in (*priorities.essential, *priorities.others):
        group = {"index": index, **group_content(groups[index], max_group_bytes)}
        size += embedded_size(group)
        if size > share and len(chosen) >= _MIN_GROUPS_PER_STEP:
            break
        chosen.append(group)
    return sorted(chosen, key=lambda group: group["index"])


def split_into_groups(records: Iterable[JsonRecord]) -> list[list[JsonRecord]]:
    """Split the lines of one step into groups, with one record for each sample.

    Two consecutive groups can have the same prompt, so sample number 0 also starts a new group.
    """
    groups: list[list[JsonRecord]] = []
    previous_prompt_id = None
    for record in join_branches(records):
        prompt_id = _prompt_id(record)
        if record.get("sample") == 0 or prompt_id != previous_prompt_id:
            groups.append([])
        groups[-1].append(record)
        previous_prompt_id = prompt_id
    return groups


def _prompt_id(record: JsonRecord) -> str:
    dataset = display_text(record.get("dataset"), max_chars=80)
    row_index = display_text(record.get("row_index"), max_chars=20)
    return f"{dataset} row {row_index}"


def read_samples(path: Path) -> Iterator[JsonRecord | None]:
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


def file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
