"""A reward function with its settings, and how its parameters are filled."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollgrove.config.schema import RewardConfig, RewardEntry
from rollgrove.errors import InputError
from rollgrove.rewards.loading import load_function
from rollgrove.text import did_you_mean
from rollgrove.types import Prompt, Trajectory

_OF_PROMPT = {"prompt": "text", "answer": "answer", "row": "row"}
_OF_REPLY = {"completion": "text", "tokens": "tokens", "finish_reason": "finish_reason"}
_OF_GROUP = {"completions": "text", "tokens": "tokens", "finish_reason": "finish_reason"}
_DEFAULT_CONCURRENCY = 32


@dataclass(frozen=True)
class RewardFunction:
    name: str
    entry: RewardEntry
    function: Callable[..., Any]
    given: bool
    """Passed as an object, so it can't be loaded by name in another process."""
    parameters: frozenset[str]
    required: frozenset[str]

    @property
    def takes_group(self) -> bool:
        return "completions" in self.parameters

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(type(self.function).__call__)

    @property
    def concurrency(self) -> int:
        return self.entry.concurrency or _DEFAULT_CONCURRENCY

    def calls(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        """The arguments of each call that a group needs."""
        shared = {name: getattr(prompt, field) for name, field in _OF_PROMPT.items()}
        if self.takes_group:
            own = [{name: [getattr(reply, field) for reply in trajectories] for name, field in _OF_GROUP.items()}]
        else:
            own = [{name: getattr(reply, field) for name, field in _OF_REPLY.items()} for reply in trajectories]
        return [
            {name: value for name, value in (shared | values).items() if name in self.parameters} | self.entry.kwargs
            for values in own
        ]


def load_rewards(config: RewardConfig, given: Mapping[str, Callable[..., Any]]) -> list[RewardFunction]:
    """`given` has the functions passed as objects, by the text that stands for them in the config."""
    functions: list[RewardFunction] = []
    seen: Counter[str] = Counter()
    for entry in config.functions:
        function = given.get(entry.function) or load_function("reward.functions", entry.function)
        name = entry.name or entry.function.rpartition(":")[2]
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        reward = RewardFunction(name, entry, function, entry.function in given, *_parameters(name, function, entry))
        if entry.concurrency is not None and not reward.is_async:
            raise InputError(
                f"the reward {name} has concurrency {entry.concurrency}, but is not async. Remove that; "
                "reward.workers sets how many plain functions run at once."
            )
        functions.append(reward)
    return functions


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _parameters(name: str, function: Callable[..., Any], entry: RewardEntry) -> tuple[frozenset[str], frozenset[str]]:
    """Which of our values the function takes, and which of them it can't do without."""
    try:
        signature = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"the reward {name} has no parameters that can be read. Wrap it in a function.") from None
    named = {p.name: p for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature)
    offered = [*_OF_PROMPT, *(_OF_GROUP if "completions" in named else _OF_REPLY)]
    for key in entry.kwargs:
        if key in offered:
            raise InputError(f"the reward {name} has {key} in its kwargs, but that is filled from each sample.")
        if key not in named and not takes_any:
            hint = did_you_mean(key, named) or f" It takes {', '.join(named)}."
            raise InputError(f"the reward {name} has {key} in its kwargs, but no such parameter.{hint}")
    for p in signature:
        if p.default is p.empty and p.kind is p.POSITIONAL_ONLY:
            raise InputError(f"the reward {name} takes {p.name} by position only, but parameters are filled by name.")
        if p.default is p.empty and p.name in named and p.name not in (*offered, *entry.kwargs):
            raise InputError(
                f"the reward {name} has a parameter {p.name}, which nothing fills.{did_you_mean(p.name, offered)} "
                f"Parameters are filled by name from {', '.join(offered)} and the entry's kwargs; another column of "
                f"the data is row[{p.name!r}]."
            )
    taken = frozenset(key for key in offered if key in named or takes_any)
    if taken <= _OF_PROMPT.keys():
        raise InputError(f"the reward {name} never sees the reply. Give it a parameter named completion.")
    return taken, frozenset(key for key in taken if key in named and named[key].default is named[key].empty)
