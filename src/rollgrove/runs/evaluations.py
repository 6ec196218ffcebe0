"""Where `rollgrove eval` finds a run's weights, and where it leaves its results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON, Config, load_config
from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.folder import Checkpoint, RunFolder, read_checkpoint, writable_folder, write_config
from rollgrove.runs.identity import new_run_name
from rollgrove.runs.samples import sample_lines
from rollgrove.types import Group
from rollgrove.utils.redaction import Redactor

EVALUATION_FORMAT = 1


@dataclass(frozen=True)
class TrainedWeights:
    """Weights that a run has left."""

    run: RunFolder
    checkpoint: Checkpoint | None
    """None for the result of a finished run."""
    is_chosen: bool = False

    @property
    def step(self) -> int | None:
        return self.checkpoint.step if self.checkpoint else (self.run.summary() or {}).get("steps")


def find_trained_weights(path: Path) -> TrainedWeights | None:
    """`path` may be a run, which stands for its newest weights, or one of its checkpoints."""
    if (run := RunFolder(path.absolute())).has_run:
        return TrainedWeights(run, None if run.is_finished() else run.latest_checkpoint())
    if path.absolute().parent.name != "checkpoints" or not (run := RunFolder(path.absolute().parent.parent)).has_run:
        return None
    saved = {each.name: (step, each) for step, each in run.list_steps("checkpoints")}
    if path.name not in saved:
        raise InputError(f"{run.path} has no checkpoint {path.name}. It has {', '.join(saved) or 'none'}.")
    return TrainedWeights(run, read_checkpoint(*saved[path.name]), is_chosen=True)


def config_for(trained: TrainedWeights, config: Config) -> Config:
    """Its model is the one to score, once any checkpoint has been laid over it."""
    folder, checkpoint = trained.run, trained.checkpoint
    if checkpoint and config.model.path != FROM_PYTHON:
        return config
    if config.model.lora and not config.model.lora.merge and folder.adapter.is_dir():
        lora = {"adapter": folder.adapter, "quantize": config.model.lora.quantize}
        return load_config(config, {"model.lora": lora})
    if not folder.model.is_dir() or (checkpoint and config.model.lora):
        raise InputError(
            f"{folder.path} has no model/ and no checkpoint that can be loaded yet. Let the run go on first."
        )
    return load_config(config, {"model.path": folder.model, "model.lora": None})


def evaluation_folder(run: Path | None, output: str | None) -> Path:
    """A config's own `output` is for its training run, so only one that is named for the evaluation is used."""
    path = writable_folder(
        output or (run / "evaluations" / new_run_name() if run else Path("runs") / f"eval-{new_run_name()}")
    )
    if any(path.glob("*")):
        raise InputError(f"output is {path}, which is not empty. Nothing was changed. Choose a new or empty folder.")
    return path


def write_evaluation(
    path: Path, config: Config, step: int | None, scores: Mapping[str, Any], groups: Sequence[Group]
) -> None:
    files.write_text(path / "samples.jsonl", sample_lines(step, groups, math.inf, Redactor(config.flat())))
    write_config(path, config)
    content = {"format": EVALUATION_FORMAT, "step": step, **scores}
    files.write_text(path / "scores.json", files.to_json(content, indent=2))
