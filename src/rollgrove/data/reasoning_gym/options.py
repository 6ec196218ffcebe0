"""Checking a reasoning-gym task's name and options against the library. Only the generator process imports this."""

import dataclasses
import typing
from typing import Any

from pydantic import TypeAdapter, ValidationError
from reasoning_gym.factory import DATASETS

from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean, error_summary, excerpt

REFUSED_TASKS = {
    "composite": "it only mixes other tasks. Give a list of sources, or use `tasks` to set their weights",
    "codeio": (
        "it makes its questions by running programs that a language model wrote, outside any sandbox, and some of "
        "them give other questions on each run. Choose another task"
    ),
}


def checked_options(task: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the types that the task declares, such as a tuple, a date or an enum."""
    if task in REFUSED_TASKS:
        raise InputError(f"The task {task} can't be used: {REFUSED_TASKS[task]}.")
    if task not in DATASETS:
        tasks = sorted(DATASETS.keys() - REFUSED_TASKS.keys())
        hint = did_you_mean(task, tasks) or f" Its tasks are {', '.join(tasks)}."
        raise InputError(f"reasoning-gym has no task {task}.{hint}")

    _, config_class = DATASETS[task]
    names = [field.name for field in dataclasses.fields(config_class)]
    hints = typing.get_type_hints(config_class)
    converted = {}
    for name, value in options.items():
        if name not in names:
            raise InputError(
                f"The task {task} has no option {name}.{did_you_mean(name, names)} Its options are {', '.join(names)}."
            )
        converted[name] = _convert(name, value, hints[name])

    try:
        config = config_class(**converted)
        if hasattr(config, "validate"):
            config.validate()
    except Exception as error:  # the library uses assert, ValueError and others
        raise InputError(f"The task {task} refuses these options ({error_summary(error)}). Correct them.") from None
    return converted


def _convert(name: str, value: Any, hint: Any) -> Any:
    if hint == tuple[str]:  # the library means any number of strings by this
        hint = tuple[str, ...]
    try:
        return TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it")  # pydantic says "Input should be ..."
        raise InputError(f"Its option {name} is {excerpt(value)}, but {reason}.") from None
