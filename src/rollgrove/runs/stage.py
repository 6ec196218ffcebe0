"""A later stage (`train --from`, to or from SFT or distillation): its entry in run.json, and its initial weights.

A stage is a new run that begins at step 1, with the weights of another run's checkpoint. Its config still names the
base model, so a copy of those weights is laid over the base model each time that the stage starts or resumes.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollgrove.errors import InputError
from rollgrove.runs.checkpoints import CHECKSUMS_FILE, read_checksums
from rollgrove.runs.files import DamagedFile
from rollgrove.utils.checksums import first_mismatch
from rollgrove.utils.logs import log_phase

logger = logging.getLogger(__name__)

_PRESETS_WITHOUT_RL = ("sft", "distill")


@dataclass(frozen=True)
class Stage:
    """The checkpoint whose weights a stage began with. Its run may have been moved or deleted since."""

    path: str
    step: int
    algorithm: str
    """The `algorithm.name` of that run."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self) -> str:
        return f"the weights of {self.path} ({self.algorithm}) at step {self.step}"


def begins_stage(parent_algorithm: str, algorithm: str) -> bool:
    """Return whether `train --from` between these two values of `algorithm.name` begins a stage, and not a branch."""
    if parent_algorithm == algorithm:
        return False
    return parent_algorithm in _PRESETS_WITHOUT_RL or algorithm in _PRESETS_WITHOUT_RL


def read_stage(run_info: Mapping[str, Any] | None) -> Stage | None:
    """Return the entry `stage` of `run_info`, the content of run.json. A branch of a stage has that stage's."""
    entry = (run_info or {}).get("stage")
    return Stage(entry["path"], entry["step"], entry["algorithm"]) if entry else None


def verify_initial_weights(folder: Path, stage: Stage) -> None:
    """Raise unless `folder`, a run's `initial_weights/`, is as it was written. This reads all of its files."""
    problem: str | None = "the folder is missing"
    if folder.is_dir():
        try:
            with log_phase(logger, "verifying the initial weights"):
                problem = first_mismatch(folder, read_checksums(folder / CHECKSUMS_FILE))
        except DamagedFile as error:
            problem = error.problem
    if problem:
        raise InputError(
            f"{folder} should have {stage.describe()}, with which this run begins, but {problem}. Restore it from a "
            f"copy, or start the stage again with --from {stage.path}:{stage.step}. If the run has made a step, that "
            "needs another output."
        )
