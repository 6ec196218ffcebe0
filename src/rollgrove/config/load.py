"""Loading a Config from a file, a recipe or a mapping, and applying overrides.

A recipe is a built-in example config. A `tree` is a config as nested dicts, before validation.
"""

# ruff: noqa: PTH111, PTH113
# This file uses os.path, because Path's methods can raise on an invalid or very long name.

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove import recipes
from rollgrove.config.base import Section
from rollgrove.config.keys import FUNCTION_ENTRY_KEYS, KEYS, SECTIONS, takes_structure, takes_text
from rollgrove.config.messages import format_validation_error
from rollgrove.config.paths import make_paths_absolute, relocate_run
from rollgrove.config.schema import Config
from rollgrove.config.tasks import about_task, key_within_task
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.encoding import find_encoding
from rollgrove.utils.redaction import HIDDEN, has_hidden_secrets
from rollgrove.utils.text import did_you_mean, excerpt, print_text

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

Overrides = Iterable[str] | Mapping[str, Any]

# The size limit for a config file. A larger file is probably a dataset that was passed by mistake.
_MAX_BYTES = 1_000_000
# An override of one of these keys removes the other one from the `train` section.
_EXCLUSIVE_KEYS = {"train.steps": "epochs", "train.epochs": "steps"}
_TRAINING_ONLY_PREFIXES = (
    "train.",
    "algorithm.",
    "critic.",
    "teacher.",
    "curriculum.",
    "checkpoint.",
    "log.",
    "cluster.",
    "vllm.",
    "ttrl.votes_per_prompt",
    "ttrl.early_stop",
    "eval.every",
    "eval.at_start",
    "data.train",
    "data.shuffle",
    "data.drop_last",
    "rollout.samples_per_prompt",
    "rollout.temperature",
    "rollout.top_",
    "rollout.max_staleness",
    "rollout.workers",
    "rollout.engine",
)


def load_config(source: ConfigSource, *overrides: Overrides) -> Config:
    """Load and validate a config from a YAML file, a recipe's name, a run folder, a mapping or a Config.

    Each of `overrides` is a list of `key=value` strings, or a mapping from dotted keys to values. Later ones win.
    """
    return _validate(_merge(source, _flatten_overrides(overrides)))


def load_for_evaluation(source: ConfigSource, *overrides: Overrides) -> tuple[Config, set[str], list[str]]:
    """Load a config for `rollgrove eval`, which needs only one of `data.train` and `data.eval`.

    Returns the config, the overridden keys, and informational lines (notices) to print for the user.
    """
    changes = _flatten_overrides(overrides)
    overridden_keys = {key for key, _ in changes}
    tree = _merge(source, changes)
    if not any(key.startswith("vllm") for key in overridden_keys):
        # Evaluation does not use vLLM, and a saved URL may have had its credentials removed.
        tree.pop("vllm", None)

    notices = []
    allowed_keys = {"train.micro_batch_tokens"}
    data = tree.setdefault("data", {})
    if isinstance(data, dict) and not tree.get("tasks"):
        if not data.get("eval") and not data.get("train"):
            raise InputError("data.eval is missing. Set it to a file of prompts.")
        if not data.get("train"):
            data["train"] = data["eval"]
        if not data.get("eval"):
            data["eval"] = data["train"]
            notices.append("there is no data.eval, so data.train is scored.")
            allowed_keys.add("data.train")

    config = _validate(tree)
    _reject_training_keys(overridden_keys - allowed_keys)
    return config, overridden_keys, notices


def load_for_trial(source: ConfigSource, *overrides: Overrides) -> tuple[Config, set[str]]:
    """Load a config for `rollgrove try`. Returns the config and the overridden keys."""
    changes = _flatten_overrides(overrides)
    tree = _merge(source, changes)
    if has_hidden_secrets(tree.get("vllm")):  # A trial does not use vLLM, so it does not need a saved URL's password.
        del tree["vllm"]
    return _validate(tree), {key for key, _ in changes}


def _reject_training_keys(keys: set[str]) -> None:
    """Raise if any key affects only training. Suggest the matching evaluation key, if there is one."""
    training_keys = [key for key in keys if key_within_task(key).startswith(_TRAINING_ONLY_PREFIXES)]
    if not training_keys:
        return
    key = min(training_keys)
    eval_key = key.replace("rollout.", "eval.").replace("data.train", "data.eval")
    advice = f"Use {eval_key}." if eval_key != key and eval_key in KEYS else "Remove it."
    raise InputError(f"{key} has no effect on an evaluation. {advice}")


def _merge(source: ConfigSource, changes: list[tuple[str, Any]]) -> dict[str, Any]:
    """Read the source, apply the overrides and make all paths absolute."""
    tree, config_folder = _read_source(source)
    for section in SECTIONS:
        if section in tree and tree[section] is None:
            del tree[section]
    for key, value in changes:
        if key in _EXCLUSIVE_KEYS and value is not None and isinstance(tree.get("train"), dict):
            tree["train"].pop(_EXCLUSIVE_KEYS[key], None)

    # A path in the file may be relative to the file. A path in an override is relative to the working directory.
    make_paths_absolute(tree, config_folder)
    for key, value in changes:
        _assign(tree, key, _to_plain_data(value))
    make_paths_absolute(tree, None)
    return tree


def _validate(tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        message = format_validation_error(error)
        if r":\xa0" in message:  # YAML reads such a key and its value as one text
            message += r" \xa0 is a no-break space. Replace it with a plain one."
        raise InputError(message) from None
    for task in config.tasks:
        try:
            Config.model_validate(_to_plain_data(config.for_task(task.name)))
        except ValidationError as error:
            lines = format_validation_error(error).splitlines()
            raise InputError("\n".join(about_task(task.name, line) for line in lines)) from None
    for key, value in config.flat().items():
        if has_hidden_secrets(value):
            raise InputError(
                f"{key} has {HIDDEN}, where a password or key was not saved. Use the config that the run began with, "
                f"or give {key} again as an override."
            )
    return config


def _flatten_overrides(all_overrides: Iterable[Overrides]) -> list[tuple[str, Any]]:
    """Return (dotted key, value) pairs. A mapping for a section changes only the keys that it contains."""
    changes: list[tuple[str, Any]] = []
    for overrides in all_overrides:
        for key, value in _key_value_pairs(overrides):
            if key != "tasks" and key_within_task(key) in SECTIONS and isinstance(value, Mapping) and value:
                changes.extend((f"{key}.{name}", item) for name, item in value.items())
            else:
                changes.append((key, value))
    return changes


def _key_value_pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    if isinstance(overrides, str):
        return [_parse_override(overrides)]
    return map(_parse_override, overrides)


def _read_source(source: ConfigSource) -> tuple[dict[str, Any], Path | None]:
    """Return the config tree, and the folder of the config file if there is one."""
    if isinstance(source, Config | Mapping):
        return _to_plain_data(source), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the config is {excerpt(source)}. Pass a path, a recipe's name, a mapping or a Config.")

    path = Path(os.path.expanduser(source))
    name = str(source)
    if not os.path.isfile(path) and name in recipes.names():
        return parse_yaml(recipes.read(name), f"recipe {name}"), None
    if os.path.isfile(path / "run.json"):
        path = path / "config.yaml"
        name = str(path)

    tree = parse_yaml(read_config_text(path, name), name)
    if not isinstance(tree, dict | None):
        raise InputError(f"{name} should hold a mapping of settings. `rollgrove recipes arithmetic` prints one.")
    if tree and path.name == "config.yaml" and path.with_name("run.json").exists():
        relocate_run(tree, path.parent.absolute())
    return tree or {}, path.parent


def read_config_text(path: Path, name: str) -> str:
    """Return the text of a config file, which error messages call `name`."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES)
            if file.read(1):
                raise InputError(f"{name} is over {_MAX_BYTES // 10**6} MB, too large for a config. Is it the data?")
        return _decode(content, name)
    except FileNotFoundError:
        folder = name.rpartition(":")[0]
        if folder and os.path.isfile(Path(os.path.expanduser(folder), "run.json")):
            raise InputError(
                f"{name} names a step of a run, but a config is needed here. To take the run's settings, name "
                f"{folder}. To train on from that step, also add --from {name} and a new output."
            ) from None
        hint = did_you_mean(name, recipes.names()) or " `rollgrove recipes` lists the recipes."
        raise InputError(f"{name} is neither a file nor a built-in recipe.{hint}") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder, and holds no run. Name a YAML file, or a run's folder.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{name} can't be read: {error}. A config is a YAML file in UTF-8.") from None


def _decode(content: bytes, name: str) -> str:
    encoding = find_encoding(io.BytesIO(content))
    if encoding is None:
        raise InputError(f"{name} is not UTF-8, and its encoding can't be detected. A config is a YAML file in UTF-8.")
    if encoding.is_guess:  # A Config has no place for notices, so this one is printed at once.
        print_text(
            f"notice: {name} is not UTF-8, and is read as {encoding.codec}. This is a guess: if "
            f"{encoding.example!r} looks wrong, save it as UTF-8.",
            error=True,
        )
    return content.decode(encoding.codec)


def _to_plain_data(value: Any) -> Any:
    """Return a copy made of dicts, lists and scalars, so that the caller's objects are never changed."""
    if isinstance(value, Section):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _parse_override(override: str) -> tuple[str, Any]:
    """Parse `key=value`. The value is YAML, except that a key of type string needs no quotes."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{excerpt(override)} is not an override. Write key=value, such as train.lr=1e-5.")
    if not text:
        raise InputError(f"{key}= has no value. Give it one, or write {key}=null to unset it.")

    if takes_text(key_within_task(key)):
        is_quoted = text[0] in "\"'"
        is_structure = text[0] in "[{" and takes_structure(key_within_task(key))
        if text != "null" and not is_quoted and not is_structure:
            return key, text
    return key, parse_yaml(text, f"the value of {key}")


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the tree, and create any missing sections on the way."""
    if key.startswith("tasks."):
        _assign_in_task(tree, key, value)
        return
    *parents, last = key.split(".")
    section = tree
    for depth, name in enumerate(parents, 1):
        parent_key = ".".join(parents[:depth])
        if section.get(name) is None:
            section[name] = {}
        elif isinstance(section[name], str) and parent_key in FUNCTION_ENTRY_KEYS:
            section[name] = {"function": section[name]}
        section = section[name]
        if not isinstance(section, dict):
            raise InputError(f"{key} can't be set, because {parent_key} is not a mapping. Set {parent_key} as a whole.")

    if value is None and key in SECTIONS:
        section.pop(last, None)
    else:
        section[last] = value


def _assign_in_task(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set `tasks.NAME.KEY`. `tasks.NAME=null` removes the task."""
    _, name, *inner_parts = key.split(".")
    tasks = tree["tasks"] if isinstance(tree.get("tasks"), list) else []
    by_name = {str(task.get("name")): task for task in tasks if isinstance(task, dict)}
    if name not in by_name:
        advice = f"Its tasks are {', '.join(by_name)}." if by_name else "Set tasks to a list of tasks."
        raise InputError(f"{key} can't be set, because the config has no task named {name}. {advice}")
    if inner_parts:
        _assign(by_name[name], ".".join(inner_parts), value)
    elif value is None:
        tasks.remove(by_name[name])
    else:
        raise InputError(f"{key} is a whole task. Set one of its keys, such as {key}.weight, or remove it with null.")
