"""A program's rewards, tools and environment, in our conventions.

Its plain functions run on its own thread, as under TRL: they may keep state, and use signals as math-verify does.
"""

import copy
import functools
import inspect
import math
import re
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.episodes.tools import parse_tool_calls
from rollgrove.errors import InputError
from rollgrove.rewards.builtin.classifier import check_reward_model, load_reward_model
from rollgrove.rewards.functions import function_name
from rollgrove.types import Message, Row
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import error_summary, excerpt

STAND_IN_COLUMN = "rollgrove_prompt"
"""Where the environment writes the prompt, the data needs one to be checked with."""

Function = Callable[..., Any]

_playing: ContextVar[Any] = ContextVar("environment")


@dataclass
class Context:
    """What all rewards of a trainer share."""

    offered: Callable[[], dict[str, Any]]
    """Keywords that don't come from the samples."""
    tools: list[str] = field(default_factory=list)


class Reward:
    def __init__(self, function: Function, name: str, context: Context) -> None:
        self._function, self._context, self.__name__ = function, context, name

    async def __call__(
        self, completions: list[str], turns: list[list[Message]], tokens: list[Any], row: Row, environment: list[Any]
    ) -> Any:
        extras: dict[str, Sequence[Any]] = {}
        columns = {name: value for name, value in row.items() if name not in ("prompt", "completion", STAND_IN_COLUMN)}
        prompts = [episode.prompt if episode else copy.deepcopy(row["prompt"]) for episode in environment]
        chats = not isinstance(prompts[0], str)
        keywords = {
            **{name: [copy.deepcopy(value) for _ in completions] for name, value in columns.items()},
            "prompts": prompts,
            "completions": [list(map(self._parsed, each)) for each in turns] if chats else completions,
            "completion_ids": tokens,
            "log_extra": extras.__setitem__,
            **({"environments": [episode.instance for episode in environment]} if environment[0] else {}),
            **self._context.offered(),
        }
        scores = await _call(self._function, **_accepted(self._function, keywords))
        if isinstance(scores, str | dict) or not hasattr(scores, "__len__"):
            return scores  # to be reported as what it is
        return [
            {**{name: values[at] for name, values in extras.items()}, "score": None if _is_nan(score) else score}
            for at, score in enumerate(scores)
        ]

    def _parsed(self, message: Message) -> Message:
        calls = parse_tool_calls(message["content"], self._context.tools) if message["role"] == "assistant" else []
        if not (calls := [call for call in calls if not call.problem]):
            return message
        said = re.match(r"(?s)(.*?)<tool_call>", message["content"])
        described = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        return {"role": "assistant", "content": said[1].strip() if said else "", "tool_calls": described}


def reward_name(reward: Any) -> str:
    name = reward if isinstance(reward, str) else getattr(reward, "name_or_path", None)
    return function_name(reward) if not name else str(name).rstrip("/").rpartition("/")[2]


def as_function(reward: Any, tokenizer: PreTrainedTokenizerBase | None, template_kwargs: dict[str, Any]) -> Function:
    """A reward model, by name or as an object, becomes a function."""
    if not isinstance(reward, str | PreTrainedModel):
        if not callable(reward):
            raise InputError(f"reward_funcs has {excerpt(reward)}. Pass functions, reward models or their names.")
        return reward  # type: ignore[no-any-return]
    try:
        if isinstance(reward, str):
            check_reward_model(reward, "cpu")
            reward, own = load_reward_model(reward, "cuda" if torch.cuda.is_available() else "cpu")
            tokenizer = tokenizer or own
        reader: Any = tokenizer or AutoTokenizer.from_pretrained(reward.name_or_path)
    except (OSError, ValueError) as error:
        raise InputError(f"reward_funcs has a reward model that can't be used: {error_summary(error)}") from error

    @torch.inference_mode()
    def score(prompts: list[Any], completions: list[Any]) -> list[float]:
        texts = (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        chat = functools.partial(reader.apply_chat_template, tokenize=False, **template_kwargs)
        encode = functools.partial(reader, add_special_tokens=False, return_tensors="pt")
        inputs = (encode(text if isinstance(text, str) else chat(text)).to(reward.device) for text in texts)
        return [float(reward.eval()(**each).logits[0, 0]) for each in inputs]

    return score


def check_parameters(function: Function, name: str, columns: Sequence[str], has_environment: bool) -> None:
    offered = ["prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"]
    offered += ["environments"] * has_environment + [each for each in columns if each not in ("prompt", "completion")]
    try:
        inspect.signature(function).bind(**_accepted(function, dict.fromkeys(offered)))
    except TypeError as error:
        raise InputError(f"the reward {name} can't be called: {error}. It is given {', '.join(offered)}.") from None


def as_tool(function: Function, *, is_method: bool = False) -> Function:
    @functools.wraps(function)
    async def tool(**arguments: Any) -> str:
        return str(await _call(getattr(_playing.get(), function.__name__) if is_method else function, **arguments))

    tool.__name__ = function_name(function)
    return tool


class Environments:
    """TRL's kind: `reset` takes the row's columns, `get_reward` scores, and every other public method is a tool."""

    def __init__(self, factory: Any) -> None:
        if not callable(factory):
            raise InputError("environment_factory should be one class or function. Several can't be honoured.")
        idle = [first := factory()]
        methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if not name.startswith("_")]
        if "reset" not in methods:
            raise InputError(f"environment_factory makes a {type(first).__name__}, which has no reset. Add one.")
        self.name, self.scores = type(first).__name__, "get_reward" in methods
        self.tools = [as_tool(getattr(first, n), is_method=True) for n in methods if n not in ("reset", "get_reward")]

        class Episode:
            async def reset(self, row: Row) -> list[Message]:
                self.instance = idle.pop() if idle else await on_callers_thread(factory)
                weakref.finalize(self, idle.append, self.instance)  # it is used again once no reward can need it
                _playing.set(self.instance)
                columns = {name: value for name, value in row.items() if name != STAND_IN_COLUMN}
                *earlier, last = row.get("prompt") or [{"role": "user", "content": ""}]
                opening = await _call(self.instance.reset, **_accepted(self.instance.reset, columns))
                self.prompt = [*earlier, {**last, "content": last["content"] + (opening or "")}]
                return self.prompt

            async def step(self, completion: str) -> None:
                """A reply that calls no tool ends the episode."""

        Episode.__name__ = self.name
        self.episode = Episode

    @staticmethod
    async def reward(environments: Sequence[Any]) -> list[Any]:
        return [await _call(each.get_reward) for each in environments]


async def _call(function: Function, /, **keywords: Any) -> Any:
    result = await on_callers_thread(function, **keywords)
    return await result if inspect.isawaitable(result) else result


def _accepted(function: Function, keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


def _is_nan(score: Any) -> bool:
    """TRL reads that as None."""
    return hasattr(score, "__float__") and math.isnan(score)
