"""What a Python caller passes as objects, in place of names in the config."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.config import FROM_PYTHON
from rollgrove.orchestrator.callbacks import TrainerCallback
from rollgrove.rewards.builtin.setup import built_in_name
from rollgrove.rewards.functions import function_name

PathLike = str | os.PathLike[str]
DataArgument = Iterable[Mapping[str, Any]] | PathLike | Sequence[PathLike]
FunctionArgument = Callable[..., Any] | str | Mapping[str, Any]


@dataclass
class UserObjects:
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
    callback: TrainerCallback = field(default_factory=TrainerCallback)


def collect_user_objects(
    model: PreTrainedModel | PathLike | None,
    tokenizer: PreTrainedTokenizerBase | None,
    data: Mapping[str, DataArgument | None],
    reward: FunctionArgument | Sequence[FunctionArgument] | None,
    extractor: FunctionArgument | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
) -> UserObjects:
    user_objects = UserObjects(tokenizer=tokenizer)
    if isinstance(model, str | os.PathLike):
        user_objects.overrides["model.path"] = model
    elif model is not None:
        user_objects.overrides["model.path"], user_objects.model = FROM_PYTHON, model
    for key, rows in data.items():
        first = rows[0] if isinstance(rows, list | tuple) and rows else rows
        if isinstance(first, str | os.PathLike):
            user_objects.overrides[key] = rows
        elif rows is not None:
            user_objects.overrides[key], user_objects.rows[key] = FROM_PYTHON, rows

    def named(entry: Any) -> Any:
        if isinstance(entry, Mapping) and "function" in entry:
            return {**entry, "function": named(entry["function"])}
        if not callable(entry):
            return entry
        if name := built_in_name(entry):
            return name
        spec = f"{FROM_PYTHON}:{function_name(entry)}"
        spec += f"_{len(user_objects.functions) + 1}" if spec in user_objects.functions else ""
        user_objects.functions[spec] = entry
        return spec

    if reward is not None:
        user_objects.overrides["reward.functions"] = list(
            map(named, reward if isinstance(reward, list | tuple) else [reward])
        )
    if extractor is not None:
        user_objects.overrides["ttrl.extractor"] = named(extractor)
    if tools is not None:
        user_objects.overrides["episode.tools"] = list(
            map(named, tools if isinstance(tools, list | tuple) else [tools])
        )
    if environment is not None:
        user_objects.overrides["episode.environment"] = named(environment)
    return user_objects
