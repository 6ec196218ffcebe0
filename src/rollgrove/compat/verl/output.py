"""Translating verl's settings for evaluation, the output folder, checkpoints and trackers.

In verl's keys, `arr.` stands for `actor_rollout_ref.`.
"""

# ruff: noqa: PTH110, PTH111
# Unlike the methods of Path, os.path.exists and os.path.expanduser never raise an error for an unusual name.

import os
from pathlib import Path
from typing import Any

from rollgrove.compat.machine import usable_trackers
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.runs.files import is_temporary
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import LOCK_NAME
from rollgrove.utils.text import did_you_mean

_SAVE_CONTENTS = "arr.actor.checkpoint.save_contents"
_RESUMABLE_CONTENTS = ("model", "optimizer", "extra")


def translate_evaluation(verl: VerlSettings) -> dict[str, Any]:
    """Return `data.eval` and the `eval.*` settings, or nothing if the script does not validate."""
    at_start = verl.get_bool("trainer.val_before_train")
    interval = max(0, verl.get_int("trainer.test_freq"))
    if not at_start and not interval:
        return {}
    files = verl.get_paths("data.val_files")
    if not files:
        return {}
    if not verl.is_set("data.val_files") and not os.path.exists(files[0]):  # verl's default file is missing
        verl.add_notice("data.val_files is not set, so nothing is evaluated.")
        return {}
    return {"data.eval": files, "eval.at_start": at_start, "eval.every": interval} | _eval_sampling(verl)


def _eval_sampling(verl: VerlSettings) -> dict[str, Any]:
    """Return the sampling settings of evaluation, or nothing if it is greedy, which is rollgrove's default."""
    do_sample_key = "arr.rollout.val_kwargs.do_sample"
    if verl.is_set(do_sample_key) and not verl.get_bool(do_sample_key):
        return {}
    temperature = verl.get_float("arr.rollout.val_kwargs.temperature")
    if not temperature:
        if verl.get_bool(do_sample_key):
            verl.add_notice("validation is greedy, since val_kwargs.temperature is 0.")
        return {}

    top_k = verl.get_int("arr.rollout.val_kwargs.top_k")
    return {
        "eval.temperature": temperature,
        "eval.samples_per_prompt": verl.get_positive_int("arr.rollout.val_kwargs.n"),
        "eval.top_p": verl.get_float("arr.rollout.val_kwargs.top_p"),
        "eval.top_k": top_k if top_k > 0 else None,
    }


def translate_output(verl: VerlSettings, output_is_overridden: bool) -> dict[str, Any]:
    """Return `output`, and the `checkpoint.*` and `log.*` settings."""
    folder = Path(os.path.expanduser(verl.get_str("trainer.default_local_dir")))
    resume = verl.get_choice("trainer.resume_mode", {"auto": True, "disable": False})
    if not output_is_overridden:
        folder = _choose_run_folder(verl, folder, resume)
    return {
        "output": str(folder),
        "checkpoint.every": max(0, verl.get_int("trainer.save_freq")),
        "checkpoint.minutes": None,
        "checkpoint.keep": max(0, verl.get_int("trainer.max_actor_ckpt_to_keep")) or None,
        "checkpoint.save_model": _saves_hf_model(verl),
        **_trackers(verl),
    }


def _saves_hf_model(verl: VerlSettings) -> bool:
    """Return whether the script asks for a Hugging Face model in each checkpoint."""
    value = verl.get(_SAVE_CONTENTS)
    if value is None:
        return False
    contents = [str(part) for part in (value if isinstance(value, list) else [value])]
    known = (*_RESUMABLE_CONTENTS, "hf_model")
    for part in contents:
        if part not in known:
            verl.add_notice(f"{verl.describe(_SAVE_CONTENTS)}, of which {part} is ignored.{did_you_mean(part, known)}")
    if not set(_RESUMABLE_CONTENTS) <= set(contents):
        verl.add_notice(
            f"{verl.describe(_SAVE_CONTENTS)}, but a checkpoint always has the weights, the optimizer and the position "
            "in the data."
        )
    return "hf_model" in contents


def _trackers(verl: VerlSettings) -> dict[str, Any]:
    """Return the `log.*` settings. verl's default includes wandb, but nothing is uploaded unless the script asks."""
    loggers = verl.get("trainer.logger") or []
    if not verl.is_set("trainer.logger"):
        return {}
    if not isinstance(loggers, list):
        loggers = [loggers]
    trackers = usable_trackers([str(name) for name in loggers if name != "console"], verl.add_notice)
    if not trackers:
        return {}
    project = None if trackers == ["tensorboard"] else verl.get_str("trainer.project_name")
    return {"log.trackers": trackers, "log.project": project, "log.name": verl.get_str("trainer.experiment_name")}


def _choose_run_folder(verl: VerlSettings, folder: Path, resume: bool) -> Path:
    """Return the script's output folder, or another one if using it would mix with or overwrite other files."""
    subfolder = folder / "rollgrove"
    if resume and os.path.exists(folder / "latest_checkpointed_iteration.txt") and not RunFolder(subfolder).has_run:
        verl.add_notice(
            f"{folder} has checkpoints of verl, which can't be resumed. This run starts from the beginning."
        )

    # Scripts often put their own log in the folder first, and verl may have used the folder too.
    if _has_files(folder) and not RunFolder(folder).has_run:
        folder = subfolder
    if resume or not RunFolder(folder).has_run:
        return folder

    verl.add_notice(f"trainer.resume_mode is disable, so the run in {folder} is kept and a new folder is used.")
    suffix = 2
    while os.path.exists(f"{folder}-{suffix}"):
        suffix += 1
    return Path(f"{folder}-{suffix}")


def _has_files(folder: Path) -> bool:
    """Return whether a folder holds anything but rollgrove's lock and temporary files."""
    if not os.access(folder, os.R_OK) or not folder.is_dir():
        return False
    return any(path.name != LOCK_NAME and not is_temporary(path) for path in folder.iterdir())
