"""Opening a run folder for a report: its metrics, its parent and its best step."""

import os
from dataclasses import dataclass
from pathlib import Path

from rollgrove.errors import InputError
from rollgrove.runs.best import BestStep, read_best
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import LOCK_NAME
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.types import JsonRecord


@dataclass(frozen=True, eq=False)
class ReportedRun:
    """What several parts of a report need to know about a run."""

    folder: RunFolder
    metrics_by_step: dict[int, JsonRecord]
    parent: Parent | None
    best: BestStep | None
    notes: list[str]
    """A sentence for each file that is damaged."""

    @property
    def history(self) -> list[JsonRecord]:
        return list(self.metrics_by_step.values())

    @property
    def fork_step(self) -> int:
        """The last step that the run has inherited from its parent, or -1 if it is not a branch."""
        return self.parent.step if self.parent else -1


def open_run(path: Path) -> ReportedRun:
    """Read the run in the folder `path`. It may still be training, or may come from another machine."""
    folder = RunFolder(path)
    run_info = folder.read_run_info()
    if run_info is None:
        raise InputError(f"{path} is not a run folder: it has no run.json. {_suggest_run_folder(path)}")
    history = folder.history(skip_damaged=True)
    if not all(type(record.get("step")) is int for record in history):
        raise InputError(f"{path / 'metrics.jsonl'} has a line without a step. Remove that line.")

    notes = [f"{name} has damaged lines, which are left out." for name in folder.damaged_logs()]
    try:
        best = read_best(path)
    except InputError as error:
        best = None
        notes.append(f"The best step is not marked. {error}")
    return ReportedRun(folder, {record["step"]: record for record in history}, read_parent(run_info), best, notes)


def _suggest_run_folder(path: Path) -> str:
    # os.path.isdir never raises, while Path.is_dir does for some errors.
    run_files = sorted(path.glob("*/run.json")) if os.path.isdir(path) else []  # noqa: PTH112
    if run_files:
        return f"Pass one of the run folders in it, such as {run_files[-1].parent}."
    if os.path.lexists(path / LOCK_NAME):
        return "Its run is still loading the model, or was killed while it did, as happens when the memory runs out."
    return "Pass the `output` folder of a run that has started."
