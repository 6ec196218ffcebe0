"""Turning pydantic's validation errors into messages that name the key, its value, the problem and the fix."""

from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollgrove.config.keys import FIELDS, KEYS
from rollgrove.utils.text import did_you_mean, excerpt

_REQUIRED_KEYS = {
    "model.path": "a hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "teacher.path": "a hub name or a folder",
}
# The key that a user probably means when they give a section a string, as in `model=gpt2`.
_MAIN_KEYS = {"model": "path", "data": "train", "reward": "functions", "algorithm": "name", "teacher": "path"}
# The names of our settings in verl, TRL and peft, where a spelling suggestion would not find them.
_FOREIGN_NAMES = {
    "learning_rate": "train.lr",
    "batch_size": "train.prompts_per_step",
    "train_batch_size": "train.prompts_per_step",
    "mini_batch_size": "train.prompts_per_update",
    "micro_batch_size": "train.micro_batch_tokens",
    "num_generations": "rollout.samples_per_prompt",
    "n": "rollout.samples_per_prompt",
    "max_completion_length": "rollout.max_new_tokens",
    "max_response_length": "rollout.max_new_tokens",
    "beta": "algorithm.kl_coef",
    "clip": "algorithm.clip_low and algorithm.clip_high",
    "gradient_checkpointing": "train.activation_checkpointing",
    "n_votes_per_prompt": "ttrl.votes_per_prompt",
    "truncation": "data.overlong",
    "prompt_key": "data.prompt_column",
    "r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "target_modules": "model.lora.targets",
    "adv_estimator": "algorithm.advantage",
    "loss_agg_mode": "algorithm.aggregation",
    "ppo_epochs": "train.passes",
    "num_iterations": "train.passes",
    "dtype": "model.precision",
    "report_to": "log.trackers",
    "logger": "log.trackers",
}
# A task's keys are never suggested, because they need its name: `tasks.NAME.weight`.
_SUGGESTED_KEYS = [key for key in KEYS if not key.startswith("tasks.")]


def format_validation_error(error: ValidationError, task_names: Sequence[object] = ()) -> str:
    """Return one line for each distinct problem. `task_names` has the name, if any, of each entry of `tasks`."""
    problems = error.errors(include_url=False)
    if len(problems) > 1:
        # pydantic also reports a list as too short when its only entry is invalid, which would mislead.
        problems = [problem for problem in problems if not (problem["type"] == "too_short" and problem["input"])]
    return "\n".join(dict.fromkeys(_describe_problem(problem, task_names) for problem in problems))


def _dotted_key(location: Sequence[str | int], task_names: Sequence[object]) -> str:
    """Return the key as an override writes it, with a task's name in place of its index."""
    match location:
        case ["tasks", int(index), *rest] if index < len(task_names) and task_names[index]:
            return ".".join(map(str, ["tasks", task_names[index], *rest]))
    return ".".join(map(str, location))


def _describe_problem(problem: ErrorDetails, task_names: Sequence[object]) -> str:
    location = problem["loc"]
    key = _dotted_key(location, task_names)
    schema_key = ".".join(part for part in location if isinstance(part, str))  # the key without list indices
    value = excerpt(problem["input"], 80)

    match problem["type"]:
        case "value_error":
            return str(problem["ctx"]["error"])
        case "extra_forbidden":
            return _describe_unknown_key(key, schema_key, name=str(location[-1]))
        case "missing" if isinstance(location[-1], str):
            return _describe_missing_key(key)
        case "invalid-json-value" if location[0] == "tasks":
            return (
                f"{_dotted_key(location[:4], task_names)} has {value}, but a task can't hold Python objects. Name a "
                "function as file.py:function or package.module:function, and data by its file."
            )
        case "dict_type" if location[0] == "tasks" and location[-1] in _MAIN_KEYS:
            return f"{key} is {value}, but it should be a mapping. Did you mean {key}.{_MAIN_KEYS[str(location[-1])]}?"
        case "model_type":
            if isinstance(problem["input"], str) and key in _MAIN_KEYS:
                advice = f"Did you mean {key}.{_MAIN_KEYS[key]}?"
            else:
                names = [known.rpartition(".")[2] for known in KEYS if known.rpartition(".")[0] == schema_key]
                advice = f"Its keys are {', '.join(names)}."
            return f"{key} is {value}, but it should be a mapping. {advice}"
        case "too_short" | "too_long" | "missing" | "string_pattern_mismatch" | "string_too_short":
            reason = "that is not allowed"
        case _:
            reason = problem["msg"].replace("Input", "it", 1)

    message = f"{key} is {value}, but {reason}."
    description = FIELDS[schema_key].description if schema_key in FIELDS else None
    if description:
        # A docstring may span several lines, but each problem must stay on one.
        message += f" ({' '.join(description.split())})"
    return message


def _describe_missing_key(key: str) -> str:
    """Describe a missing key. If a whole section is missing, name the required key inside it."""
    for required_key, example in _REQUIRED_KEYS.items():
        if required_key == key or required_key.startswith(f"{key}."):
            return f"{required_key} is missing. Set it to {example}."
    return f"{key} is missing."


def _describe_unknown_key(key: str, schema_key: str, name: str) -> str:
    """Describe an unknown key, whose last part is `name`, and suggest the key that was probably meant."""
    if "." in name:
        section, _, inner = name.partition(".")
        return f"{key} is written with a dot, which is for the command line. Write it as {section}: {{{inner}: ...}}."
    if name in _FOREIGN_NAMES:
        return f"{key} is not a setting. Did you mean {_FOREIGN_NAMES[name]}?"

    in_other_sections = [known for known in _SUGGESTED_KEYS if known.rpartition(".")[2] == name.lower()]
    if in_other_sections:
        return f"{key} is not a setting. Did you mean {' or '.join(in_other_sections)}?"

    parent = schema_key.rpartition(".")[0]
    siblings = [known.rpartition(".")[2] for known in FIELDS if known.rpartition(".")[0] == parent]
    hint = did_you_mean(name, siblings)
    if hint:
        if parent:
            hint = hint.replace("mean ", f"mean {parent}.")
        return f"{key} is not a setting.{hint}"
    scope = f"under {parent}" if parent else "here"
    return f"{key} is not a setting. The keys {scope} are {', '.join(siblings)}."


def key_for(name: str) -> str | None:
    """Return the dotted key that a user probably means by `name`, which may lack its section or come from verl or TRL.

    If several keys match, one in the `train` section is preferred.
    """
    name = name.replace("-", "_")
    matches = [key for key in _SUGGESTED_KEYS if name in (key, key.rpartition(".")[2])]
    if name in _FOREIGN_NAMES:
        matches.append(_FOREIGN_NAMES[name])
    return min(matches, key=lambda key: not key.startswith("train."), default=None)
