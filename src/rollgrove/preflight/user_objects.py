"""What a Python caller passes as objects, in place of names in the config."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import FROM_PYTHON
from rollgrove.orchestrator.callbacks import Observer
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import function_name

PathLike = str | os.PathLike[str]
Data = Iterable[Mapping[str, Any]] | PathLike | Sequence[PathLike]
Entry = Callable[..., Any] | str | Mapping[str, Any]


@dataclass
class Given:
    model: PreTrainedModel | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    rows: dict[str, Any] = field(default_factory=dict)
    """By config key."""
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """By the text that stands for each in the config."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """These record the objects in the config."""
    notices: Sequence[str] = ()
    """A front end's, for the plan."""
    observer: Observer = field(default_factory=Observer)


def collect(
    model: PreTrainedModel | PathLike | None,
    tokenizer: PreTrainedTokenizerBase | None,
    data: Mapping[str, Data | None],
    reward: Entry | Sequence[Entry] | None,
    extractor: Entry | None = None,
    tools: Sequence[Entry] | None = None,
    environment: Entry | None = None,
) -> Given:
    given = Given(tokenizer=tokenizer)
    if isinstance(model, str | os.PathLike):
        given.overrides["model.path"] = model
    elif model is not None:
        given.overrides["model.path"], given.model = FROM_PYTHON, model
    for key, rows in data.items():
        first = rows[0] if isinstance(rows, list | tuple) and rows else rows
        if isinstance(first, str | os.PathLike):
            given.overrides[key] = rows
        elif rows is not None:
            given.overrides[key], given.rows[key] = FROM_PYTHON, rows

    def named(entry: Any) -> Any:
        if isinstance(entry, Mapping) and "function" in entry:
            return {**entry, "function": named(entry["function"])}
        if not callable(entry):
            return entry
        if name := built_in_name(entry):
            return name
        spec = f"{FROM_PYTHON}:{function_name(entry)}"
        spec += f"_{len(given.functions) + 1}" if spec in given.functions else ""
        given.functions[spec] = entry
        return spec

    if reward is not None:
        given.overrides["reward.functions"] = list(map(named, reward if isinstance(reward, list | tuple) else [reward]))
    if extractor is not None:
        given.overrides["ttrl.extractor"] = named(extractor)
    if tools is not None:
        given.overrides["episode.tools"] = list(map(named, tools if isinstance(tools, list | tuple) else [tools]))
    if environment is not None:
        given.overrides["episode.environment"] = named(environment)
    return given
