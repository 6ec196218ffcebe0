"""Loading a Config from a file, a recipe or a mapping, and applying overrides.

A recipe is a built-in example config. A `tree` is a config as nested dicts, before validation.
"""

# ruff: noqa: PTH111, PTH113
# This file uses os.path, because Path's methods can raise on an invalid or very long name.

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove import recipes
from rollgrove.config.base import Section
from rollgrove.config.keys import KEYS, SECTIONS
from rollgrove.config.messages import format_validation_error
from rollgrove.config.overrides import Overrides, assign, flatten_overrides, task_trees
from rollgrove.config.paths import make_paths_absolute, relocate_run
from rollgrove.config.schema import Config
from rollgrove.config.serving import reject_unserved_keys, served_tree
from rollgrove.config.tasks import TASK_SECTIONS, TaskConfig, about_task, is_task_key, key_within_task
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.encoding import find_encoding
from rollgrove.utils.redaction import HIDDEN, has_hidden_secrets
from rollgrove.utils.text import did_you_mean, excerpt, print_text

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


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
    "weight",  # of a task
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
    return _validate(_merge(source, flatten_overrides(overrides)))


def load_for_evaluation(source: ConfigSource, *overrides: Overrides) -> tuple[Config, set[str], list[str]]:
    """Load a config for `rollgrove eval`, which needs only one of `data.train` and `data.eval`.

    Returns the config, the overridden keys, and informational lines (notices) to print for the user.
    """
    changes = flatten_overrides(overrides)
    overridden_keys = {key for key, _ in changes}
    tree = _merge(source, changes)
    if not any(key.startswith("vllm") for key in overridden_keys):
        # Evaluation does not use vLLM, and a saved URL may have had its credentials removed.
        tree.pop("vllm", None)

    scores_training_data = _fill_in_datasets(tree)
    config = _validate(tree)
    allowed_keys = ["train.micro_batch_tokens"]
    notices = []
    if scores_training_data:
        allowed_keys.append("data.train")
        notices.append("there is no data.eval, so data.train is scored.")
    _reject_training_keys({key for key in overridden_keys if key_within_task(key) not in allowed_keys})
    return config, overridden_keys, notices


def _fill_in_datasets(tree: dict[str, Any]) -> bool:
    """Give an evaluation both `data.train` and `data.eval`. Return whether the training data is to be scored."""
    owners: Mapping[Any, dict[str, Any]] = task_trees(tree) if tree.get("tasks") else {None: tree}
    sections = {name: owner.setdefault("data", {}) for name, owner in owners.items()}
    sections = {name: data for name, data in sections.items() if isinstance(data, dict)}
    scores_training_data = not any(data.get("eval") for data in sections.values())
    for name, data in sections.items():
        if not data.get("eval") and not data.get("train"):
            raise InputError(about_task(name, "data.eval is missing. Set it to a file of prompts."))
        if not data.get("train"):
            data["train"] = data["eval"]
        if scores_training_data:
            data["eval"] = data["train"]
    return scores_training_data


def load_for_trial(source: ConfigSource, *overrides: Overrides) -> tuple[Config, set[str]]:
    """Load a config for `rollgrove try`. Returns the config and the overridden keys."""
    changes = flatten_overrides(overrides)
    tree = _merge(source, changes)
    if has_hidden_secrets(tree.get("vllm")):  # A trial does not use vLLM, so it does not need a saved URL's password.
        del tree["vllm"]
    return _validate(tree), {key for key, _ in changes}


def load_for_serving(
    source: ConfigSource, overrides: Overrides, task: str | None
) -> tuple[Config, set[str], list[str]]:
    """Load what `rollgrove serve` uses of a config. Returns the config, the overridden keys, and notices."""
    changes = flatten_overrides([overrides])
    reject_unserved_keys(key for key, _ in changes)
    tree, notices = served_tree(_merge(source, []), task)
    return _validate(_merge(tree, changes)), {key for key, _ in changes}, notices


def _reject_training_keys(keys: set[str]) -> None:
    """Raise if any key affects only training. Suggest the matching evaluation key, if there is one."""
    training_keys = [key for key in keys if key_within_task(key).startswith(_TRAINING_ONLY_PREFIXES)]
    if not training_keys:
        return
    key = min(training_keys)
    eval_key = key.replace("rollout.", "eval.").replace("data.train", "data.eval")
    advice = f"Use {eval_key}." if eval_key != key and key_within_task(eval_key) in KEYS else "Remove it."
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
    unused_before = _keys_of_every_task(tree)
    for key, value in changes:
        assign(tree, key, _to_plain_data(value))
    # An override may replace a top-level value in the last task that followed it. That value is then not a mistake.
    for key in _keys_of_every_task(tree) - unused_before - {key for key, _ in changes}:
        section, _, name = key.partition(".")
        if isinstance(tree.get(section), dict):
            tree[section].pop(name, None)
    make_paths_absolute(tree, None)
    return tree


def _keys_of_every_task(tree: dict[str, Any]) -> set[str]:
    """Return the dotted keys in which no task follows the top level."""
    own_keys = []
    for task in task_trees(tree).values():
        sections = [section for section in TASK_SECTIONS if isinstance(task.get(section), dict)]
        own_keys.append({f"{section}.{name}" for section in sections for name in task[section]})
    return set(filter(is_task_key, set.intersection(*own_keys))) if own_keys else set()


def _validate(tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        tasks = tree["tasks"] if isinstance(tree.get("tasks"), list) else []
        message = format_validation_error(error, [isinstance(task, dict) and task.get("name") for task in tasks])
        if r":\xa0" in message:  # YAML reads such a key and its value as one text
            message += r" \xa0 is a no-break space. Replace it with a plain one."
        raise InputError(message) from None
    for task in config.tasks:
        _validate_task(config, task)
    for key, value in config.flat().items():
        if has_hidden_secrets(value):
            raise InputError(
                f"{key} has {HIDDEN}, where a password or key was not saved. Use the config that the run began with, "
                f"or give {key} again as an override."
            )
    return config


def _validate_task(config: Config, task: TaskConfig) -> None:
    """Check a task as if it were the only one."""
    try:
        task_config = config.for_task(task.name)
        tree = _to_plain_data(task_config)
        if not task_config.samples_completions and _any_task_has_rewards(config):
            # Under SFT, the top level's sampling settings are for the evaluations of the tasks that have rewards.
            tree |= {"rollout": task.rollout, "reward": task.reward, "episode": task.episode, "eval": {}, "vllm": {}}
        Config.model_validate(tree)
    except ValidationError as error:
        lines = format_validation_error(error).splitlines()
        raise InputError("\n".join(about_task(task.name, line) for line in lines)) from None


def _any_task_has_rewards(config: Config) -> bool:
    """Unlike `Config.samples_completions`, this works before the other tasks have been validated."""
    return any(task.reward.get("functions", config.reward.functions) for task in config.tasks)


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
