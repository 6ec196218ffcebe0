"""TRL-style `checkpoint-N` folders.

Each folder loads as a model or an adapter. Its `rollgrove/` subfolder holds everything that resuming needs.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.checkpoints import (
    CHECKSUMS_FILE,
    Checkpoint,
    DamagedCheckpoint,
    read_checkpoint,
    read_checksums,
    write_checksums,
)
from rollgrove.runs.files import DamagedFile
from rollgrove.runs.folder import FOLDER_FORMAT, RunFolder
from rollgrove.runs.identity import new_run_name
from rollgrove.utils.checksums import checksum_of_file, first_mismatch
from rollgrove.utils.text import print_text

FORMAT = 2
_SUBFOLDER = "rollgrove"
# This file says which run wrote the checkpoint, and when.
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
            if target.is_dir() and not _is_ours(target):  # a callback has written files there, so keep them
                shutil.copytree(target, folder, dirs_exist_ok=True)
            callback_files = set(folder.rglob("*"))
            save_model(folder)
            state.save_to_json(str(folder / _STATE_FILE))
            origin = {"format": FORMAT, "run": self.run_name, "written": time.time_ns()}
            files.write_text(folder / _SUBFOLDER / _ORIGIN_FILE, files.to_json(origin))
            if checkpoint:
                _copy_resume_state(self.run_folder, checkpoint, folder / _SUBFOLDER)
            if checkpoint and self.starting_adapter.exists():
                # With hard links, damage to one folder's copy would be damage to those of all checkpoints.
                shutil.copytree(self.starting_adapter, folder / _SUBFOLDER / _STARTING_ADAPTER)
            _write_folder_checksums(folder, callback_files)
        self.remove_old_checkpoints(save_total_limit, protected=[target, Path(state.best_model_checkpoint or target)])

    def remove_old_checkpoints(self, save_total_limit: int | None, protected: Sequence[Path]) -> None:
        """Remove the oldest checkpoints that are not `protected`, until at most `save_total_limit` are left."""
        if save_total_limit:
            existing = _list_checkpoints(self.path)
            removable = [path for path in existing if path not in protected]
            num_excess = max(0, len(existing) - save_total_limit)
            for path in removable[:num_excess]:
                files.remove(path)

    def has_checkpoint(self, global_step: int) -> bool:
        """Return whether this run has written `checkpoint-N`. An earlier run may have left a folder of that name."""
        return _read_origin(self.checkpoint_path(global_step)).get("run") == self.run_name

    def rewrite_state(self, state: TrainerState) -> None:
        """Update trainer_state.json, if this run has written a checkpoint for the current `global_step`."""
        path = self.checkpoint_path(state.global_step)
        if self.has_checkpoint(state.global_step):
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
    # Many scripts name the newest checkpoint themselves, with `get_last_checkpoint`.
    if existing and source.resolve() == existing[-1].resolve():
        source, checkpoint = _newest_intact(existing)
    else:
        checkpoint = verify_training_state(source)
    if not checkpoint:
        raise InputError(
            f"resume_from_checkpoint is {source}, which holds no training state to resume from. Pass a checkpoint-N "
            "folder that rollgrove wrote without save_only_model."
        )

    output = OutputDir(path, Path(_read_origin(source)["run"]).name)
    if not _ends_at(output.run_folder, checkpoint):
        # The original run has trained past this checkpoint, or its folder is gone or damaged. Continue in a new one.
        output = OutputDir(path, new_run_name())
        _copy_resume_state(source / _SUBFOLDER, checkpoint, output.run_folder)

    saved_adapter = source / _SUBFOLDER / _STARTING_ADAPTER
    if saved_adapter.exists() and not output.starting_adapter.exists():
        shutil.copytree(saved_adapter, output.starting_adapter)
    return output, TrainerState.load_from_json(str(source / _STATE_FILE))


def read_trainer_state(folder: Path) -> TrainerState | None:
    """Return the state in a `checkpoint-N` folder, or None if it is missing or can't be read."""
    try:
        return TrainerState.load_from_json(str(folder / _STATE_FILE))  # type: ignore[no-any-return]
    except (OSError, ValueError, TypeError):
        return None


def verify_training_state(folder: Path) -> Checkpoint | None:
    """Return the rollgrove checkpoint in a `checkpoint-N` folder, if it has one. Raise if it is damaged."""
    return _verify(folder, with_model=False)


def _newest_intact(folders: list[Path]) -> tuple[Path, Checkpoint | None]:
    """Return the last of `folders` that is intact, and its training state. The later ones are set aside."""
    damaged: list[DamagedCheckpoint] = []
    for with_model in (True, False):  # if none is whole, one that only lacks its copy of the model will do
        damaged = []
        for folder in reversed(folders):
            try:
                checkpoint = _verify(folder, with_model=with_model)
            except DamagedCheckpoint as error:
                damaged.append(error)
                continue
            if checkpoint is None and damaged:
                continue
            for damage in damaged:
                kept = files.set_aside(damage.path)
                message = f"{damage.description}. It is kept as {kept.name}, and the run resumes from {folder.name}."
                print_text(f"warning: {message}", error=True)
            return folder, checkpoint
    raise InputError(
        f"{'; '.join(damage.description for damage in damaged)}. There is no intact checkpoint, and nothing was "
        "changed. Restore one from a copy, or leave out resume_from_checkpoint to start again."
    )


def _verify(folder: Path, *, with_model: bool) -> Checkpoint | None:
    """Return the training state in a `checkpoint-N` folder, if it has one. Raise `DamagedCheckpoint` if it is damaged.

    Without `with_model`, only the files that resuming reads are checked.
    """
    if not _is_ours(folder):
        return None
    subfolder = folder / _SUBFOLDER
    steps = RunFolder(subfolder).list_steps("checkpoints")
    try:
        if files.read_json(subfolder / _ORIGIN_FILE, FORMAT)["format"] > 1:
            checksums = read_checksums(subfolder / CHECKSUMS_FILE)
            needed = {name: entry for name, entry in checksums.items() if name.startswith(f"{_SUBFOLDER}/")}
            problem = first_mismatch(folder, checksums if with_model else needed)
            if problem:
                raise DamagedCheckpoint(folder, problem)
        if not steps and (subfolder / "run.json").exists():
            raise DamagedCheckpoint(folder, "its training state is missing")
        if not steps:
            return None
        files.read_json(subfolder / "run.json", FOLDER_FORMAT)
    except DamagedFile as error:
        raise DamagedCheckpoint(folder, error.problem) from None

    if read_trainer_state(folder) is None:
        raise DamagedCheckpoint(folder, f"{_STATE_FILE} can't be read")
    try:
        return read_checkpoint(*steps[-1])
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(folder, error.problem) from None


def _write_folder_checksums(folder: Path, callback_files: set[Path]) -> None:
    """List the files that transformers and peft have written, and the copies from the run folder.

    The run's checkpoint has its own checksums. trainer_state.json has none, since an evaluation rewrites it.
    """
    left_out = {*callback_files, *(folder / _SUBFOLDER / "checkpoints").rglob("*"), folder / _STATE_FILE}
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path not in left_out]
    checksums = {str(path.relative_to(folder)): checksum_of_file(path) for path in paths}
    write_checksums(folder / _SUBFOLDER / CHECKSUMS_FILE, checksums)


def _ends_at(run_folder: Path, checkpoint: Checkpoint) -> bool:
    """Return whether the run folder is intact, and its newest checkpoint is the same as `checkpoint`."""
    folder = RunFolder(run_folder)
    steps = folder.list_steps("checkpoints")
    if not steps or steps[-1][0] != checkpoint.step:
        return False
    try:
        return folder.read_run_info() is not None and read_checkpoint(*steps[-1]).metrics == checkpoint.metrics
    except (DamagedCheckpoint, DamagedFile):
        return False


def _refuse_foreign_checkpoints(output_dir: Path) -> None:
    candidates = output_dir.glob("checkpoint-*")
    foreign = [path for path in candidates if (path / _STATE_FILE).exists() and not _is_ours(path)]
    if foreign:
        raise InputError(
            f"output_dir contains {foreign[-1].name} from another trainer. rollgrove can't resume it, and never "
            f"overwrites it. Choose another output_dir. To train those weights further, pass "
            f"model={str(foreign[-1])!r}."
        )


def _is_ours(checkpoint: Path) -> bool:
    """Return whether rollgrove wrote this folder. It looks for several files, since one may have been lost."""
    return any((checkpoint / _SUBFOLDER / name).exists() for name in (_ORIGIN_FILE, CHECKSUMS_FILE, "run.json"))


def _read_origin(checkpoint: Path) -> dict[str, Any]:
    """Return the contents of the checkpoint's origin.json, or an empty dict if it is missing or damaged."""
    try:
        return files.read_json(checkpoint / _SUBFOLDER / _ORIGIN_FILE, FORMAT)
    except DamagedFile:
        return {}


def _list_checkpoints(output_dir: Path) -> list[Path]:
    """Return the checkpoints that rollgrove wrote, oldest first.

    They are sorted by the time of writing. After a resume from an earlier checkpoint, the newest one need not have the
    highest number.
    """
    numbered = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(_is_ours, numbered), key=_time_of_writing)


def _time_of_writing(checkpoint: Path) -> int:
    return int(_read_origin(checkpoint).get("written") or (checkpoint / _SUBFOLDER).stat().st_mtime_ns)


def _copy_resume_state(run_folder: Path, checkpoint: Checkpoint, target: Path) -> None:
    """Copy the parts of a run folder that resuming from `checkpoint` needs."""
    # A checkpoint's files are large and never change, so the two folders share them if they can.
    shutil.copytree(checkpoint.path, target / "checkpoints" / checkpoint.path.name, copy_function=_link_or_copy)
    for name in ("run.json", "metrics.jsonl"):
        shutil.copy(run_folder / name, target / name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
