"""verl's reward function, manager and model, as entries of reward.functions."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollgrove.compat.verl import scorers
from rollgrove.compat.verl.configs import Trainer
from rollgrove.compat.verl.settings import Settings
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

BY_DATA_SOURCE = f"{scorers.__name__}:by_data_source"
_MANAGERS = ("naive", "prime", "dapo", "batch", "ttrl")
_NEEDS_VERL = re.compile(rb"(?m)^\s*(from\s+(verl\b|\.)|import\s+verl\b)")
_OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg."


def manager(script: Settings, trainer: Trainer) -> str:
    if trainer == "dapo" and not script.is_set("reward.reward_manager.name"):
        return "dapo"
    return script.choice("reward.reward_manager.name", {name: name for name in _MANAGERS})


def reward_functions(script: Settings, manager: str, votes: bool) -> list[dict[str, Any]]:
    entries = [_main_reward(script, manager, votes)]
    if manager == "dapo" and script.flag(f"{_OVERLONG}enable"):
        limit, key = script.count("data.max_response_length"), "reward.reward_kwargs.max_resp_len"
        if script.whole(key) not in (0, limit):
            script.refuse(key, f"the penalty ends at data.max_response_length, {limit}. Make them agree.")
        weight, buffer = script.number(f"{_OVERLONG}penalty_factor"), script.count(f"{_OVERLONG}len")
        entries.append({"function": "overlong", "weight": weight, "kwargs": {"buffer": buffer}})
    return entries


def _main_reward(script: Settings, manager: str, votes: bool) -> dict[str, Any]:
    path = os.path.expanduser(script.text("reward.custom_reward_function.path"))  # noqa: PTH111 (it never raises)
    if script.flag("reward.reward_model.enable"):
        if path:
            script.refuse("reward.reward_model.enable", "a function can't call that model. Use one of the two.")
        script.notice("the reward model runs on the CPU, and its score alone is the reward.")
        model = os.path.expanduser(script.text("reward.reward_model.model_path"))  # noqa: PTH111
        return {"function": "reward_model", "kwargs": {"model": model}}
    if why := _ttrls_own_but_unusable(path):
        script.get("reward.custom_reward_function.name")
        script.notice(f"TTRL's reward file {path} {why}, so the built-in grader math is used in its place.")
    if why or (votes and not path):
        return {"function": "math"}
    # Our `answer` is checked before the run, and is the vote under TTRL. A function may not need it otherwise.
    answer = "answer" if votes or not path else "row.reward_model.ground_truth"
    row = {"data_source": f"row.{script.text('data.reward_fn_key')}", "ground_truth": answer}
    if not path:
        return {"function": BY_DATA_SOURCE, "arguments": {"solution_str": "completion", **row}}
    row["extra_info"] = "row.extra_info.*"
    entry = {
        "function": f"{path.removeprefix('pkg://').removeprefix('file://')}:"
        + (script.text("reward.custom_reward_function.name") or "compute_score"),
        "kwargs": script.subtree("reward.custom_reward_function.reward_kwargs"),
    }
    if manager != "batch":
        return entry | {"arguments": {"solution_str": "completion", **row}}
    lists = {"solution_strs": "completions", **{f"{name}s": [source] for name, source in row.items()}}
    kwargs = script.subtree("reward.reward_kwargs") | script.subtree("reward.custom_reward_function.reward_kwargs")
    return entry | {"arguments": lists, "kwargs": kwargs}


def _ttrls_own_but_unusable(path: str) -> str | None:
    if not re.search(r"(^|/)reward_score/ttrl\w*/|(^|/)ttrl_math(/__init__)?\.py$", path):
        return None
    try:
        return "needs verl to import" if _NEEDS_VERL.search(Path(path).read_bytes()) else None
    except OSError:
        return "is not there"


def check_data_sources(files: Iterable[str], column: str) -> None:
    """Before the run, since a source without a scorer may first come up days into it."""
    import pyarrow
    from pyarrow import parquet

    for file in files:
        try:
            table = parquet.ParquetFile(file).read([column])
        except (OSError, pyarrow.ArrowException):
            continue  # the data's own checks say more
        sources = table.column(0).to_pylist() if table.num_columns else [None]
        if unknown := [source for source in dict.fromkeys(map(str, sources)) if not scorers.scorer_for(source)]:
            raise InputError(
                f"{file} has {column} {excerpt(unknown[0])}, for which there is no built-in scorer. Set "
                "custom_reward_function.path, or choose a grader, as in --set reward.functions=math."
            )
