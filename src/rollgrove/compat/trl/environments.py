"""Adapters from TRL's `tools` and `environment_factory` to rollgrove's tools and environments."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from rollgrove.compat.trl.calling import Function, accepted_kwargs, call_user_function
from rollgrove.compat.trl.datasets import PLACEHOLDER_PROMPT_COLUMN
from rollgrove.compat.trl.images import has_image_parts, without_images
from rollgrove.errors import InputError
from rollgrove.rewards.functions import function_name
from rollgrove.types import Message, Row
from rollgrove.utils.runtime import on_callers_thread

# Each episode runs in its own asyncio task, so this variable gives a tool the environment instance of its episode.
_current_instance: ContextVar[Any] = ContextVar("environment")


def as_tool(function: Function, *, is_method: bool = False) -> Function:
    """Wrap a TRL tool so that it runs on the script's thread and returns text.

    If `is_method` is set, the tool calls the method of the same name on the current episode's environment instance.
    """

    @functools.wraps(function)
    async def tool(**arguments: Any) -> str:
        target = getattr(_current_instance.get(), function.__name__) if is_method else function
        result = await call_user_function(target, **arguments)
        if isinstance(result, list) and has_image_parts(result):
            warnings.warn(
                f"the tool {function_name(function)} returns an image, which the model does not see. In rollgrove, a "
                "tool's result is text. For images in later turns, use an agent (docs/agents.md).",
                stacklevel=1,
            )
            return without_images([{"content": result}])[0]["content"]  # type: ignore[no-any-return]
        return str(result)

    tool.__name__ = function_name(function)
    return tool


class EnvironmentAdapter:
    """A TRL `environment_factory`, split into an environment class, tools and a reward for rollgrove.

    In a TRL environment, `reset` takes the row's columns, `get_reward` scores the episode, and every other public
    method is a tool.
    """

    def __init__(self, factory: Any) -> None:
        if not callable(factory):
            raise InputError(
                "environment_factory must be one class or function. Several environments are not supported."
            )
        instance = factory()
        self.name = type(instance).__name__
        functions = inspect.getmembers(type(instance), inspect.isfunction)
        methods = [name for name, _ in functions if not name.startswith("_")]
        if "reset" not in methods:
            raise InputError(f"environment_factory returns a {self.name}, which has no reset method. Add one.")

        self.has_reward = "get_reward" in methods
        tool_names = [name for name in methods if name not in ("reset", "get_reward")]
        self.tools = [as_tool(getattr(instance, name), is_method=True) for name in tool_names]
        self.episode_class = _make_episode_class(self.name, factory, idle_instances=[instance])

    @staticmethod
    async def reward(environments: Sequence[Any]) -> list[Any]:
        """Return `get_reward()` of each environment instance. The signature is that of a TRL reward function."""
        return [await call_user_function(instance.get_reward) for instance in environments]


def _append_observation(content: Any, observation: Any) -> Any:
    """Return the content of a message with the observation at its end. Each is text, or a list of content parts."""
    if not observation:
        return content
    if isinstance(content, str) and isinstance(observation, str):
        return content + observation
    return [*_as_parts(content), *_as_parts(observation)]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _make_episode_class(name: str, factory: Function, idle_instances: list[Any]) -> type:
    """Return a rollgrove environment class. Each of its objects borrows a TRL environment instance for one episode."""

    class Episode:
        async def reset(self, row: Row) -> list[Message]:
            """Reset a TRL instance, and return the row's prompt with the first observation appended."""
            if idle_instances:
                self.instance = idle_instances.pop()
            else:
                self.instance = await on_callers_thread(factory)
            # Reward functions read the instance after the episode, so reuse it only after this Episode is freed.
            weakref.finalize(self, idle_instances.append, self.instance)
            _current_instance.set(self.instance)

            columns = {column: value for column, value in row.items() if column != PLACEHOLDER_PROMPT_COLUMN}
            *earlier_messages, last_message = row.get("prompt") or [{"role": "user", "content": ""}]
            observation = await call_user_function(self.instance.reset, **accepted_kwargs(self.instance.reset, columns))
            content = _append_observation(last_message["content"], observation)
            self.prompt = [*earlier_messages, {**last_message, "content": content}]
            return self.prompt

        async def step(self, completion: str) -> None:
            """End the episode. This is called for an assistant turn that calls no tool."""

    Episode.__name__ = name  # the run's config records the environment by this name
    return Episode
