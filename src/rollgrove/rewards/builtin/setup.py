"""Check the options of the built-in rewards before a run starts, and prepare those that need it.

Some built-in rewards are graders: they extract an answer from the completion, and compare it with the gold answer.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

import rollgrove.rewards
from rollgrove.config import Config
from rollgrove.config.sandbox import SANDBOXED_REWARDS
from rollgrove.rewards.builtin.coding.suites import check_tests
from rollgrove.rewards.builtin.graders import GRADERS, Grader
from rollgrove.rewards.builtin.gym.reward import check_reasoning_gym, needs_sandbox
from rollgrove.rewards.builtin.llm_judge import check_judge
from rollgrove.rewards.builtin.structured_output import check_json_schema
from rollgrove.rewards.parameters import is_builtin
from rollgrove.types import Row
from rollgrove.utils.text import excerpt


class BuiltinInfo(NamedTuple):
    """The extra information that a run has about a built-in reward. All fields are None for a user's function."""

    grader: Grader | None = None
    """The object behind a grader, with the entry's options."""
    warm_up: Callable[[], object] | None = None
    """Slow work that is done once, outside `reward.timeout_s`. A reward that has any gets a worker to itself."""
    check_row: Callable[[Row], None] | None = None
    """A function that raises `ValueError` for a dataset row that the reward can't use."""
    needs_sandbox: Callable[[Row], bool] | None = None
    """A function that says whether a row is graded in the sandbox. If any is, `plan` checks that one can start."""
    imports: tuple[str, ...] = ()
    """Slow modules that a worker imports when it starts, so that this does not count as the time of its first call."""


def built_in_name(function: Callable[..., Any]) -> str | None:
    """Return the config name of a built-in reward, however the user referred to it, or None for any other function."""
    return next((name for name in rollgrove.rewards.__all__ if getattr(rollgrove.rewards, name) is function), None)


def kwargs_from_config(function: Callable[..., Any], config: Config) -> dict[str, Any]:
    """Return the arguments that a built-in reward takes from the run's settings. The user must not set them again."""
    if built_in_name(function) == "overlong":
        return {"max_new_tokens": config.rollout.max_new_tokens}
    if _takes_sandbox(function):
        return {"sandbox": config.sandbox}
    return {}


def _takes_sandbox(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial) and "sandbox" not in function.keywords:
        function = function.func
    return is_builtin(function) and getattr(function, "__name__", None) in SANDBOXED_REWARDS


def set_up_builtin(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> BuiltinInfo:
    """Check a built-in reward's options, so that a mistake raises `ValueError` now and not in the first step."""
    name = built_in_name(function)
    if name is None:
        return BuiltinInfo()
    parameters = inspect.signature(function).parameters
    _check_types(parameters, kwargs)
    if name in GRADERS:
        return BuiltinInfo(grader=GRADERS[name](**kwargs))

    options = {key: parameter.default for key, parameter in parameters.items()} | dict(kwargs)
    match name:
        case "regex":
            try:
                re.compile(options["pattern"])
            except re.error as error:
                raise ValueError(f"pattern is not a regular expression: {error}") from None
        case "overlong":
            if not 0 < options["buffer"] <= options["max_new_tokens"]:
                raise ValueError(f"buffer is {options['buffer']}, but should be from 1 to rollout.max_new_tokens")
        case "json_schema":
            return BuiltinInfo(check_row=check_json_schema(options["schema"], options["column"]))
        case "code":
            return BuiltinInfo(check_row=partial(check_tests, options["column"]), needs_sandbox=lambda _: True)
        case "reasoning_gym":
            check_row = check_reasoning_gym(options["sandbox"])
            return BuiltinInfo(check_row=check_row, needs_sandbox=needs_sandbox, imports=("reasoning_gym",))
        case "judge":
            check_judge(**{key: options[key] for key in inspect.signature(check_judge).parameters})
        case "reward_model":
            # This imports torch, which a run's other rewards must not wait for.
            from rollgrove.rewards.builtin.classifier_loading import check_reward_model, load_reward_model

            source = (options["model"], options["device"], options["trust_remote_code"])
            check_reward_model(*source, label=options["label"])
            return BuiltinInfo(warm_up=partial(load_reward_model, *source))
    return BuiltinInfo()


def _check_types(parameters: Mapping[str, inspect.Parameter], kwargs: Mapping[str, Any]) -> None:
    """Check each option against the type hint of its parameter."""
    for key, value in kwargs.items():
        try:
            TypeAdapter(parameters[key].annotation).validate_python(value, strict=True)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input", "it")  # pydantic says "Input should be ..."
            raise ValueError(f"{key} is {excerpt(value)}, but {reason}") from None
