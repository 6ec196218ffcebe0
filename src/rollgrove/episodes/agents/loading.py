"""Load and check a task's agent."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollgrove.config import Config
from rollgrove.episodes.agents.exceptions import check_exception_names
from rollgrove.episodes.agents.process_setup import bypassing_proxy
from rollgrove.errors import InputError
from rollgrove.rewards.functions import UserFunctions, function_name
from rollgrove.rewards.loading import locate_function
from rollgrove.utils.text import did_you_mean

_INPUTS = ("base_url", "api_key", "model", "prompt", "messages", "answer", "row")


@dataclass(frozen=True)
class Agent:
    """The user's function, and how to call it."""

    function: Callable[..., Any]
    kwargs: Mapping[str, Any]
    inputs: frozenset[str]
    """The parameters that rollgrove fills."""
    needs_answer: bool
    """Whether it takes `answer`, without a default."""

    @property
    def name(self) -> str:
        return function_name(self.function)


def load_agent(config: Config, user_functions: UserFunctions) -> Agent | None:
    """Load `episode.agent` if it is set, and check its signature."""
    entry = config.episode.agent
    if entry is None:
        return None
    if entry.function in user_functions:
        function = user_functions[entry.function]
    elif ":" in entry.function or entry.function.endswith(".py"):
        with bypassing_proxy():  # A client reads the proxy settings when it is made, which may be on import.
            function = locate_function("episode.agent", entry.function)()
    else:
        raise InputError(f"episode.agent is {entry.function}. Name it as file.py:function or package.module:function.")

    label = f"the agent {function_name(function)}"
    if isinstance(function, type) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InputError(f"{label} is a class or a generator. Use a function that plays one episode and returns.")
    signature = inspect.signature(function)
    inputs = _inputs(label, signature, entry.kwargs)
    if config.ttrl and "answer" in inputs:
        if "answer" in signature.parameters:
            raise InputError(
                f"{label} takes answer, but ttrl is set, and TTRL must not train on labels. Remove the parameter."
            )
        inputs -= {"answer"}
    if config.data.system_prompt is not None and "messages" not in inputs:
        raise InputError(
            f"data.system_prompt is set, but {label} writes its own messages, so the model would never see it. Remove "
            "it, or give the agent a parameter messages, which gets the prompt's messages."
        )
    check_exception_names(config.episode.exception_rewards)

    answer = signature.parameters.get("answer")
    return Agent(function, entry.kwargs, inputs, needs_answer=answer is not None and answer.default is answer.empty)


def _inputs(label: str, signature: inspect.Signature, kwargs: Mapping[str, Any]) -> frozenset[str]:
    """Return the values that the agent takes. Raise `InputError` if it can't be called with them and `kwargs`."""
    parameters = signature.parameters
    for name in kwargs:
        if name in _INPUTS:
            raise InputError(f"episode.agent.kwargs has {name}, which rollgrove fills for each episode. Remove it.")
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inputs = frozenset(name for name in _INPUTS if takes_any_name or name in parameters)
    try:
        signature.bind(**dict.fromkeys(inputs), **kwargs)
    except TypeError as error:
        unfilled = [name for name in parameters if name not in inputs and repr(name) in str(error)]
        hint = did_you_mean(unfilled[0], _INPUTS) if unfilled else ""
        raise InputError(
            f"{label} can't be called: {error}.{hint} Its parameters are filled by name from {', '.join(_INPUTS)}, and "
            "from episode.agent.kwargs."
        ) from None

    for name in ("base_url", "api_key"):
        if name not in inputs:
            raise InputError(
                f"{label} has no parameter {name}, so it can't reach the model that is trained. Give it base_url and "
                "api_key, and pass both to its OpenAI client."
            )
    return inputs
