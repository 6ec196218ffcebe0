"""Finding and checking a run's tools and environment."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import rollgrove.episodes
from rollgrove.config import Config
from rollgrove.episodes.tools import Tool
from rollgrove.errors import InputError
from rollgrove.rewards.functions import Objects
from rollgrove.rewards.loading import locate_function
from rollgrove.utils.text import did_you_mean

_OFFERED = ("prompt", "answer", "row")


@dataclass(frozen=True)
class Environment:
    make: Callable[..., Any]
    kwargs: Mapping[str, Any]
    taken: frozenset[str]
    """The parameters of its `reset`."""


def load_tools(config: Config, objects: Objects) -> list[Tool]:
    tools = [Tool(_find("episode.tools", spec, objects, classes=False)) for spec in config.episode.tools]
    if twice := [name for name, number in Counter(tool.name for tool in tools).items() if number > 1]:
        raise InputError(f"episode.tools has two functions called {twice[0]}, which the model can't tell apart.")
    return tools


def load_environment(config: Config, objects: Objects) -> Environment | None:
    if (entry := config.episode.environment) is None:
        return None
    made = _find("episode.environment", entry.function, objects, classes=True)
    label = f"the environment {entry.function.rpartition(':')[2]}"
    reset, step = (getattr(made, method, None) for method in ("reset", "step"))
    if not (isinstance(made, type) and callable(reset) and callable(step)):
        raise InputError(f"{label} should be a class with the methods reset(self) and step(self, completion).")
    for method, arguments, keywords in ((made, (), entry.kwargs), (step, ("self", "completion"), {})):
        try:
            inspect.signature(method).bind(*arguments, **keywords)
        except TypeError as error:
            how = "with the reply, as step(completion)" if arguments else "with the entry's kwargs"
            raise InputError(f"{label} can't be called {how}: {error}.") from None
    parameters = list(inspect.signature(reset).parameters.values())[1:]
    for each in parameters:
        if each.name not in _OFFERED and each.default is each.empty and each.kind is not each.VAR_KEYWORD:
            raise InputError(
                f"{label} has a parameter {each.name} in reset, which nothing fills. Parameters are filled by name "
                f"from {', '.join(_OFFERED)}."
            )
    taken = frozenset(each.name for each in parameters if each.name in _OFFERED)
    if config.ttrl and "answer" in taken:
        raise InputError(f"{label} takes answer in reset, but under ttrl no label may reach training. Remove that.")
    return Environment(made, entry.kwargs, taken)


def _find(key: str, spec: str, objects: Objects, *, classes: bool) -> Callable[..., Any]:
    if spec in objects:
        return objects[spec]
    if ":" not in spec:
        known = [name for name in rollgrove.episodes.__all__ if name[0].isupper() == classes]
        if spec not in known:
            raise InputError(
                f"{key} has {spec}, which is not built in.{did_you_mean(spec, known)} Name your own as file.py:name or "
                "package.module:name."
            )
        spec = f"rollgrove.episodes:{spec}"
    return locate_function(key, spec)(classes=classes)
