"""From a file, recipe or mapping, plus overrides, to a Config."""

# ruff: noqa: PTH111, PTH113
# Unlike Path's methods, these functions never raise on an odd name.

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove import recipes
from rollgrove.config.base import Section
from rollgrove.config.keys import ENTRIES, KEYS, SECTIONS, takes_structure, takes_text
from rollgrove.config.messages import explain
from rollgrove.config.paths import anchor_paths, follow_move
from rollgrove.config.schema import Config
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.redaction import HIDDEN, lacks_secrets
from rollgrove.utils.text import detect_encoding, did_you_mean, excerpt

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

Overrides = Iterable[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_RIVALS = {"train.steps": "epochs", "train.epochs": "steps"}
_TRAINING_ONLY = (
    *("train.", "algorithm.", "critic.", "checkpoint.", "log.", "ttrl.votes_per_prompt", "ttrl.early_stop"),
    *("eval.every", "eval.at_start", "data.shuffle", "data.drop_last"),
    *("data.train", "rollout.samples_per_prompt", "rollout.temperature", "rollout.top_"),
    *("rollout.max_staleness", "rollout.workers", "rollout.engine", "cluster.", "vllm."),
)


def load_config(source: ConfigSource, *overrides: Overrides) -> Config:
    """Read a YAML file, a recipe's name, a run's folder, a mapping or a Config.

    Each of `overrides` is a list of `key=value` strings, or a mapping from dotted keys to values. Later ones win.
    """
    return _validated(_merged(source, [change for some in overrides for change in _changes(some)]))


def load_for_evaluation(source: ConfigSource, *overrides: Overrides) -> tuple[Config, set[str], list[str]]:
    """Where only one of the two data keys is needed. Also returns the overridden keys, and notices."""
    changes = [change for some in overrides for change in _changes(some)]
    tree, notices = _merged(source, changes), []
    if not any(key.startswith("vllm") for key, _ in changes):
        tree.pop("vllm", None)  # it is not used, and may lack a login that was not saved
    if isinstance(data := tree.setdefault("data", {}), dict):
        if not data.get("eval") and not data.get("train"):
            raise InputError("data.eval is missing. Set it to a file of prompts.")
        if not data.get("eval"):
            notices.append("there is no data.eval, so data.train is scored.")
        data.update(train=data.get("train") or data["eval"], eval=data.get("eval") or data["train"])
    config, changed = _validated(tree), {key for key, _ in changes}
    unused = changed - {"train.micro_batch_tokens"} - ({"data.train"} if notices else set())
    if unused := {key for key in unused if key.startswith(_TRAINING_ONLY)}:
        key = min(unused)
        twin = key.replace("rollout.", "eval.").replace("data.train", "data.eval")
        twin = twin if twin in KEYS else key
        raise InputError(f"{key} has no effect on an evaluation." + (f" Use {twin}." if twin != key else " Remove it."))
    return config, changed, notices


def _merged(source: ConfigSource, changes: list[tuple[str, Any]]) -> dict[str, Any]:
    tree, folder = _read(source)
    for section in SECTIONS:
        if section in tree and tree[section] is None:
            del tree[section]
    for key, value in changes:
        if key in _RIVALS and value is not None and isinstance(tree.get("train"), dict):
            tree["train"].pop(_RIVALS[key], None)
    anchor_paths(tree, folder)
    for key, value in changes:
        _assign(tree, key, _plain(value))
    anchor_paths(tree, None)
    return tree


def _validated(tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    for key, value in config.flat().items():
        if lacks_secrets(value):
            raise InputError(
                f"{key} has {HIDDEN}, where a password or key was not saved. Use the config that the run began with, "
                f"or give {key} again as an override."
            )
    return config


def _changes(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    texts = [overrides] if isinstance(overrides, str) else overrides
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, texts):
        if key in SECTIONS and isinstance(value, Mapping) and value:
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _read(source: ConfigSource) -> tuple[dict[str, Any], Path | None]:
    if isinstance(source, Config | Mapping):
        return _plain(source), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the config is {excerpt(source)}. Pass a path, a recipe's name, a mapping or a Config.")
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path) and str(source) in recipes.names():
        return parse_yaml(recipes.read(str(source)), f"recipe {source}"), None
    if os.path.isfile(path / "run.json"):
        source = path = path / "config.yaml"
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES)
            if file.read(1):
                raise InputError(f"{source} is over {_MAX_BYTES // 10**6} MB, too large for a config. Is it the data?")
        text = content.decode(detect_encoding(io.BytesIO(content)))
    except FileNotFoundError:
        hint = did_you_mean(str(source), recipes.names()) or " `rollgrove recipes` lists the recipes."
        raise InputError(f"{source} is neither a file nor a built-in recipe.{hint}") from None
    except IsADirectoryError:
        raise InputError(f"{source} is a folder, and holds no run. Name a YAML file, or a run's folder.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{source} can't be read: {error}. A config is a YAML file in UTF-8.") from None
    tree = parse_yaml(text, str(source))
    if not isinstance(tree, dict | None):
        raise InputError(f"{source} should hold a mapping of settings. `rollgrove recipes arithmetic` prints one.")
    if tree and path.name == "config.yaml" and path.with_name("run.json").exists():
        follow_move(tree, path.parent.absolute())
    return tree or {}, path.parent


def _plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, so that the caller's objects are never changed."""
    if isinstance(value, Section):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{excerpt(override)} is not an override. Write key=value, such as train.lr=1e-5.")
    if not text:
        raise InputError(f"{key}= has no value. Give it one, or write {key}=null to unset it.")
    if takes_text(key) and text != "null" and text[0] not in "\"'" + ("[{" if takes_structure(key) else ""):
        return key, text
    return key, parse_yaml(text, f"the value of {key}")


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for depth, name in enumerate(parents, 1):
        if tree.get(name) is None:
            tree[name] = {}
        elif isinstance(tree[name], str) and ".".join(parents[:depth]) in ENTRIES:
            tree[name] = {"function": tree[name]}
        tree = tree[name]
        if not isinstance(tree, dict):
            whole = ".".join(parents[:depth])
            raise InputError(f"{key} can't be set, because {whole} is not a mapping. Set {whole} as a whole.")
    if value is None and key in SECTIONS:
        tree.pop(last, None)
    else:
        tree[last] = value
