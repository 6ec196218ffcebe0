"""The notation of a reasoning-gym source, such as `reasoning-gym:chain_sum:test:size=200:max_terms=3`."""

import re
from dataclasses import dataclass
from typing import Any

from rollgrove.config.yaml_text import parse_yaml
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

PREFIX = "reasoning-gym:"
SYNTAX = f"{PREFIX}TASK[:train|:test][:OPTION=VALUE...]"

_DEFAULT_SIZES = {"train": 2000, "test": 200}
# A value may have a colon too, as in `min_time=08:30`.
_OPTION_SEPARATOR = re.compile(r":(?=[A-Za-z_][\w-]*=)")


@dataclass(frozen=True)
class GymSource:
    """The rows that a source asks for. They depend on nothing else but the installed version of the library."""

    task: str
    split: str
    size: int
    seed: int
    options: dict[str, Any]
    """The task's own settings, as YAML has parsed them."""


def default_split(key: str) -> str:
    """Return the split of a source that names none. `key` is `data.train` or `data.eval`."""
    return "train" if key == "data.train" else "test"


def task_name(source: str) -> str:
    return source.removeprefix(PREFIX).partition(":")[0]


def parse_source(key: str, source: str) -> GymSource:
    """Parse an entry of the config key `key`. The task and its options are checked later, by the library."""
    head, *assignments = _OPTION_SEPARATOR.split(source.removeprefix(PREFIX))
    task, _, split = head.partition(":")
    split = split or default_split(key)
    if not task.isidentifier() or split not in _DEFAULT_SIZES:
        raise InputError(f"Write it as {SYNTAX}, as in {PREFIX}chain_sum:size=500:max_terms=3.")

    options = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name in options:
            raise InputError(f"It sets {name} twice. Remove one.")
        options[name] = parse_yaml(text, f"the value of {name}")
    size = _whole_number("size", options.pop("size", _DEFAULT_SIZES[split]), minimum=1)
    seed = _whole_number("seed", options.pop("seed", 0), minimum=0)
    return GymSource(task, split, size, seed, options)


def _whole_number(name: str, value: Any, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise InputError(
            f"Its {name} is {excerpt(value)}, but should be a whole number, {minimum} or more. Write it as {SYNTAX}."
        )
    return value
