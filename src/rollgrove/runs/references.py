"""How users name a run or one of its steps: `RUN`, `RUN:20`, `RUN:best`, or the folder of a checkpoint."""

# ruff: noqa: PTH100, PTH111, PTH112
# This file uses os.path, because Path's methods can raise on an invalid or very long name.

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rollgrove.errors import InputError
from rollgrove.runs.best import read_best
from rollgrove.runs.folder import Checkpoint, RunFolder, read_checkpoint
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class RunReference:
    """A run, and the step of it that the user has named."""

    run: RunFolder
    step: int | None = None
    """None if the user has named the whole run."""

    def checkpoint(self) -> Checkpoint:
        """Verify and return the checkpoint of the step. For a whole run, return the newest intact checkpoint."""
        if self.step is None:
            checkpoint = self.run.latest_checkpoint()
            if checkpoint is None:
                raise InputError(f"{self.run.path} has no checkpoint. Train it until a step is saved.")
            return checkpoint

        paths = dict(self.run.list_steps("checkpoints"))
        if self.step not in paths:
            raise InputError(
                f"{self.run.path} has no checkpoint of step {self.step}. {_saved_steps(self.run)} "
                "checkpoint.every and checkpoint.keep decide which steps a run keeps."
            )
        return read_checkpoint(self.step, paths[self.step])


def find_run(name: str | os.PathLike[str]) -> RunReference | None:
    """Return the run and the step that `name` refers to, or None if it refers to no run."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if RunFolder(path).has_run:  # This comes first, because the name of a folder may have a colon.
        return RunReference(RunFolder(path))

    run = RunFolder(path.parent.parent)
    if path.parent.name == "checkpoints" and run.has_run:
        match = re.fullmatch("step-([0-9]+)", path.name)
        if not match:
            raise InputError(f"{run.path} has no checkpoint {excerpt(path.name)}. {_saved_steps(run)}")
        return RunReference(run, int(match[1]))

    folder, _, step = os.fspath(name).rpartition(":")
    run = RunFolder(Path(os.path.abspath(os.path.expanduser(folder))))
    if not folder or not run.has_run:
        return None
    return RunReference(run, _step_named(step, run))


def require_run(name: str | os.PathLike[str]) -> RunReference:
    """Return the run and the step that `name` refers to. Raise InputError if it refers to no run."""
    reference = find_run(name)
    if reference is None:
        problem = "has no run.json, so it is not a run" if os.path.isdir(name) else "is not the folder of a run"
        raise InputError(f"{os.fspath(name)} {problem}. Name a run's output folder, as RUN, RUN:STEP or RUN:best.")
    return reference


def _step_named(text: str, run: RunFolder) -> int:
    """Return the step that `text`, the part after the colon, names."""
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    if text != "best":
        raise InputError(f"{excerpt(text)} is not a step of {run.path}. Write a number or best. {_saved_steps(run)}")
    best = read_best(run.path)
    if best is None:
        raise InputError(
            f"{run.path} has no best step. A run selects one if it has checkpoint.keep_best, such as "
            f"checkpoint.keep_best=eval/reward. {_saved_steps(run)}"
        )
    return best.step


def _saved_steps(run: RunFolder) -> str:
    steps = ", ".join(str(step) for step, _ in run.list_steps("checkpoints"))
    return f"Saved steps: {steps or 'none'}."
