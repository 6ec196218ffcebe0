"""Finding the checkpoint that `train --from` names, and checking that the config may go on from it in its output.

A branch is a new run that begins at a checkpoint of another run, its parent. A later stage is one that takes only the
weights, because it changes to or from SFT or distillation.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.config.tasks import key_within_task
from rollgrove.errors import InputError
from rollgrove.model.lora import DEFAULT_RANK
from rollgrove.runs import identity
from rollgrove.runs.branching import has_trained
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.runs.references import require_run
from rollgrove.runs.stage import Stage, begins_stage, read_stage
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class BranchSource:
    """The parent of a branch or a stage that has not begun yet."""

    run: RunFolder
    run_info: Mapping[str, Any]
    """The content of the parent's run.json."""
    checkpoint: Checkpoint
    changes: Mapping[str, str]
    """A phrase for each setting of the experiment that the branch changes, by its key."""

    @property
    def algorithm(self) -> str:
        return str(self.run_info["experiment"]["algorithm.name"])

    def stage_for(self, config: Config) -> Stage | None:
        """Return the stage that `config` begins at this checkpoint, or None if it makes an ordinary branch."""
        if not begins_stage(self.algorithm, config.algorithm.name):
            return None
        return Stage(str(self.run.path), self.checkpoint.step, self.algorithm)

    def changed(self, *prefixes: str, task: str | None = None) -> list[str]:
        """Return the changed keys with one of these prefixes, also within tasks. `task` leaves out the other tasks."""
        keys = [key for key in self.changes if key_within_task(key).startswith(prefixes)]
        return [key for key in keys if task is None or not key.startswith("tasks.") or key.split(".")[1] == task]

    def dependency_notices(self, config: Config) -> list[str]:
        inside_parent = f"{self.run.path}{os.sep}"
        keys = [key for key, value in config.flat().items() if inside_parent in str(value)]
        if not keys:
            return []
        return [f"{', '.join(keys)} refers to files in the parent's folder. Move them before you delete it."]


def find_branch_source(name: str | os.PathLike[str], config: Config) -> BranchSource | None:
    """Return the source that `name` refers to. Return None if the output has this branch already, and so resumes.

    So one command both starts a branch and resumes it, as a requeued job needs.
    """
    if not config.output:
        if os.environ.get("SLURM_JOB_ID"):
            raise InputError(
                "output is not set. Under SLURM a branch needs one, because its default folder could be its parent's."
            )
        return _read_source(name, config)

    output = RunFolder(writable_folder(config.output))
    stored_parent = _read_origin(output)
    is_same_branch = stored_parent is not None and _names_parent(name, stored_parent)
    if is_same_branch and has_trained(output):
        return None
    try:
        source = _read_source(name, config)
    except InputError:
        is_stage = isinstance(stored_parent, Stage)
        if is_same_branch and (output.initial_weights.exists() if is_stage else output.list_steps("checkpoints")):
            return None  # The parent's checkpoint is gone, but the branch has its copy.
        raise

    if output.path.resolve().is_relative_to(source.run.path.resolve()):
        raise InputError(
            f"output is {output.path}, but a branch never writes into its parent, {source.run.path}. Name a new folder "
            "with output=NEW."
        )
    check_unused(output)
    return source


def check_unused(output: RunFolder) -> None:
    """Raise if starting a branch in `output` would overwrite anything of value."""
    if not output.has_run:
        output.check_is_empty()
    elif has_trained(output):
        parent = _read_origin(output)
        kind = "a later stage" if isinstance(parent, Stage) else "a branch"
        content = f"{kind} of {parent.path}:{parent.step}" if parent else "another run"
        raise InputError(
            f"output is {output.path}, which already holds {content}. Nothing was changed. Choose a new folder, or "
            "leave out --from to resume that run."
        )


def _read_origin(folder: RunFolder) -> Parent | Stage | None:
    """Return the checkpoint that `--from` named when the run began."""
    run_info = folder.read_run_info()
    return read_parent(run_info) or read_stage(run_info)


def _names_parent(name: str | os.PathLike[str], parent: Parent | Stage) -> bool:
    """Return whether `name` may have referred to `parent` when the branch began. The parent is not read."""
    path, colon, step = os.fspath(name).rpartition(":")
    if not (colon and (step == "best" or (step.isdecimal() and int(step) == parent.step))):
        path = os.fspath(name)
    run = Path(parent.path).resolve()
    return Path(os.path.realpath(os.path.expanduser(path))) in (run, RunFolder(run).checkpoint_path(parent.step))  # noqa: PTH111 (os.path never raises)


def _read_source(name: str | os.PathLike[str], config: Config) -> BranchSource:
    reference = require_run(name)
    run_info = reference.run.read_run_info()
    assert run_info is not None
    changes = identity.differences_by_key(run_info["experiment"], config)
    other_model = model_changes(run_info["experiment"], config)
    if other_model:
        raise InputError(
            f"a branch must have the model of its parent, {reference.run.path}: {'; '.join(other_model)}. "
            f"{_other_model_cure(reference.run, config)}"
        )
    changes.pop("model.lora", None)  # the same adapter, with a default written out
    return BranchSource(reference.run, run_info, reference.checkpoint(), changes)


def model_changes(experiment: Mapping[str, Any], config: Config) -> list[str]:
    """Return a phrase for each setting by which a checkpoint of the stored `experiment` does not fit `config`."""
    changes = identity.differences_by_key(experiment, config)
    phrases = [changes[key] for key in ("model.path", "model.overrides", "model.train_vision") if key in changes]
    return phrases + _lora_changes(experiment["model.lora"], identity.experiment(config)["model.lora"])


def _other_model_cure(parent: RunFolder, config: Config) -> str:
    adapter = config.model.lora.adapter if config.model.lora else None
    for key, path, export in (
        ("model.path", config.model.path, parent.model),
        ("model.lora.adapter", adapter, parent.adapter),
    ):
        if path and os.path.realpath(path) == os.path.realpath(export):
            return (
                f"--from already brings the trained weights, so give {key} the parent's value. Or leave out --from, to "
                f"start a new run on {export}."
            )
    return (
        "Undo that, or write the checkpoint as a model with `rollgrove export`, and start a new run with it as "
        "model.path."
    )


def _lora_changes(before: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> list[str]:
    """Compare two `model.lora` sections, as run.json stores them."""
    if before is None or now is None:
        return (
            [] if before == now else [f"model.lora was {'on' if before else 'off'} and is now {'on' if now else 'off'}"]
        )
    before = _with_lora_defaults(before)
    now = _with_lora_defaults(now)
    return [
        f"model.lora.{key} was {excerpt(before.get(key))} and is now {excerpt(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def _with_lora_defaults(lora: Mapping[str, Any]) -> dict[str, Any]:
    rank = lora["rank"] or DEFAULT_RANK
    names = {key: sorted(lora[key]) for key in ("targets", "modules_to_save") if lora.get(key)}
    return {**lora, **names, "rank": rank, "alpha": lora["alpha"] or 2 * rank}
