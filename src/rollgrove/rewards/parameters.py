"""Filling a function's parameters by name."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.outcomes import Arguments
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.text import did_you_mean, excerpt

_OF_PROMPT = {"prompt": "text", "messages": "messages", "answer": "answer", "row": "row"}
_BY_THEIR_NAMES = {name: name for name in ("tokens", "finish_reason", "turns", "environment_reward", "environment")}
_OF_COMPLETION = {"completion": "text"} | _BY_THEIR_NAMES
_OF_GROUP = {"completions": "text"} | _BY_THEIR_NAMES

Source = str | tuple[str]
"""One of our names, or `row.column`. In a list, it is repeated for each reply of the group."""


@dataclass(frozen=True)
class Parameters:
    sources: Mapping[str, Source]
    """What fills each parameter."""
    required: frozenset[str]
    kwargs: Mapping[str, Any]

    @property
    def taken(self) -> set[str]:
        """Which of our values the function takes."""
        return set(map(_origin, self.sources.values()))

    def calls(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Arguments]:
        """The arguments of each call that a group needs."""
        shared = {name: getattr(prompt, field) for name, field in _OF_PROMPT.items()}
        completions = len(trajectories) if "completions" in self.taken else None
        if completions:
            own = [
                {name: [getattr(completion, field) for completion in trajectories] for name, field in _OF_GROUP.items()}
            ]
        else:
            own = [
                {name: getattr(completion, field) for name, field in _OF_COMPLETION.items()}
                for completion in trajectories
            ]

        def read(source: Source, value: Any) -> Any:
            for key in _path(source).split("."):
                value = (value or {}) if key == "*" else value.get(key) if isinstance(value, Mapping) else None
            return [value] * len(trajectories) if isinstance(source, tuple) else value

        environments = [completion.environment for completion in trajectories] if "environment" in self.taken else []
        filled = ({name: read(source, shared | values) for name, source in self.sources.items()} for values in own)
        return [Arguments(values | dict(self.kwargs), completions, environments) for values in filled]


def _path(source: Source) -> str:
    return source if isinstance(source, str) else source[0]


def _origin(source: Source) -> str:
    return _path(source).partition(".")[0]


def _offer(label: str, renamed: Mapping[str, Source], named: Collection[str]) -> Mapping[str, Source]:
    grouped = "completions" in (renamed.values() if renamed else named)
    ours = [*(_OF_GROUP if grouped else _OF_COMPLETION), *_OF_PROMPT]
    for name, source in renamed.items():
        if (path := _path(source)) not in ours and not path.startswith("row."):
            raise InputError(
                f"{label} has {name}: {path} in its arguments.{did_you_mean(path, ours)} Use {', '.join(ours)} or "
                "row.column."
            )
    # A function that takes any keyword should not be bound to the trainer's process by that.
    return renamed or {name: name for name in ours if name != "environment" or name in named}


def read_parameters(
    label: str,
    function: Callable[..., Any],
    kwargs: Mapping[str, Any],
    columns: Collection[str],
    renamed: Mapping[str, Source] | None = None,
) -> Parameters:
    """Refuse a function that can't be called. `label` names it, and `columns` are the data's, for messages."""
    try:
        signature = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"{label} has no parameters that can be read. Wrap it in a function.") from None
    named = {p.name: p for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature)
    offered = _offer(label, renamed or {}, named)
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
        if p.name in columns and not built_in and not renamed:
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
                f"filled by name from {', '.join(offered)} and the entry's kwargs. row has {excerpt(list(columns))}. "
                "To keep other names, give the entry `arguments`."
            )
    sources = {name: source for name, source in offered.items() if name in named or takes_any}
    if set(map(_origin, sources.values())) <= _OF_PROMPT.keys():
        wanted = next((name for name, source in offered.items() if source in ("completion", "completions")), None)
        cure = f"Give it a parameter named {wanted}." if wanted else "Name completion in its arguments."
        raise InputError(f"{label} never sees the reply. {cure}")
    required = (
        source for name, source in sources.items() if name in named and named[name].default is named[name].empty
    )
    return Parameters(sources, frozenset(map(_origin, required)), kwargs)
