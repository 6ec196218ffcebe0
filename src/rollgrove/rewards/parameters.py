"""Filling a function's parameters by name."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.errors import InputError
from rollgrove.text import did_you_mean, excerpt
from rollgrove.types import Prompt, Trajectory

_OF_PROMPT = {"prompt": "text", "messages": "messages", "answer": "answer", "row": "row"}
_BY_THEIR_NAMES = {name: name for name in ("tokens", "finish_reason", "turns", "environment_reward")}
_OF_REPLY = {"completion": "text"} | _BY_THEIR_NAMES
_OF_GROUP = {"completions": "text"} | _BY_THEIR_NAMES


@dataclass(frozen=True)
class Parameters:
    taken: frozenset[str]
    """Which of our values the function takes."""
    required: frozenset[str]
    kwargs: Mapping[str, Any]

    def calls(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        """The arguments of each call that a group needs."""
        shared = {name: getattr(prompt, field) for name, field in _OF_PROMPT.items()}
        if "completions" in self.taken:
            own = [{name: [getattr(reply, field) for reply in trajectories] for name, field in _OF_GROUP.items()}]
        else:
            own = [{name: getattr(reply, field) for name, field in _OF_REPLY.items()} for reply in trajectories]
        return [
            {name: value for name, value in (shared | values).items() if name in self.taken} | dict(self.kwargs)
            for values in own
        ]


def read_parameters(
    label: str, function: Callable[..., Any], kwargs: Mapping[str, Any], columns: Collection[str]
) -> Parameters:
    """Refuse a function that can't be called. `label` names it, and `columns` are the data's, for messages."""
    try:
        signature = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"{label} has no parameters that can be read. Wrap it in a function.") from None
    named = {p.name: p for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature)
    offered = [*(_OF_GROUP if "completions" in named else _OF_REPLY), *_OF_PROMPT]
    for key in kwargs:
        if key in offered:
            raise InputError(f"{label} has {key} in its kwargs, but that is filled from each sample.")
        if key not in named and not takes_any:
            hint = did_you_mean(key, named) or f" It takes {', '.join(named)}."
            raise InputError(f"{label} has {key} in its kwargs, but no such parameter.{hint}")
    for p in signature:
        if p.default is p.empty and p.kind is p.POSITIONAL_ONLY:
            raise InputError(f"{label} takes {p.name} by position only, but parameters are filled by name.")
        if p.name not in named or p.name in offered or p.name in kwargs:
            continue
        built_in = getattr(function, "__module__", "").startswith("rollgrove.")
        # Left at its default, it would look as if it had the column's value.
        if p.name in columns and not built_in:
            raise InputError(
                f"{label} has a parameter {p.name}, but columns are not passed by name. Take row instead and read "
                f"row[{p.name!r}], or set {p.name} in the entry's kwargs."
            )
        if p.default is p.empty and built_in:
            raise InputError(
                f"{label} needs {p.name}. Write its entry as {{function: ..., kwargs: {{{p.name}: ...}}}}."
            )
        if p.default is p.empty:
            raise InputError(
                f"{label} has a parameter {p.name}, which nothing fills.{did_you_mean(p.name, offered)} Parameters are "
                f"filled by name from {', '.join(offered)} and the entry's kwargs. row has {excerpt(list(columns))}."
            )
    taken = frozenset(key for key in offered if key in named or takes_any)
    if taken <= _OF_PROMPT.keys():
        raise InputError(f"{label} never sees the reply. Give it a parameter named completion.")
    required = frozenset(key for key in taken if key in named and named[key].default is named[key].empty)
    return Parameters(taken, required, kwargs)
