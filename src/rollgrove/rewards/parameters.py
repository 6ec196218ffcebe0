"""Fill a reward function's parameters by name.

The available values are called *inputs* here: `completion`, `prompt`, `answer`, `row` (the dataset row) and so on.
A function that takes the input `completions` is a *group reward*: it is called once for a whole group, and returns a
list.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.builtin.conversation import history_of, prefill_of
from rollgrove.rewards.outcomes import Arguments
from rollgrove.types import Prompt, Trajectory
from rollgrove.utils.text import did_you_mean, excerpt

# These tables map the name of an input to the attribute of `Prompt` or `Trajectory` that holds its value.
_PROMPT_INPUTS = {"prompt": "text", "messages": "messages", "answer": "answer", "row": "row"}
_TRAJECTORY_INPUTS = {
    "tokens": "completion_tokens",
    **{name: name for name in ("finish_reason", "turns", "environment_reward", "environment")},
}
_THINKING_INPUTS = {name: name for name in ("reasoning", "response")}
_SINGLE_INPUTS = {"completion": "text"} | _THINKING_INPUTS | _TRAJECTORY_INPUTS
_GROUP_INPUTS = {"completions": "text"} | _THINKING_INPUTS | _TRAJECTORY_INPUTS
# Only rollgrove's own rewards can take these. Each is computed from the prompt and one trajectory.
_INTERNAL_INPUTS: dict[str, Callable[[Prompt, Trajectory], Any]] = {
    "prefill": prefill_of,  # for the graders
    "history": history_of,  # for `judge` and `reward_model`
    # The TRL front end needs these two to find the tokens of each turn.
    "prompt_tokens": lambda prompt, trajectory: trajectory.prompt_tokens(prompt),
    "loss_mask": lambda _, each: [True] * each.num_sampled_tokens if each.by_agent else each.loss_mask,
}

Source = str | tuple[str]
"""The source of a parameter's value: the name of an input, or a path into the row such as `row.extra_info.level`.

A one-element tuple (`[answer]` in YAML) means a list that repeats the value for each completion of the group.
"""


@dataclass(frozen=True)
class Parameters:
    """A description of where each argument of a function comes from."""

    sources: Mapping[str, Source]
    """The source of each parameter that is filled from the sample."""
    required: frozenset[str]
    """The inputs that go to a parameter without a default."""
    kwargs: Mapping[str, Any]
    """The constant arguments from the config."""

    @property
    def inputs(self) -> set[str]:
        """The inputs that the function receives."""
        return set(map(_input_name, self.sources.values()))

    def build_arguments(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Arguments]:
        """Return the arguments of the calls that score a group: one call for each trajectory, or one for all."""
        prompt_inputs = {name: getattr(prompt, attribute) for name, attribute in _PROMPT_INPUTS.items()}
        group_size = len(trajectories) if "completions" in self.inputs else None
        names = self.inputs - prompt_inputs.keys()
        inputs_by_call = [{name: _read_input(name, prompt, each) for name in names} for each in trajectories]
        if group_size:
            inputs_by_call = [{name: [inputs[name] for inputs in inputs_by_call] for name in names}]

        environments = []
        if "environment" in self.inputs:
            environments = [trajectory.environment for trajectory in trajectories]

        calls = []
        for call_inputs in inputs_by_call:
            inputs = prompt_inputs | call_inputs
            values = {name: _look_up(source, inputs, len(trajectories)) for name, source in self.sources.items()}
            for name, constant in self.kwargs.items():
                values[name] = {**values[name], **constant} if name in values else constant
            calls.append(Arguments(values, group_size, environments))
        return calls


def _read_input(name: str, prompt: Prompt, trajectory: Trajectory) -> Any:
    """Return one trajectory's value of an input."""
    if name in _INTERNAL_INPUTS:
        return _INTERNAL_INPUTS[name](prompt, trajectory)
    return getattr(trajectory, _SINGLE_INPUTS.get(name) or _GROUP_INPUTS[name])


def _look_up(source: Source, inputs: Mapping[str, Any], group_size: int) -> Any:
    """Return the value at the source's path. A missing value is None, or `{}` if the path ends in `.*`."""
    value: Any = inputs
    for key in _path(source).split("."):
        if key == "*":
            value = value or {}
        elif isinstance(value, Mapping):
            value = value.get(key)
        else:
            value = None
    if isinstance(source, tuple):
        return [value] * group_size
    return value


def _path(source: Source) -> str:
    return source if isinstance(source, str) else source[0]


def _input_name(source: Source) -> str:
    """Return the input that a source starts from: `row` for `row.level`."""
    return _path(source).partition(".")[0]


def bind_parameters(
    label: str,
    function: Callable[..., Any],
    kwargs: Mapping[str, Any],
    columns: Collection[str],
    argument_sources: Mapping[str, Source] | None = None,
) -> Parameters:
    """Decide what fills each parameter of `function`. Raise `InputError` if it can't be called.

    `kwargs` and `argument_sources` are the `kwargs` and `arguments` of the function's config entry. `label` names the
    function in error messages, and `columns` are the dataset's.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"{label} has no signature that Python can inspect. Wrap it in a function.") from None
    keyword_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    keyword_parameters = {parameter.name: parameter for parameter in parameters if parameter.kind in keyword_kinds}
    has_var_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    available = _available_sources(label, argument_sources or {}, keyword_parameters)
    # A built-in reward must skip the thinking also if the entry maps its parameters, as the verl front end does.
    if not argument_sources or (is_builtin(function) and "completion" in argument_sources.values()):
        available |= _thinking_sources(label, function, keyword_parameters, kwargs, columns)
    if is_builtin(function):
        available |= {name: name for name in _INTERNAL_INPUTS if name in keyword_parameters}

    for key in kwargs:
        adds_to_mapping = str(available.get(key)).endswith(".*") and isinstance(kwargs[key], Mapping)
        if key in available and not adds_to_mapping:
            raise InputError(f"{label} has {key} in its kwargs, but that is filled from each sample. Remove it.")
        if key not in keyword_parameters and not has_var_keyword:
            hint = did_you_mean(key, keyword_parameters) or f" It takes {', '.join(keyword_parameters)}."
            raise InputError(f"{label} has {key} in its kwargs, but no such parameter.{hint}")

    for parameter in parameters:
        if parameter.default is Parameter.empty and parameter.kind is Parameter.POSITIONAL_ONLY:
            raise InputError(f"{label} takes {parameter.name} by position only, but parameters are filled by name.")
        if parameter.name in keyword_parameters and parameter.name not in available and parameter.name not in kwargs:
            _check_unfilled(label, function, parameter, available, columns, has_arguments=bool(argument_sources))

    sources = {name: source for name, source in available.items() if name in keyword_parameters or has_var_keyword}
    _check_receives_completion(label, sources, available)
    required = frozenset(
        _input_name(source)
        for name, source in sources.items()
        if name in keyword_parameters and keyword_parameters[name].default is Parameter.empty
    )
    return Parameters(sources, required, kwargs)


def _available_sources(
    label: str, argument_sources: Mapping[str, Source], parameter_names: Collection[str]
) -> dict[str, Source]:
    """Return the parameter names that can be filled, with their sources. `argument_sources` replaces all defaults."""
    if argument_sources:
        is_group_reward = "completions" in argument_sources.values()
    else:
        is_group_reward = "completions" in parameter_names
    trajectory_inputs = _GROUP_INPUTS if is_group_reward else _SINGLE_INPUTS
    inputs = [*trajectory_inputs, *_PROMPT_INPUTS]

    for name, source in argument_sources.items():
        path = _path(source)
        if path not in inputs and not path.startswith("row."):
            raise InputError(
                f"{label} has {name}: {path} in its arguments, but there is no such value.{did_you_mean(path, inputs)} "
                f"Use {', '.join(inputs)} or row.column."
            )
    if argument_sources:
        return dict(argument_sources)
    # `**kwargs` alone does not get `environment`, which would force the function to run in the trainer's process.
    names = [name for name in inputs if name != "environment" or name in parameter_names]
    return {name: name for name in names if name not in _THINKING_INPUTS}


def _thinking_sources(
    label: str,
    function: Callable[..., Any],
    parameters: Mapping[str, Parameter],
    kwargs: Mapping[str, Any],
    columns: Collection[str],
) -> dict[str, Source]:
    """Return the sources of the parameters `reasoning` and `response`, if the function asks for them.

    A function may use these names for something else, such as the option `reasoning=False`. So a parameter is left
    alone if `kwargs` sets it, or if its default is not empty.
    """
    sources: dict[str, Source] = {}
    for name in _THINKING_INPUTS:
        if name not in parameters or (name in kwargs and not is_builtin(function)):
            continue
        default = parameters[name].default
        if default is Parameter.empty or default is None or (isinstance(default, str) and not default):
            sources[name] = name

    takes_completion = "completion" in parameters or "completions" in parameters
    ambiguous = [name for name in sources if name in columns]
    if ambiguous and takes_completion and not is_builtin(function):
        name = ambiguous[0]
        raise InputError(
            f"{label} has a parameter {name}, which could mean the model's {name} or the dataset's column {name}. For "
            f"the column, take row instead and read row[{name!r}]. For the model's, map the function's parameters in "
            f"the entry's arguments, with {name}: {name}."
        )
    return sources


def is_builtin(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("rollgrove.")


def _check_unfilled(
    label: str,
    function: Callable[..., Any],
    parameter: Parameter,
    available: Collection[str],
    columns: Collection[str],
    *,
    has_arguments: bool,
) -> None:
    """Raise `InputError` unless this parameter, which gets no value, can safely keep its default."""
    name = parameter.name
    # This is an error even with a default: the user expects the column's value, and would silently get the default.
    if name in columns and not is_builtin(function) and not has_arguments:
        raise InputError(
            f"{label} has a parameter {name}, but columns are not passed by name. Take row instead and read "
            f"row[{name!r}], or set {name} in the entry's kwargs."
        )
    if parameter.default is not Parameter.empty:
        return
    if is_builtin(function):
        raise InputError(f"{label} needs {name}. Write its entry as {{function: ..., kwargs: {{{name}: ...}}}}.")
    if not has_arguments:
        available = list(dict.fromkeys([*available, *_THINKING_INPUTS]))
    raise InputError(
        f"{label} has a parameter {name}, which nothing fills.{did_you_mean(name, available)} Parameters are "
        f"filled by name from {', '.join(available)} and the entry's kwargs. row has {excerpt(list(columns))}. "
        "To keep other parameter names, map them in the entry's `arguments`."
    )


def _check_receives_completion(label: str, sources: Mapping[str, Source], available: Mapping[str, Source]) -> None:
    """Raise `InputError` if the function gets only prompt inputs, which are the same for the whole group."""
    if any(_input_name(source) not in _PROMPT_INPUTS for source in sources.values()):
        return
    for name, source in available.items():
        if source in ("completion", "completions"):
            raise InputError(f"{label} never sees the completion. Give it a parameter named {name}.")
    raise InputError(f"{label} never sees the completion. Map a parameter to completion in the entry's arguments.")
