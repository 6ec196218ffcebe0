"""Load and check a run's tools and environment."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rollgrove.episodes
from rollgrove.config import Config
from rollgrove.episodes.python_tool import make_tool
from rollgrove.episodes.tools import Tool
from rollgrove.errors import InputError
from rollgrove.rewards.functions import UserFunctions
from rollgrove.rewards.loading import locate_function
from rollgrove.utils import extras
from rollgrove.utils.text import did_you_mean

# The values that an environment's `reset` can take, by parameter name.
_RESET_INPUTS = ("prompt", "answer", "row")
# The values that `step` can take by parameter name, after the completion.
_STEP_INPUTS = ("reasoning", "response")


@dataclass(frozen=True)
class EnvironmentSpec:
    """The class and the arguments from which an environment object is created. Each episode gets a new one."""

    environment_class: Callable[..., Any]
    kwargs: Mapping[str, Any]
    """The arguments of the constructor."""
    reset_inputs: frozenset[str]
    """The values among `prompt`, `answer` and `row` that `reset` takes."""
    step_inputs: frozenset[str]
    """The values among `reasoning` and `response` that `step` takes."""
    notices: tuple[str, ...]


def load_tools(config: Config, user_functions: UserFunctions) -> list[Tool]:
    functions = [_resolve("episode.tools", spec, user_functions, is_class=False) for spec in config.episode.tools]
    tools = [make_tool(function, config.sandbox) for function in functions]
    if config.episode.mcp_servers:
        extras.require("mcp", "episode.mcp_servers")
        from rollgrove.episodes.mcp.loading import load_mcp_tools

        tools += load_mcp_tools(config.episode)
    _check_names_differ(tools)
    return tools


def _check_names_differ(tools: Sequence[Tool]) -> None:
    by_name: dict[str, Tool] = {}
    for tool in tools:
        first = by_name.setdefault(tool.name, tool)
        if first is tool:
            continue
        if tool.server is None:
            raise InputError(
                f"episode.tools has two functions called {tool.name}, which the model can't tell apart. Rename one."
            )
        raise InputError(
            f"{first.server.name if first.server else 'episode.tools'} and {tool.server.name} both have a tool called "
            f"{tool.name}, which the model can't tell apart. Leave one out: an entry of episode.mcp_servers can list "
            "the tools to use, in its key tools."
        )


def tool_notices(tools: Sequence[Tool]) -> list[str]:
    """Return a notice for each tool whose parameter `row` may be meant for the dataset's row, but does not get it."""
    notices = []
    for tool in tools:
        row_schema = tool.schema["function"]["parameters"]["properties"].get("row")
        if tool.server is None and row_schema and row_schema.get("type") == "object":
            notices.append(
                f"the model fills the parameter row of the tool {tool.name}. To get the dataset's row there, remove "
                "its type hint, or use the hint rollgrove.types.Row."
            )
    return notices


def load_environment(config: Config, user_functions: UserFunctions) -> EnvironmentSpec | None:
    """Load `episode.environment` if it is set, and check the signatures of its constructor, `reset` and `step`."""
    entry = config.episode.environment
    if entry is None:
        return None
    environment_class = _resolve("episode.environment", entry.function, user_functions, is_class=True)
    label = f"the environment {entry.function.rpartition(':')[2]}"

    reset = getattr(environment_class, "reset", None)
    step = getattr(environment_class, "step", None)
    if not (isinstance(environment_class, type) and callable(reset) and callable(step)):
        raise InputError(f"{label} should be a class with the methods reset(self) and step(self, completion).")
    try:
        inspect.signature(environment_class).bind(**entry.kwargs)
    except TypeError as error:
        raise InputError(f"{label} can't be created with the entry's kwargs: {error}.") from None
    completion_parameter, step_inputs = _step_parameters(label, step)
    notices = []
    if completion_parameter in _STEP_INPUTS:
        notices.append(
            f"{label} gets the whole completion, with any thinking, as the first parameter of step, although that is "
            f"called {completion_parameter}. To get only that part, write step(self, completion, "
            f"{completion_parameter})."
        )

    reset_inputs = _reset_inputs(label, reset)
    if config.ttrl and "answer" in reset_inputs:
        raise InputError(
            f"{label} takes answer in reset, but ttrl is set, and TTRL must not train on labels. Remove the parameter."
        )
    return EnvironmentSpec(environment_class, entry.kwargs, reset_inputs, step_inputs, tuple(notices))


def _step_parameters(label: str, step: Callable[..., Any]) -> tuple[str, frozenset[str]]:
    """Return the name of the parameter of `step` that gets the completion, and the other values that `step` takes."""
    signature = inspect.signature(step)
    names = list(signature.parameters)
    step_inputs = frozenset(name for name in names[2:] if name in _STEP_INPUTS)
    try:
        signature.bind("self", "completion", **dict.fromkeys(step_inputs))
    except TypeError as error:
        raise InputError(
            f"{label} has a step method that can't be called as step(completion): {error}. Further parameters are "
            f"filled by name from {', '.join(_STEP_INPUTS)}."
        ) from None
    return names[:2][-1], step_inputs


def _reset_inputs(label: str, reset: Callable[..., Any]) -> frozenset[str]:
    """Return the values that `reset` takes. Raise `InputError` if it needs any other."""
    parameters = list(inspect.signature(reset).parameters.values())[1:]  # without `self`
    for parameter in parameters:
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_required and parameter.name not in _RESET_INPUTS:
            raise InputError(
                f"{label} has a parameter {parameter.name} in reset, which nothing fills. Parameters are filled by "
                f"name from {', '.join(_RESET_INPUTS)}."
            )
    return frozenset(parameter.name for parameter in parameters if parameter.name in _RESET_INPUTS)


def _resolve(config_key: str, spec: str, user_functions: UserFunctions, *, is_class: bool) -> Callable[..., Any]:
    """Return the tool or the environment class that `spec` names."""
    if spec in user_functions:
        return user_functions[spec]
    if ":" not in spec:
        # The built-in environments are the names that begin with a capital.
        builtin_names = [name for name in rollgrove.episodes.__all__ if name[0].isupper() == is_class]
        if spec not in builtin_names:
            raise InputError(
                f"{config_key} has {spec}, which is not built in.{did_you_mean(spec, builtin_names)} Name your own as "
                "file.py:name or package.module:name."
            )
        spec = f"rollgrove.episodes:{spec}"
    reference = locate_function(config_key, spec)
    return reference(allow_class=is_class)
