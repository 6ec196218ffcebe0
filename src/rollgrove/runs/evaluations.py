"""Where `rollgrove eval` finds a run's weights, and where it leaves its results."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON, Config, load_config
from rollgrove.errors import InputError
from rollgrove.redaction import Redactor
from rollgrove.runs import files
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder, write_config
from rollgrove.runs.identity import fresh_name
from rollgrove.runs.samples import sample_lines
from rollgrove.types import Group

EVALUATION_FORMAT = 1


def trained_weights(run: Path, config: Config) -> tuple[Config, Checkpoint | None]:
    """The config for a run's newest weights, and the checkpoint to lay over its model if there is one."""
    folder = RunFolder(run.absolute())
    checkpoint = None if folder.is_finished() else folder.latest_checkpoint()
    if checkpoint and config.model.path != FROM_PYTHON:
        return config, checkpoint
    if config.model.lora and not config.model.lora.merge and folder.adapter.is_dir():
        lora = {"adapter": folder.adapter, "quantize": config.model.lora.quantize}
        return load_config(config, {"model.lora": lora}), checkpoint
    if not folder.model.is_dir() or (checkpoint and config.model.lora):
        raise InputError(f"{run} has no model/ and no checkpoint that can be loaded yet. Let the run go on first.")
    return load_config(config, {"model.path": folder.model, "model.lora": None}), checkpoint


def evaluation_folder(run: Path | None, output: str | None) -> Path:
    """A config's own `output` is for its training run, so only one that is named for the evaluation is used."""
    path = writable_folder(
        output or (run / "evaluations" / fresh_name() if run else Path("runs") / f"eval-{fresh_name()}")
    )
    if any(path.glob("*")):
        raise InputError(f"output is {path}, which is not empty. Nothing was changed. Choose a new or empty folder.")
    return path


def write_evaluation(
    path: Path, config: Config, step: int | None, scores: Mapping[str, Any], groups: Sequence[Group]
) -> None:
    files.write_text(path / "samples.jsonl", sample_lines(step, groups, math.inf, Redactor(config.flat())))
    write_config(path, config)
    content = {"format": EVALUATION_FORMAT, "checkpoint_step": step, **scores}
    files.write_text(path / "scores.json", files.to_json(content, indent=2))
