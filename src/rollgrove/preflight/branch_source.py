"""Finding the checkpoint that `train --from` names, and checking that the config may go on from it in its output.

A branch is a new run that begins at a checkpoint of another run, its parent.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.model.lora import DEFAULT_RANK
from rollgrove.runs import identity
from rollgrove.runs.branching import has_trained
from rollgrove.runs.folder import Checkpoint, RunFolder, writable_folder
from rollgrove.runs.parent import Parent, read_parent
from rollgrove.runs.references import require_run
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class BranchSource:
    """The parent of a branch that has not begun yet."""

    run: RunFolder
    run_info: Mapping[str, Any]
    """The content of the parent's run.json."""
    checkpoint: Checkpoint
    changes: Mapping[str, str]
    """A phrase for each setting of the experiment that the branch changes, by its key."""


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
    stored_parent = read_parent(output.read_run_info())
    is_same_branch = stored_parent is not None and _names_parent(name, stored_parent)
    if is_same_branch and has_trained(output):
        return None
    try:
        source = _read_source(name, config)
    except InputError:
        if is_same_branch and output.list_steps("checkpoints"):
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
        parent = read_parent(output.read_run_info())
        content = f"a branch of {parent.path}:{parent.step}" if parent else "another run"
        raise InputError(
            f"output is {output.path}, which already holds {content}. Nothing was changed. Choose a new folder, or "
            "leave out --from to resume that run."
        )


def _names_parent(name: str | os.PathLike[str], parent: Parent) -> bool:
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
    model_changes = [changes[key] for key in ("model.path", "model.overrides") if key in changes]
    model_changes += _lora_changes(run_info["experiment"]["model.lora"], identity.experiment(config)["model.lora"])
    if model_changes:
        raise InputError(
            f"a branch must have the model of its parent, {reference.run.path}: {'; '.join(model_changes)}. Undo that, "
            "or write the checkpoint as a model with `rollgrove export`, and start a new run with it as model.path."
        )
    changes.pop("model.lora", None)  # the same adapter, with a default written out
    return BranchSource(reference.run, run_info, reference.checkpoint(), changes)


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
