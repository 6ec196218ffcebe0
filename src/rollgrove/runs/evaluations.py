"""The files of `rollgrove eval`: finding a run's trained weights, and writing the results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON, Config, load_config
from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder, write_config
from rollgrove.runs.identity import new_run_name
from rollgrove.runs.references import find_run
from rollgrove.runs.samples import sample_lines
from rollgrove.types import Group
from rollgrove.utils.redaction import Redactor

EVALUATION_FORMAT = 2
"""The version of scores.json, and of the `eval/` metrics of a run. docs/evaluation.md says how version 1 differs."""


@dataclass(frozen=True)
class TrainedWeights:
    """The weights of a training run that are to be evaluated."""

    run: RunFolder
    checkpoint: Checkpoint | None
    """The checkpoint to load, or None to use the model that the run exported."""
    is_explicit_checkpoint: bool = False
    """Whether the user named this checkpoint, rather than the whole run."""

    @property
    def step(self) -> int | None:
        if self.checkpoint:
            return self.checkpoint.step
        summary = self.run.summary()
        return summary.get("steps") if summary else None


def find_trained_weights(path: Path) -> TrainedWeights | None:
    """Return the weights of the step that `path` names, or a run's newest weights. Return None for other paths."""
    reference = find_run(path)
    if reference is None:
        return None
    run = reference.run
    if reference.step is not None:
        return TrainedWeights(run, reference.checkpoint(), is_explicit_checkpoint=True)
    return TrainedWeights(run, None if run.is_finished() else run.latest_checkpoint())


def config_for_trained_weights(trained: TrainedWeights, config: Config) -> Config:
    """Return a config whose `model` section names the model to load. The caller loads any checkpoint on top of it."""
    folder = trained.run
    lora = config.model.lora
    if trained.checkpoint and config.model.path != FROM_PYTHON:
        return config
    if lora and not lora.merge and folder.adapter.is_dir():
        folder.verify_export(folder.adapter)
        return load_config(config, {"model.lora": {"adapter": folder.adapter, "quantize": lora.quantize}})
    if not folder.model.is_dir() or (trained.checkpoint and lora):
        raise InputError(
            f"{folder.path} has no model/ and no checkpoint that can be loaded yet. Continue training first."
        )
    folder.verify_export(folder.model)
    return load_config(config, {"model.path": folder.model, "model.lora": None})


def evaluation_folder(run: Path | None, output: str | None) -> Path:
    """Return the empty folder for an evaluation's results.

    `output` is a folder that the user gave for this evaluation, if any. Don't pass the `output` of a saved config,
    which is the folder of its training run.
    """
    if output:
        path = writable_folder(output)
    elif run:
        path = writable_folder(run / "evaluations" / new_run_name())
    else:
        path = writable_folder(Path("runs") / f"eval-{new_run_name()}")
    if any(path.glob("*")):
        raise InputError(f"output is {path}, which is not empty. Nothing was changed. Choose a new or empty folder.")
    return path


def write_evaluation(
    path: Path, config: Config, step: int | None, scores: Mapping[str, Any], groups: Sequence[Group]
) -> None:
    """Write samples.jsonl, config.yaml and scores.json."""
    files.write_text(path / "samples.jsonl", sample_lines(step, groups, math.inf, Redactor(config.flat())))
    write_config(path, config)
    content = {"format": EVALUATION_FORMAT, "step": step, **scores}
    files.write_text(path / "scores.json", files.to_json(content, indent=2))
