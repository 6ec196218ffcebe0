"""TRL-style `checkpoint-N` folders.

Each folder loads as a model or an adapter. Its `rollgrove/` subfolder holds everything that resuming needs.
"""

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
_SUBFOLDER = "rollgrove"
# This file says which run wrote the checkpoint, and when. A checkpoint without it comes from another trainer.
_ORIGIN_FILE = "origin.json"
_STARTING_ADAPTER = "starting-adapter"
_STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class OutputDir:
    """The script's `output_dir`, together with the name of the run that writes to it."""

    path: Path
    run_name: str

    @property
    def run_folder(self) -> Path:
        return self.path / _SUBFOLDER / self.run_name

    @property
    def starting_adapter(self) -> Path:
        """The folder of the LoRA adapter as it was before training. The run loads its adapter from there."""
        return self.run_folder.with_name(f"{self.run_name}-{_STARTING_ADAPTER}")

    def checkpoint_path(self, global_step: int) -> Path:
        return self.path / f"checkpoint-{global_step}"

    def write_checkpoint(
        self,
        checkpoint: Checkpoint | None,
        state: TrainerState,
        save_model: Callable[[Path], None],
        save_total_limit: int | None,
    ) -> None:
        """Write `checkpoint-N` for the current `global_step`, and keep at most `save_total_limit` of them.

        `checkpoint` is the run's own checkpoint. Under `save_only_model` it is None: such a folder can't be resumed.
        """
        target = self.checkpoint_path(state.global_step)
        with files.new_folder(target) as folder:
            if target.is_dir() and not _read_origin(target):  # a callback has written files there, so keep them
                shutil.copytree(target, folder, dirs_exist_ok=True)
            save_model(folder)
            state.save_to_json(str(folder / _STATE_FILE))
            origin = {"format": FORMAT, "run": self.run_name, "written": time.time_ns()}
            files.write_text(folder / _SUBFOLDER / _ORIGIN_FILE, files.to_json(origin))
            if checkpoint:
                _copy_resume_state(self.run_folder, checkpoint, folder / _SUBFOLDER)
            if checkpoint and self.starting_adapter.exists():
                _link_tree(self.starting_adapter, folder / _SUBFOLDER / _STARTING_ADAPTER)

        existing = _list_checkpoints(self.path)
        if save_total_limit:
            removable = [path for path in existing if path != target and str(path) != state.best_model_checkpoint]
            num_excess = max(0, len(existing) - save_total_limit)
            for path in removable[:num_excess]:
                files.remove(path)

    def rewrite_state(self, state: TrainerState) -> None:
        """Update trainer_state.json, if this run has written a checkpoint for the current `global_step`."""
        path = self.checkpoint_path(state.global_step)
        if _read_origin(path).get("run") == self.run_name:
            temporary = files.temporary_path(path / _STATE_FILE)
            state.save_to_json(str(temporary))
            temporary.replace(path / _STATE_FILE)


def open_output_dir(path: Path, resume: str | os.PathLike[str] | bool | None) -> tuple[OutputDir, TrainerState]:
    """Return the output folder and the initial state for `train(resume_from_checkpoint=resume)`."""
    existing = _list_checkpoints(path)
    _refuse_foreign_checkpoints(path)
    if not resume:
        return OutputDir(path, new_run_name()), TrainerState()
    if resume is True and not existing:
        raise InputError(f"resume_from_checkpoint is True, but {path} has no checkpoint. Leave the argument out.")

    source = existing[-1] if resume is True else Path(resume)
    checkpoint = RunFolder(source / _SUBFOLDER).latest_checkpoint()
    if not checkpoint:
        raise InputError(
            f"resume_from_checkpoint is {source}, which holds no training state to resume from. Pass a checkpoint-N "
            "folder that rollgrove wrote without save_only_model."
        )

    output = OutputDir(path, Path(_read_origin(source)["run"]).name)
    latest = RunFolder(output.run_folder).latest_checkpoint()
    if not latest or (latest.step, latest.metrics) != (checkpoint.step, checkpoint.metrics):
        # The original run has trained past this checkpoint, or its folder is not here. Continue in a new run folder.
        output = OutputDir(path, new_run_name())
        _copy_resume_state(source / _SUBFOLDER, checkpoint, output.run_folder)

    saved_adapter = source / _SUBFOLDER / _STARTING_ADAPTER
    if saved_adapter.exists() and not output.starting_adapter.exists():
        _link_tree(saved_adapter, output.starting_adapter)
    return output, TrainerState.load_from_json(str(source / _STATE_FILE))


def _refuse_foreign_checkpoints(output_dir: Path) -> None:
    candidates = output_dir.glob("checkpoint-*")
    foreign = [path for path in candidates if (path / _STATE_FILE).exists() and not _read_origin(path)]
    if foreign:
        raise InputError(
            f"output_dir contains {foreign[-1].name} from another trainer. rollgrove can't resume it, and never "
            f"overwrites it. Choose another output_dir. To train those weights further, pass "
            f"model={str(foreign[-1])!r}."
        )


def _read_origin(checkpoint: Path) -> dict[str, Any]:
    """Return the contents of the checkpoint's origin.json, or an empty dict if rollgrove did not write the folder."""
    path = checkpoint / _SUBFOLDER / _ORIGIN_FILE
    if not path.exists():
        return {}
    return files.read_json(path, FORMAT)


def _list_checkpoints(output_dir: Path) -> list[Path]:
    """Return the checkpoints that rollgrove wrote, oldest first.

    They are sorted by the time of writing. After a resume from an earlier checkpoint, the newest one need not have the
    highest number.
    """
    numbered = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(_read_origin, numbered), key=lambda path: _read_origin(path)["written"])


def _copy_resume_state(run_folder: Path, checkpoint: Checkpoint, target: Path) -> None:
    """Copy the parts of a run folder that resuming from `checkpoint` needs."""
    _link_tree(checkpoint.path, target / "checkpoints" / checkpoint.path.name)
    for name in ("run.json", "metrics.jsonl"):
        shutil.copy(run_folder / name, target / name)


def _link_tree(source: Path, target: Path) -> None:
    """Copy a folder with hard links if possible. Checkpoint files never change, so two folders can share them."""
    shutil.copytree(source, target, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
