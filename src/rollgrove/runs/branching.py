"""Starting the folder of a branch or a later stage (`train --from`), with copies of the parent's files.

After that it resumes like any run. Nothing is linked, so it survives whatever happens to its parent.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.checkpoints import (
    CHECKSUMS_FILE,
    Checkpoint,
    read_checkpoint,
    read_checksums,
    write_checksums,
    write_state,
)
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.parent import read_parent
from rollgrove.runs.prompt_scores import PROMPT_SCORES_FOLDER
from rollgrove.utils.checksums import Checksums, checksum_of_file


def has_trained(folder: RunFolder) -> bool:
    """Return whether the run in `folder` has made a step. The steps that a branch has from its parent don't count."""
    parent = read_parent(folder.read_run_info())
    steps = [record["step"] for record in folder.history(skip_damaged=True)]
    steps += [step for step, _ in folder.list_steps("checkpoints")]
    return max(steps, default=0) > (parent.step if parent else 0) or folder.model.exists() or folder.adapter.exists()


def start_branch(
    folder: RunFolder, config: Config, plan: Mapping[str, Any], parent: RunFolder, checkpoint: Checkpoint
) -> Checkpoint:
    """Fill `folder`, which has not trained, with the parent's history up to `checkpoint`. Return the checkpoint's copy.

    The checkpoint gets its name last, so a folder that has one is complete.
    """
    _begin_anew(folder, config, plan)
    if plan.get("stage"):  # The parent's initial weights are still the branch's KL reference.
        with files.new_folder(folder.initial_weights) as temporary:
            for path in parent.initial_weights.iterdir():
                shutil.copyfile(path, temporary / path.name)

    last_copied_step = checkpoint.step
    if config.has_eval_data and config.eval.at_start:
        # The branch logs that step itself, with an evaluation of its own, because its eval data or reward may be new.
        last_copied_step -= 1
    records = parent.history(skip_damaged=True)
    folder.rewrite_metrics([record for record in records if record["step"] <= last_copied_step])

    copy = replace(checkpoint, path=folder.checkpoint_path(checkpoint.step), skipped=())
    with files.new_folder(copy.path) as temporary:
        try:
            for kind in ("eval", PROMPT_SCORES_FOLDER):
                for step, path in parent.list_steps(kind):
                    if step <= last_copied_step:
                        (folder.path / kind).mkdir(exist_ok=True)
                        shutil.copyfile(path, folder.path / kind / path.name)
            _copy_checkpoint(checkpoint, temporary)
        except (FileNotFoundError, files.DamagedFile):
            raise InputError(
                f"{checkpoint.path} was removed while it was copied. An active run keeps only its newest "
                "checkpoint.keep checkpoints. Branch from a later step."
            ) from None
    return read_checkpoint(copy.step, copy.path)


def start_stage(
    folder: RunFolder, config: Config, plan: Mapping[str, Any], write_weights: Callable[[Path], Checksums]
) -> None:
    """Give `folder`, which has not trained, its initial weights. `write_weights` stores them and returns checksums.

    run.json names the stage first. So if the copy is interrupted, a resume finds that the weights are missing.
    """
    _begin_anew(folder, config, plan)
    with files.new_folder(folder.initial_weights) as temporary:
        write_checksums(temporary / CHECKSUMS_FILE, write_weights(temporary))


def _begin_anew(folder: RunFolder, config: Config, plan: Mapping[str, Any]) -> None:
    """Remove the weights of an earlier attempt, which may have had another parent, and then write run.json."""
    files.remove_temporaries(folder.path)
    files.remove(folder.path / "checkpoints")
    files.remove(folder.initial_weights)
    folder.begin(config, plan, checkpoint=None)


def _copy_checkpoint(checkpoint: Checkpoint, target: Path) -> None:
    """Copy the tensors with their old checksums, which then verify the copy. Write `checkpoint.state` beside them."""
    if (checkpoint.path / CHECKSUMS_FILE).exists():
        checksums = read_checksums(checkpoint.path / CHECKSUMS_FILE)
    else:  # format 1
        checksums = {path.name: checksum_of_file(path) for path in checkpoint.path.iterdir() if path.is_file()}
    tensor_checksums = {name: checksum for name, checksum in checksums.items() if name.startswith("tensors-")}
    for name in tensor_checksums:
        shutil.copyfile(checkpoint.path / name, target / name)
    write_state(target, checkpoint, tensor_checksums)
