"""Validation errors in words: the key, its value, why it can't work and what to do."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollgrove.config.keys import FIELDS, KEYS
from rollgrove.utils.text import did_you_mean, excerpt

_REQUIRED = {
    "model.path": "a hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.train": "a file of prompts",
    "reward.functions": "a list of built-in names or file.py:function entries",
}
_MAIN_KEYS = {"model": "path", "data": "train", "reward": "functions", "algorithm": "name"}
# What the same settings are called elsewhere, where spelling alone would not find them.
_OTHER_NAMES = {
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


def explain(error: ValidationError) -> str:
    problems = error.errors(include_url=False)
    # A list whose only entry is wrong is also reported as too short.
    problems = [p for p in problems if p["type"] != "too_short" or not p["input"] or len(problems) == 1]
    return "\n".join(dict.fromkeys(_sentence(problem) for problem in problems))


def _sentence(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    generic = ".".join(part for part in problem["loc"] if isinstance(part, str))
    value = excerpt(problem["input"], 80)
    match problem["type"]:
        case "value_error":
            return str(problem["ctx"]["error"])
        case "extra_forbidden":
            return _unknown(key, generic, str(problem["loc"][-1]))
        case "missing" if isinstance(problem["loc"][-1], str):
            key = next((required for required in _REQUIRED if required.startswith(f"{key}.")), key)
            return f"{key} is missing." + (f" Set it to {_REQUIRED[key]}." if key in _REQUIRED else "")
        case "model_type":
            inner = ", ".join(k.removeprefix(f"{generic}.") for k in KEYS if k.rpartition(".")[0] == generic)
            main = _MAIN_KEYS.get(key) if isinstance(problem["input"], str) else None
            cure = f"Did you mean {key}.{main}?" if main else f"Its keys are {inner}."
            return f"{key} is {value}, but it should be a mapping. {cure}"
        case "too_short" | "too_long" | "missing" | "string_pattern_mismatch" | "string_too_short":
            why = "that is not allowed"
        case _:
            why = problem["msg"].replace("Input", "it", 1)
    meaning = FIELDS[generic].description if generic in FIELDS else None
    return f"{key} is {value}, but {why}." + (f" ({meaning})" if meaning else "")


def key_for(name: str) -> str | None:
    """The one that someone means who uses this name, with or without its section."""
    name = name.replace("-", "_")
    known = [key for key in KEYS if name in (key, key.rpartition(".")[2])]
    known += [_OTHER_NAMES[name]] if name in _OTHER_NAMES else []
    return min(known, key=lambda key: not key.startswith("train."), default=None)


def _unknown(key: str, generic: str, name: str) -> str:
    if "." in name:
        section, _, inner = name.partition(".")
        return f"{key} is written with a dot, which is for the command line. Write it as {section}: {{{inner}: ...}}."
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == name.lower()]
    if name in _OTHER_NAMES or elsewhere:
        return f"{key} is not a setting. Did you mean {_OTHER_NAMES.get(name) or ' or '.join(elsewhere)}?"
    parent = generic.rpartition(".")[0]
    siblings = {known.rpartition(".")[2]: known for known in FIELDS if known.rpartition(".")[0] == parent}
    if hint := did_you_mean(name, siblings):
        return f"{key} is not a setting." + hint.replace("mean ", f"mean {parent}." if parent else "mean ")
    return f"{key} is not a setting. The keys {f'under {parent}' if parent else 'here'} are {', '.join(siblings)}."
