"""From a file, recipe or mapping, plus overrides, to a Config."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrove import recipes
from rollgrove.config.keys import SECTIONS, takes_text
from rollgrove.config.messages import explain
from rollgrove.config.schema import Config, Section
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.text import detect_encoding, did_you_mean, excerpt

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_RIVALS = {"train.steps": "epochs", "train.epochs": "steps"}


def load_config(source: ConfigSource, *overrides: Iterable[str] | Mapping[str, Any]) -> Config:
    """Read a YAML file, a recipe's name, a mapping or a Config.

    Each of `overrides` is a list of `key=value` strings, or a mapping from dotted keys to values. Later ones win.
    """
    tree, folder = _read(source)
    for section in SECTIONS:
        if section in tree and tree[section] is None:
            del tree[section]
    changes = [change for some in overrides for change in _changes(some)]
    for key, value in changes:
        if key in _RIVALS and value is not None and isinstance(tree.get("train"), dict):
            tree["train"].pop(_RIVALS[key], None)
    _anchor_paths(tree, folder)
    for key, value in changes:
        _assign(tree, key, _plain(value))
    _anchor_paths(tree, None)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _changes(overrides: Iterable[str] | Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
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
    path = Path(source).expanduser()
    if not os.path.isfile(path) and str(source) in recipes.names():  # noqa: PTH113 (it never raises)
        return parse_yaml(recipes.read(str(source)), f"recipe {source}"), None
    try:
        text = path.read_text(detect_encoding(lambda: path.open("rb")))
    except FileNotFoundError:
        hint = did_you_mean(str(source), recipes.names()) or " `rollgrove recipes` lists the recipes."
        raise InputError(f"{source} is neither a file nor a built-in recipe.{hint}") from None
    except IsADirectoryError:
        raise InputError(f"{source} is a folder. Name a YAML file, such as {path / 'config.yaml'}.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{source} can't be read: {error}. A config is a YAML file in UTF-8.") from None
    tree = parse_yaml(text, str(source))
    if not isinstance(tree, dict | None):
        raise InputError(f"{source} should hold a mapping of settings. `rollgrove recipes arithmetic` prints one.")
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
    if takes_text(key) and text != "null" and text[0] not in "[{\"'":
        return key, text
    return key, parse_yaml(text, f"the value of {key}")


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for depth, name in enumerate(parents, 1):
        tree = tree.setdefault(name, {})
        if not isinstance(tree, dict):
            whole = ".".join(parents[:depth])
            raise InputError(f"{key} can't be set, because {whole} is not a mapping. Set {whole} as a whole.")
    if value is None and key in SECTIONS:
        tree.pop(last, None)
    else:
        tree[last] = value


def _anchor_paths(tree: dict[str, Any], folder: Path | None) -> None:
    """Make the paths that exist absolute, so that a run's saved config works from anywhere.

    A relative path is looked for in the working directory, then in `folder`, where the config file is.
    """

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        if isinstance(value, dict) and "function" in value:
            return value | {"function": anchored(value["function"])}
        if not isinstance(value, str) or not value:
            return value
        file, colon, function = value.rpartition(":") if ".py:" in value else (value, "", "")
        for base in (Path.cwd(), folder or Path.cwd()):
            path = os.path.abspath(base / os.path.expanduser(file))  # noqa: PTH100, PTH111 (links stay links)
            if os.path.exists(path):  # noqa: PTH110 (it never raises)
                return path + colon + function
        return value

    for section, key in (("model", "path"), ("data", "train"), ("data", "eval")):
        if isinstance(tree.get(section), dict) and key in tree[section]:
            tree[section][key] = anchored(tree[section][key])
    if isinstance(reward := tree.get("reward"), dict) and "functions" in reward:
        entries = reward["functions"] if isinstance(reward["functions"], list) else [reward["functions"]]
        reward["functions"] = [anchored(entry) if ".py:" in str(entry) else entry for entry in entries]
