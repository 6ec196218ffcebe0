"""The paths in a config. They are made absolute, so that a run's saved config works from anywhere."""

# ruff: noqa: PTH100, PTH110, PTH111, PTH117, PTH207
# Unlike Path's methods, these functions never raise on an odd name, and leave links as they are.

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollgrove.config.keys import FUNCTION_KEYS


def anchor_paths(tree: dict[str, Any], folder: Path | None) -> None:
    """A relative path is looked for in the working directory, then in `folder`, where the config file is."""
    _change_paths(tree, lambda path: _found(path, Path.cwd(), folder or Path.cwd()) or path)


def follow_move(tree: dict[str, Any], run: Path) -> None:
    """A run that was copied or moved goes on where it now is. Inputs that are gone may have moved along with it."""
    old, tree["output"] = str(tree.get("output")), str(run)

    def moved(path: str) -> str:
        is_gone = os.path.isabs(old) and os.path.isabs(path) and not _found(path, run)
        return (is_gone and _found(os.path.relpath(path, old), run)) or path

    _change_paths(tree, moved)


def _found(value: str, *bases: Path) -> str | None:
    # What follows a colon is a function or a split, unless it is part of the name.
    for file, colon, rest in ((value, "", ""), value.partition(":")):
        for base in bases if file and file != "builtin" else ():
            name = os.path.expanduser(file)
            if os.path.exists(path := os.path.abspath(base / name)):
                return path + colon + rest
            if any(glob.iglob(path := os.path.abspath(Path(glob.escape(str(base)), name)), recursive=True)):
                return path
    return None


def _change_paths(tree: dict[str, Any], change: Callable[[str], str]) -> None:
    """The tree has not been checked, so anything may be anywhere."""

    def changed(value: Any, mark: str) -> Any:
        if isinstance(value, list):
            return [changed(item, mark) for item in value]
        if isinstance(value, dict) and "function" in value:
            return value | {"function": changed(value["function"], mark)}
        return change(value) if isinstance(value, str) and value and mark in value else value

    for key in ("model.path", "model.lora.adapter", "data.train", "data.eval", *FUNCTION_KEYS):
        *sections, name = key.split(".")
        place: Any = tree
        for section in sections:
            place = place.get(section) if isinstance(place, dict) else None
        if isinstance(place, dict) and name in place:
            place[name] = changed(place[name], ".py:" if key in FUNCTION_KEYS else "")
