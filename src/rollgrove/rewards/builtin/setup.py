"""What a run knows about the built-in rewards, beyond their parameters."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

import rollgrove.rewards
from rollgrove.config import Config
from rollgrove.rewards.builtin.classifier import check_reward_model, load_reward_model
from rollgrove.rewards.builtin.graders import GRADERS, Grader
from rollgrove.rewards.builtin.llm_judge import check_judge
from rollgrove.utils.text import excerpt


class BuiltinInfo(NamedTuple):
    grader: Grader | None = None
    warm_up: Callable[[], object] | None = None
    """Slow work to do once, outside any time-out. A function that has some gets one worker, to itself."""


def built_in_name(function: Callable[..., Any]) -> str | None:
    """However it was named: in the config, as rollgrove.rewards:math, or as an object."""
    return next((name for name in rollgrove.rewards.__all__ if getattr(rollgrove.rewards, name) is function), None)


def from_run(function: Callable[..., Any], config: Config) -> dict[str, Any]:
    """Arguments that repeat a setting, and so are not the user's to give."""
    return {"max_new_tokens": config.rollout.max_new_tokens} if built_in_name(function) == "overlong" else {}


def set_up(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> BuiltinInfo:
    """Check a built-in's arguments now, not in the first step. Raises ValueError."""
    if (name := built_in_name(function)) is None:
        return BuiltinInfo()
    parameters = inspect.signature(function).parameters
    for key, value in kwargs.items():
        try:
            TypeAdapter(parameters[key].annotation).validate_python(value, strict=True)
        except ValidationError as error:
            raise ValueError(
                f"{key} is {excerpt(value)}, but {error.errors()[0]['msg'].replace('Input', 'it')}"
            ) from None
    values = {key: parameter.default for key, parameter in parameters.items()} | dict(kwargs)
    match name:
        case "regex":
            try:
                re.compile(values["pattern"])
            except re.error as error:
                raise ValueError(f"pattern is not a regular expression: {error}") from None
        case "overlong" if not 0 < values["buffer"] <= values["max_new_tokens"]:
            raise ValueError(f"buffer is {values['buffer']}, but should be from 1 to rollout.max_new_tokens")
        case "judge":
            check_judge(**{key: values[key] for key in inspect.signature(check_judge).parameters})
        case "reward_model":
            check_reward_model(values["model"], values["device"])
            return BuiltinInfo(warm_up=partial(load_reward_model, values["model"], values["device"]))
    return BuiltinInfo(grader=GRADERS[name](**kwargs) if name in GRADERS else None)
