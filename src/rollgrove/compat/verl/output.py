"""Where a script's run goes, and what it evaluates, saves and logs."""

# ruff: noqa: PTH110, PTH111
# Unlike Path's methods, these functions never raise on an odd name.

import itertools
import os
from pathlib import Path
from typing import Any

from rollgrove.compat.machine import usable_trackers
from rollgrove.compat.verl.settings import Settings
from rollgrove.runs.files import is_temporary
from rollgrove.runs.folder import RunFolder
from rollgrove.runs.lock import LOCK_NAME


def paths(script: Settings, key: str) -> list[str]:
    value = script.get(key)
    return [os.path.expanduser(str(each)) for each in (value if isinstance(value, list) else [value]) if each]


def evaluation(script: Settings) -> dict[str, Any]:
    at_start, every = script.flag("trainer.val_before_train"), max(0, script.whole("trainer.test_freq"))
    if not (at_start or every) or not (files := paths(script, "data.val_files")):
        return {}
    if not script.is_set("data.val_files") and not os.path.exists(files[0]):
        script.notice("data.val_files is not set, so nothing is evaluated.")
        return {}
    settings = {"data.eval": files, "eval.at_start": at_start, "eval.every": every}
    options = "arr.rollout.val_kwargs."
    greedy = script.is_set(f"{options}do_sample") and not script.flag(f"{options}do_sample")
    if not greedy and (temperature := script.number(f"{options}temperature")):
        top_k = script.whole(f"{options}top_k")
        settings |= {
            "eval.temperature": temperature,
            "eval.samples_per_prompt": script.count(f"{options}n"),
            "eval.top_p": script.number(f"{options}top_p"),
            "eval.top_k": top_k if top_k > 0 else None,
        }
    elif script.flag(f"{options}do_sample"):
        script.notice("validation is greedy, since val_kwargs.temperature is 0.")
    return settings


def records(script: Settings, output_is_chosen: bool) -> dict[str, Any]:
    folder = Path(os.path.expanduser(script.text("trainer.default_local_dir")))
    resumes = script.choice("trainer.resume_mode", {"auto": True, "disable": False})
    return {
        "output": str(folder if output_is_chosen else _usable(script, folder, resumes)),
        "checkpoint.every": max(0, script.whole("trainer.save_freq")),
        "checkpoint.minutes": None,
        "checkpoint.keep": max(0, script.whole("trainer.max_actor_ckpt_to_keep")) or None,
        **_trackers(script),
    }


def _trackers(script: Settings) -> dict[str, Any]:
    """verl's default has wandb, but nothing is uploaded that a script has not asked for."""
    loggers = script.get("trainer.logger") or []
    names = [str(name) for name in (loggers if isinstance(loggers, list) else [loggers]) if name != "console"]
    if not script.is_set("trainer.logger") or not (trackers := usable_trackers(names, script.notice)):
        return {}
    project = None if trackers == ["tensorboard"] else script.text("trainer.project_name")
    return {"log.trackers": trackers, "log.project": project, "log.name": script.text("trainer.experiment_name")}


def _usable(script: Settings, folder: Path, resumes: bool) -> Path:
    """Scripts often put their own log in the folder first, and verl may have used it."""
    if resumes and os.path.exists(folder / "latest_checkpointed_iteration.txt") and not _has_run(folder / "rollgrove"):
        script.notice(f"{folder} has checkpoints of verl, which can't be resumed. This run starts from the beginning.")
    present = list(folder.iterdir()) if os.access(folder, os.R_OK) and folder.is_dir() else []
    if any(path.name != LOCK_NAME and not is_temporary(path) for path in present) and not _has_run(folder):
        folder /= "rollgrove"
    if resumes or not _has_run(folder):
        return folder
    script.notice(f"trainer.resume_mode is disable, so the run in {folder} is left as it is.")
    return next(path for n in itertools.count(2) if not os.path.exists(path := Path(f"{folder}-{n}")))


def _has_run(folder: Path) -> bool:
    return RunFolder(folder).has_run
