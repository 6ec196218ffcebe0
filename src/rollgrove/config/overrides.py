"""Parsing `key=value` overrides, and setting them in a `tree`: a config as nested dicts, before validation."""

from collections.abc import Iterable, Mapping
from typing import Any

from rollgrove.config.keys import FUNCTION_ENTRY_KEYS, SECTIONS, takes_structure, takes_text
from rollgrove.config.tasks import key_within_task
from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

Overrides = Iterable[str] | Mapping[str, Any]


def flatten_overrides(all_overrides: Iterable[Overrides]) -> list[tuple[str, Any]]:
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


def task_trees(tree: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the tasks by name. Entries of the wrong type are left out, for validation to report."""
    tasks = tree["tasks"] if isinstance(tree.get("tasks"), list) else []
    return {str(task.get("name")): task for task in tasks if isinstance(task, dict)}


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


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in the tree, and create any missing sections on the way."""
    if key.startswith("tasks."):
        _assign_in_task(tree, key, value)
        return
    # An exception's name may have dots of its own, as in `episode.exception_rewards.json.JSONDecodeError`.
    *parents, last = key.split(".", 2 if key.startswith("episode.exception_rewards.") else -1)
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
    by_name = task_trees(tree)
    if name not in by_name:
        advice = f"Its tasks are {', '.join(by_name)}." if by_name else "Set tasks to a list of tasks."
        raise InputError(f"{key} can't be set, because the config has no task named {name}. {advice}")
    if inner_parts:
        assign(by_name[name], ".".join(inner_parts), value)
    elif value is None:
        tree["tasks"].remove(by_name[name])
    else:
        raise InputError(f"{key} is a whole task. Set one of its keys, such as {key}.weight, or remove it with null.")
