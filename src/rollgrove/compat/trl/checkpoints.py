"""`checkpoint-N` folders. Each loads as a model or an adapter, and its rollgrove/ holds what resuming needs."""

import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.identity import new_run_name

FORMAT = 1
_OURS, _ORIGIN, _ADAPTER, _STATE = "rollgrove", "origin.json", "starting-adapter", "trainer_state.json"


@dataclass(frozen=True)
class Output:
    """A program's `output_dir`, and one run in it."""

    folder: Path
    name: str

    @property
    def run(self) -> Path:
        return self.folder / _OURS / self.name

    @property
    def starting_adapter(self) -> Path:
        return self.run.with_name(f"{self.name}-{_ADAPTER}")

    def write(
        self, checkpoint: Checkpoint | None, state: TrainerState, save_model: Callable[[Path], None], keep: int | None
    ) -> None:
        with files.new_folder(target := self.path_of(state.global_step)) as folder:
            if target.is_dir() and not _origin(target):  # a callback has put files there
                shutil.copytree(target, folder, dirs_exist_ok=True)
            save_model(folder)
            state.save_to_json(str(folder / _STATE))
            origin = {"format": FORMAT, "run": self.name, "written": time.time_ns()}
            files.write_text(folder / _OURS / _ORIGIN, files.to_json(origin))
            if checkpoint:
                _carry(self.run, checkpoint, folder / _OURS)
            if checkpoint and self.starting_adapter.exists():
                shutil.copytree(self.starting_adapter, folder / _OURS / _ADAPTER, copy_function=_link)
        present = _checkpoints(self.folder)
        spare = [path for path in present if path != target and str(path) != state.best_model_checkpoint]
        for path in spare[: max(0, len(present) - keep)] if keep else ():
            files.remove(path)

    def rewrite_state(self, state: TrainerState) -> None:
        if _origin(path := self.path_of(state.global_step)).get("run") == self.name:
            state.save_to_json(str(temporary := files.temporary_path(path / _STATE)))
            temporary.replace(path / _STATE)

    def path_of(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"


def open_output(folder: Path, resume: str | os.PathLike[str] | bool | None) -> tuple[Output, TrainerState]:
    present = _checkpoints(folder)
    if foreign := [path for path in folder.glob("checkpoint-*") if (path / _STATE).exists() and not _origin(path)]:
        raise InputError(
            f"output_dir has {foreign[-1].name} of another trainer, which can't be resumed and is never overwritten. "
            f"Choose another output_dir; model={str(foreign[-1])!r} trains those weights further."
        )
    if not resume:
        return Output(folder, new_run_name()), TrainerState()
    if resume is True and not present:
        raise InputError(f"resume_from_checkpoint is True, but {folder} has no checkpoint. Leave it out.")
    source = present[-1] if resume is True else Path(resume)
    if not (checkpoint := RunFolder(source / _OURS).latest_checkpoint()):
        raise InputError(
            f"resume_from_checkpoint is {source}, which holds nothing to resume from. It should be a checkpoint-N "
            "that rollgrove wrote without save_only_model."
        )
    output = Output(folder, Path(_origin(source)["run"]).name)
    latest = RunFolder(output.run).latest_checkpoint()
    if not latest or (latest.step, latest.metrics) != (checkpoint.step, checkpoint.metrics):
        output = Output(folder, new_run_name())  # the run has gone on from there, or is elsewhere
        _carry(source / _OURS, checkpoint, output.run)
    if (source / _OURS / _ADAPTER).exists() and not output.starting_adapter.exists():
        shutil.copytree(source / _OURS / _ADAPTER, output.starting_adapter, copy_function=_link)
    return output, TrainerState.load_from_json(str(source / _STATE))


def _origin(checkpoint: Path) -> dict[str, Any]:
    """Empty for a folder that is not ours."""
    return files.read_json(path, FORMAT) if (path := checkpoint / _OURS / _ORIGIN).exists() else {}


def _checkpoints(folder: Path) -> list[Path]:
    """Ours, oldest first. After a run from an earlier one, that is not the order of their numbers."""
    found = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(_origin, found), key=lambda path: _origin(path)["written"])


def _carry(run: Path, checkpoint: Checkpoint, to: Path) -> None:
    shutil.copytree(checkpoint.path, to / "checkpoints" / checkpoint.path.name, copy_function=_link)
    for name in ("run.json", "metrics.jsonl"):
        shutil.copy(run / name, to / name)


def _link(source: str, target: str) -> None:
    """A checkpoint's files never change, so two folders can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
