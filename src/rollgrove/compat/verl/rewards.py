"""Translating verl's reward function, reward manager and reward model into entries of `reward.functions`.

A grader is a built-in reward, such as `math`, that extracts a completion's answer and compares it with the ground
truth. A scorer is a counterpart of one of verl's default reward functions, chosen by the dataset row's `data_source`.
"""

# ruff: noqa: PTH111
# Unlike Path.expanduser, os.path.expanduser never raises an error for an unusual name.

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollgrove.compat.verl import scorers
from rollgrove.compat.verl.config_files import TrainerKind
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

BY_DATA_SOURCE = f"{scorers.__name__}:by_data_source"
"""The reward of a script without a custom function. Stored configs hold this name, so the function must not move."""

_REWARD_MANAGERS = ("naive", "prime", "dapo", "gdpo", "batch", "ttrl")
_TTRL_REWARD_PATH = re.compile(r"(^|/)reward_score/ttrl\w*/|(^|/)ttrl_math(/__init__)?\.py$")
# A relative import counts too, since TTRL's reward file is inside the verl package.
_VERL_IMPORT = re.compile(rb"(?m)^\s*(from\s+(verl\b|\.)|import\s+verl\b)")


def read_reward_manager(verl: VerlSettings, trainer: TrainerKind) -> str:
    """Return the name of verl's reward manager. The DAPO recipe has its own default."""
    if trainer == "dapo" and not verl.is_set("reward.reward_manager.name"):
        return "dapo"
    return verl.get_choice("reward.reward_manager.name", {name: name for name in _REWARD_MANAGERS})


def translate_reward_functions(verl: VerlSettings, reward_manager: str, uses_ttrl: bool) -> list[dict[str, Any]]:
    """Return the entries of `reward.functions`: the main reward, and then DAPO's length penalty if it is on."""
    entries = [_main_reward(verl, reward_manager, uses_ttrl)]
    if reward_manager == "dapo" and verl.get_bool("reward.reward_kwargs.overlong_buffer_cfg.enable"):
        entries.append(_overlong_penalty(verl))
    return entries


def translate_sandbox(verl: VerlSettings, main_reward: str) -> dict[str, Any]:
    """Return the `sandbox` settings. As in verl, only the scorers by data source use SandboxFusion."""
    url = verl.get_str("reward.sandbox_fusion.url")
    if not url:
        return {}
    if main_reward != BY_DATA_SOURCE:
        verl.refuse("reward.sandbox_fusion.url", "only the built-in scorers for code use it. Remove it.")
        return {}
    return {"sandbox.url": url, "sandbox.max_memory_mb": verl.get_positive_int("reward.sandbox_fusion.memory_limit_mb")}


def translate_gdpo_rewards(verl: VerlSettings, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `algorithm.gdpo_fields`: the fields of the main reward that GDPO normalizes, with their weights."""
    if len(entries) > 1:
        verl.refuse("reward.reward_kwargs.overlong_buffer_cfg.enable", "verl's gdpo never sees it. Turn it off.")
    keys = verl.get("algorithm.gdpo_reward_keys")
    weights = verl.get("algorithm.gdpo_reward_weights")
    if not (isinstance(keys, list) and keys and len(set(map(str, keys))) == len(keys)):
        verl.refuse("algorithm.gdpo_reward_keys", "gdpo needs a list of different keys of the reward function's dict.")
        return {}
    if weights is None:
        weights = [1.0] * len(keys)
    if not isinstance(weights, list) or len(weights) != len(keys):
        verl.refuse("algorithm.gdpo_reward_weights", "it should be a list with a number for each of gdpo_reward_keys.")
        return {}

    function = entries[0]["function"].rpartition(":")[2]
    names = [function if key == "score" else f"{function}/{key}" for key in keys]
    return {"algorithm.gdpo_fields": dict(zip(names, weights, strict=True))}


def _overlong_penalty(verl: VerlSettings) -> dict[str, Any]:
    response_length = verl.get_positive_int("data.max_response_length")
    if verl.get_int("reward.reward_kwargs.max_resp_len") not in (0, response_length):
        verl.refuse(
            "reward.reward_kwargs.max_resp_len",
            f"the overlong buffer always ends at data.max_response_length, {response_length}. Make them agree.",
        )
    return {
        "function": "overlong",
        "weight": verl.get_float("reward.reward_kwargs.overlong_buffer_cfg.penalty_factor"),
        "kwargs": {"buffer": verl.get_positive_int("reward.reward_kwargs.overlong_buffer_cfg.len")},
    }


def _main_reward(verl: VerlSettings, reward_manager: str, uses_ttrl: bool) -> dict[str, Any]:
    """Return the entry for the reward model, the `math` grader, the custom function or the scorers by data source."""
    path = os.path.expanduser(verl.get_str("reward.custom_reward_function.path"))
    if verl.get_bool("reward.reward_model.enable"):
        if path:
            verl.refuse(
                "reward.reward_model.enable", "a custom reward function can't call that model. Use one of the two."
            )
        verl.add_notice("the reward model runs on the CPU, and its score is the whole reward.")
        model_path = os.path.expanduser(verl.get_str("reward.reward_model.model_path"))
        kwargs: dict[str, Any] = {"model": model_path}
        if verl.get_bool("reward_model.model.trust_remote_code"):
            kwargs["trust_remote_code"] = True
        return {"function": "reward_model", "kwargs": kwargs}

    problem = _problem_with_ttrl_reward_file(path)
    if problem:
        verl.get("reward.custom_reward_function.name")  # mark it as read: the notice below covers it
        verl.add_notice(f"TTRL's reward file {path} {problem}, so the built-in grader math is used instead.")
    if problem or (uses_ttrl and not path):
        return {"function": "math"}

    # rollgrove's `answer` must exist in every row, which is checked before the run. Under TTRL it is the majority
    # vote. Otherwise a custom function gets the raw column, since it may not need a ground truth at all.
    row_arguments = {
        "data_source": f"row.{verl.get_str('data.reward_fn_key')}",
        "ground_truth": "answer" if uses_ttrl or not path else "row.reward_model.ground_truth",
    }
    if not path:
        return {"function": BY_DATA_SOURCE, "arguments": {"solution_str": "completion", **row_arguments}}
    return _custom_function(verl, path, reward_manager, row_arguments | {"extra_info": "row.extra_info.*"})


def _custom_function(
    verl: VerlSettings, path: str, reward_manager: str, row_arguments: dict[str, str]
) -> dict[str, Any]:
    """Return the entry for a `custom_reward_function`. `row_arguments` maps parameter names to the values to pass."""
    location = path.removeprefix("pkg://").removeprefix("file://")
    name = verl.get_str("reward.custom_reward_function.name") or "compute_score"
    kwargs = verl.get_subtree("reward.custom_reward_function.reward_kwargs")

    arguments: dict[str, Any]
    if reward_manager == "batch":
        # The function takes lists, under plural names. A value in brackets is repeated for each sample of the group.
        arguments = {"solution_strs": "completions"}
        arguments |= {f"{parameter}s": [source] for parameter, source in row_arguments.items()}
        kwargs = verl.get_subtree("reward.reward_kwargs") | kwargs
    else:
        arguments = {"solution_str": "completion", **row_arguments}
    if reward_manager == "gdpo":  # verl's reward for GDPO finds the model's family in this name
        kwargs["extra_info"] = {"experiment_name": verl.get_str("trainer.experiment_name")}
    return {"function": f"{location}:{name}", "kwargs": kwargs, "arguments": arguments}


def _problem_with_ttrl_reward_file(path: str) -> str | None:
    """Return why the TTRL repository's reward file can't be used, or None if it can, or if `path` is another file."""
    if not _TTRL_REWARD_PATH.search(path):
        return None
    try:
        source = Path(path).read_bytes()
    except OSError:
        return "is missing"
    return "needs verl to import" if _VERL_IMPORT.search(source) else None


def check_data_sources(files: Iterable[str], column: str) -> set[str]:
    """Return the data sources. Raise InputError if one has no scorer: the run might reach its rows only after days."""
    import pyarrow
    from pyarrow import parquet

    found = set()
    for file in files:
        try:
            table = parquet.ParquetFile(file).read([column])
        except (OSError, pyarrow.ArrowException):
            continue  # loading the data will give a better error message
        sources = table.column(0).to_pylist() if table.num_columns else [None]
        for source in dict.fromkeys(map(str, sources)):
            found.add(source)
            if scorers.find_scorer(source) is None and source not in scorers.CODE_SOURCES:
                raise InputError(
                    f"{file} has {column} {excerpt(source)}, for which there is no built-in scorer. Set "
                    "custom_reward_function.path, or choose a grader, as in --set reward.functions=math."
                )
    return found
