"""Making the paths in a config absolute, so that a run's saved config works from any directory."""

# ruff: noqa: PTH100, PTH110, PTH111, PTH117, PTH207
# This file uses os.path, because Path's methods can raise on an invalid or very long name, and resolve symlinks.

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollgrove.config.keys import FUNCTION_KEYS
from rollgrove.config.mcp import map_command_paths

_PATH_KEYS = (
    "model.path",
    "model.lora.adapter",
    "teacher.path",
    "critic.path",
    "algorithm.kl_reference",
    "data.train",
    "data.eval",
)


def make_paths_absolute(tree: dict[str, Any], config_folder: Path | None) -> None:
    """Resolve each relative path against the working directory, or else `config_folder`. Changes `tree` in place.

    A value that is found in neither place is left unchanged, since it may be a hub name.
    """

    def absolute(path: str) -> str:
        return _find_path(path, Path.cwd(), config_folder or Path.cwd()) or path

    _map_paths(tree, absolute)


def relocate_run(tree: dict[str, Any], run_folder: Path) -> None:
    """Point a saved config at the folder where the run is now, in case it was copied or moved. Changes `tree` in place.

    An input that no longer exists may have moved with the run, so it is looked for at the same relative position.
    """
    old_folder = str(tree.get("output"))
    tree["output"] = str(run_folder)

    def relocated(path: str) -> str:
        is_missing = os.path.isabs(old_folder) and os.path.isabs(path) and not _find_path(path, run_folder)
        if not is_missing:
            return path
        return _find_path(os.path.relpath(path, old_folder), run_folder) or path

    _map_paths(tree, relocated)


def _find_path(value: str, *bases: Path) -> str | None:
    """Return `value` as an absolute path or glob under the first base folder where it exists, or None."""
    if value.startswith("reasoning-gym:"):  # a clone of that library is a folder of the same name
        return None
    # A colon may be part of the file name, or it may start a suffix: `file.py:function` or `folder:split`.
    for file, colon, suffix in ((value, "", ""), value.partition(":")):
        if not file or file == "builtin":
            continue
        name = os.path.expanduser(file)
        for base in bases:
            path = os.path.abspath(base / name)
            if os.path.exists(path):
                return path + colon + suffix
            pattern = os.path.abspath(Path(glob.escape(str(base)), name))
            if any(glob.iglob(pattern, recursive=True)):
                return pattern
    return None


def _map_paths(tree: dict[str, Any], transform: Callable[[str], str]) -> None:
    """Apply `transform` to every path in the tree. The tree is not validated yet, so any value may have any type."""

    def map_value(value: Any, is_function: bool) -> Any:
        if isinstance(value, list):
            return [map_value(item, is_function) for item in value]
        if isinstance(value, dict) and "function" in value:
            return value | {"function": map_value(value["function"], is_function)}
        if not isinstance(value, str) or not value:
            return value
        if is_function and ".py:" not in value:
            return value  # a built-in name or `package.module:function`
        return transform(value)

    for key in (*_PATH_KEYS, *FUNCTION_KEYS):
        *parents, name = key.split(".")
        section: Any = tree
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            section[name] = map_value(section[name], is_function=key in FUNCTION_KEYS)

    episode = tree.get("episode")
    if isinstance(episode, dict) and "mcp_servers" in episode:
        episode["mcp_servers"] = map_command_paths(episode["mcp_servers"], transform)

    tasks = tree.get("tasks")
    for task in tasks if isinstance(tasks, list) else ():
        if isinstance(task, dict):
            _map_paths(task, transform)
