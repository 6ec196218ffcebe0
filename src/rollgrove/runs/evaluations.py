"""Finding a run's trained weights for the commands `eval`, `try` and `serve`, and writing the results of `eval`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import FROM_PYTHON, Config, ConfigSource, load_config
from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.best import read_best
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
    """The weights of a training run that are to be evaluated or sampled from."""

    run: RunFolder
    checkpoint: Checkpoint | None
    """The checkpoint to load, or None to use the model that the run exported."""
    is_explicit_checkpoint: bool = False
    """Whether the user named this checkpoint, rather than the whole run."""
    best_by: str | None = None
    """The metric that has selected the checkpoint, if the user named it as `RUN:best`."""

    @property
    def step(self) -> int | None:
        if self.checkpoint:
            return self.checkpoint.step
        summary = self.run.summary()
        return summary.get("steps") if summary else None


def find_trained_weights(source: ConfigSource | None) -> TrainedWeights | None:
    """Return the weights of the step that `source` names, or a run's newest weights. Return None if it is no run."""
    reference = find_run(source) if isinstance(source, str | os.PathLike) else None
    if reference is None:
        return None
    run = reference.run
    if reference.step is not None:
        best = read_best(run.path) if str(source).endswith(":best") else None
        best_by = best.metric if best else None
        return TrainedWeights(run, reference.checkpoint(), is_explicit_checkpoint=True, best_by=best_by)
    return TrainedWeights(run, None if run.is_finished() else run.latest_checkpoint())


def select_weights(
    trained: TrainedWeights | None, config: Config, changed_keys: Collection[str], command: str
) -> tuple[TrainedWeights | None, Config, list[str]]:
    """Decide between a run's weights and `model.path`, for the subcommand `command`.

    Returns the run's weights if they are used, the config with which to load the model, and notices about the choice.
    """
    if "model.path" in changed_keys:
        if trained and trained.is_explicit_checkpoint:
            advice = "Serve one of them." if command == "serve" else "Score one of them."
            raise InputError(
                f"{trained.run.path}:{trained.step} is a checkpoint, and another model is given too. {advice}"
            )
        return None, config, []
    if trained:
        notices = [*_check_lora_overrides(trained, config, changed_keys), *_step_notices(trained)]
        return trained, config_for_trained_weights(trained, config), notices
    if config.output and RunFolder(Path(config.output)).has_run:
        model = "the model before training"
        if RunFolder(Path(config.output)).initial_weights.exists():
            model = "the base model, without the weights that the run took from an earlier stage"
        notice = f"this is {model}. For the trained one: rollgrove {command} {config.output}"
        return None, config, [notice]
    return None, config, []


def _check_lora_overrides(trained: TrainedWeights, config: Config, changed_keys: Collection[str]) -> list[str]:
    """Refuse another LoRA shape for a checkpoint, of which only a part would then be loaded. Return any notices."""
    keys = {key for key in changed_keys if key.startswith("model.lora")} - {"model.lora.merge", "model.lora.quantize"}
    if config.model.lora and "model.train_vision" in changed_keys:  # It decides whether the tower has an adapter.
        keys.add("model.train_vision")
    names = ", ".join(sorted(keys))
    if keys and trained.checkpoint:
        raise InputError(
            f"{names}: the weights of {trained.run.path} can be loaded only with that run's own model.lora. Remove the "
            "override. A new adapter does not change the samples until it is trained."
        )
    if keys and config.model.lora:
        return [f"{names} has no effect, because the run's finished weights are loaded as they were saved."]
    return []


def _step_notices(trained: TrainedWeights) -> list[str]:
    if trained.checkpoint is None:
        return []
    if not trained.is_explicit_checkpoint:
        return [
            f"the run is unfinished, so this is its checkpoint of step {trained.step}.",
            *trained.checkpoint.notices,
        ]
    notice = f"this is the run's checkpoint of step {trained.step}."
    if trained.best_by:
        notice += f" It was selected as the best by {trained.best_by}, so a score on the same data is optimistic."
    return [notice]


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


def without_untrained_adapter(config: Config, trained: TrainedWeights | None) -> Config:
    """Remove `model.lora` if it would only add a new adapter, which does not change the model's output."""
    lora = config.model.lora
    has_checkpoint = trained is not None and trained.checkpoint is not None
    if lora and not (has_checkpoint or lora.adapter or lora.quantize):
        return load_config(config, {"model.lora": None})
    return config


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
