"""A checkpoint's folder: its state.json, and the checksums by which damage is found before the checkpoint is loaded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.files import DamagedFile
from rollgrove.types import Metrics
from rollgrove.utils.checksums import Checksums, checksum_of_parts, first_mismatch
from rollgrove.utils.logs import log_phase

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 2
CHECKSUMS_FORMAT = 1
CHECKSUMS_FILE = "checksums.json"
_STATE_FILE = "state.json"


class DamagedCheckpoint(InputError):
    """A checkpoint with a file that is missing, cut off or changed."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {problem}. Restore it from a copy, or use another one.")
        self.path = path
        self.problem = problem
        self.description = f"the checkpoint {path} is damaged: {problem}"


@dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint, with the content of its state.json."""

    path: Path
    step: int
    metrics: Metrics
    """The step's metrics record. It is stored here because metrics.jsonl gets it only after saving and evaluating."""
    state: Mapping[str, Any]
    """The training loop's state other than tensors, such as the prompts that were started but not yet trained on."""
    skipped: tuple[tuple[Path, str], ...] = ()
    """The newer checkpoints that are damaged, each with a sentence that says how."""

    @property
    def notices(self) -> list[str]:
        return [f"{damage}. The checkpoint of step {self.step} is used instead." for _, damage in self.skipped]


def write_state(folder: Path, checkpoint: Checkpoint, tensor_checksums: Checksums) -> None:
    """Complete a folder that has the checkpoint's tensors, with state.json and the checksums of all files."""
    content = {
        "format": CHECKPOINT_FORMAT,
        "step": checkpoint.step,
        "metrics": checkpoint.metrics,
        "state": checkpoint.state,
    }
    state = files.to_json(content).encode()
    (folder / _STATE_FILE).write_bytes(state)
    write_checksums(folder / CHECKSUMS_FILE, {_STATE_FILE: checksum_of_parts([state]), **tensor_checksums})


def write_checksums(path: Path, checksums: Checksums) -> None:
    files.write_text(path, files.to_json({"format": CHECKSUMS_FORMAT, "files": checksums}))


def read_checksums(path: Path) -> Checksums:
    """Return what `write_checksums` has stored. Raise `DamagedFile` if it is missing or damaged."""
    checksums = files.read_json(path, CHECKSUMS_FORMAT).get("files")
    try:
        return {name: {"bytes": int(entry["bytes"]), "xxh3": entry["xxh3"]} for name, entry in checksums.items()}  # type: ignore[union-attr]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DamagedFile(path, "is not a list of checksums") from None


def read_checkpoint(step: int, path: Path) -> Checkpoint:
    """Verify a checkpoint, which reads all of its files, and return it. Raise `DamagedCheckpoint` if it is damaged."""
    try:
        content = files.read_json(path / _STATE_FILE, CHECKPOINT_FORMAT)
        if content["format"] == 1 and not (path / CHECKSUMS_FILE).exists():
            problem = _problem_without_checksums(path)
        else:
            with log_phase(logger, f"verifying the checkpoint of step {step}"):
                problem = first_mismatch(path, read_checksums(path / CHECKSUMS_FILE))
    except DamagedFile as error:
        problem = error.problem
    if problem:
        raise DamagedCheckpoint(path, problem)
    if "metrics" not in content or "state" not in content:
        raise DamagedCheckpoint(path, f"{_STATE_FILE} is incomplete")
    return Checkpoint(path, step, content["metrics"], content["state"])


def peek_state(path: Path) -> Mapping[str, Any]:
    """Return the training loop's state in a checkpoint, without verifying it. It is empty if it can't be read."""
    try:
        state = files.read_json(path / _STATE_FILE, CHECKPOINT_FORMAT).get("state")
    except DamagedFile:
        return {}
    return state if isinstance(state, dict) else {}


def newest_intact(checkpoints: Sequence[tuple[int, Path]], advice: str) -> Checkpoint:
    """Return the last intact one of `checkpoints`, which are pairs of a step and a folder. Older ones are not read.

    If all are damaged, raise an error that ends with `advice`.
    """
    skipped: list[tuple[Path, str]] = []
    for step, path in reversed(checkpoints):
        try:
            return replace(read_checkpoint(step, path), skipped=tuple(skipped))
        except DamagedCheckpoint as error:
            skipped.append((path, error.description))
    damage = "; ".join(description for _, description in skipped)
    raise InputError(f"{damage}. There is no intact checkpoint, and nothing was changed. {advice}")


def _problem_without_checksums(folder: Path) -> str | None:
    """Check a checkpoint of format 1. This finds missing and cut-off files, but not changed values in a tensor."""
    num_files = max(1, len(list(folder.glob("tensors-*.safetensors"))))
    for number in range(num_files):
        name = f"tensors-{number:04}.safetensors"
        try:
            with safe_open(folder / name, "numpy") as file:
                tensor_names = file.keys()
        except (SafetensorError, OSError) as error:
            return f"{name} can't be read ({error})"
    if "fingerprint" not in tensor_names:  # it is the last tensor that is saved
        return f"the file after {name} is missing"
    return None
