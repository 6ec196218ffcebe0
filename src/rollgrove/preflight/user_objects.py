"""The objects that a Python caller passes in place of paths and names in the config."""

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
    """A config holds only text, so each object is kept here, and the config gets a placeholder for it."""

    model: PreTrainedModel | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    rows: dict[str, Any] = field(default_factory=dict)
    """The datasets, by config key (`data.train` or `data.eval`)."""
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions, by their placeholder in the config."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The config overrides that put the placeholders in place."""
    notices: Sequence[str] = ()
    """Informational lines from the caller, such as the verl or TRL front end, which are printed before the run."""
    allows_unread_template_kwargs: bool = False
    """Whether a key of `data.chat_template_kwargs` that the template never reads gets a notice and not an error."""
    callback: TrainerCallback = field(default_factory=TrainerCallback)
    branch_from: PathLike | None = None
    """The argument of `--from`. It is no config key, because the saved config must resume the branch without it."""

    def add_function(self, entry: Any) -> Any:
        """Keep the function of a config entry, and return the entry with a name or placeholder in its place."""
        if isinstance(entry, Mapping) and "function" in entry:
            return {**entry, "function": self.add_function(entry["function"])}
        if not callable(entry):
            return entry
        name = built_in_name(entry)
        if name:
            return name
        placeholder = f"{FROM_PYTHON}:{function_name(entry)}"
        if placeholder in self.functions:
            placeholder += f"_{len(self.functions) + 1}"
        self.functions[placeholder] = entry
        return placeholder

    def add_functions(self, entries: Any) -> list[Any]:
        """Do the same as `add_function`, for a list of entries or a single one."""
        if not isinstance(entries, list | tuple):
            entries = [entries]
        return list(map(self.add_function, entries))


def collect_user_objects(
    model: PreTrainedModel | PathLike | None,
    tokenizer: PreTrainedTokenizerBase | None,
    data: Mapping[str, DataArgument | None],
    reward: FunctionArgument | Sequence[FunctionArgument] | None,
    extractor: FunctionArgument | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    agent: FunctionArgument | None = None,
) -> UserObjects:
    """Sort the keyword arguments of `train` or `evaluate` into objects and config overrides."""
    user_objects = UserObjects(tokenizer=tokenizer)
    overrides = user_objects.overrides
    if isinstance(model, str | os.PathLike):
        overrides["model.path"] = model
    elif model is not None:
        overrides["model.path"] = FROM_PYTHON
        user_objects.model = model

    for key, rows in data.items():
        first_item = rows[0] if isinstance(rows, list | tuple) and rows else rows
        if isinstance(first_item, str | os.PathLike):
            overrides[key] = rows
        elif rows is not None:
            overrides[key] = FROM_PYTHON
            user_objects.rows[key] = rows

    if reward is not None:
        overrides["reward.functions"] = user_objects.add_functions(reward)
    if extractor is not None:
        overrides["ttrl.extractor"] = user_objects.add_function(extractor)
    if tools is not None:
        overrides["episode.tools"] = user_objects.add_functions(tools)
    if environment is not None:
        overrides["episode.environment"] = user_objects.add_function(environment)
    if agent is not None:
        overrides["episode.agent"] = user_objects.add_function(agent)
    return user_objects
