"""The part of a config that `rollgrove serve` uses. A `tree` is a config as nested dicts, before validation."""

from collections.abc import Iterable
from typing import Any

from rollgrove.config.overrides import assign, task_trees
from rollgrove.config.schema import FROM_PYTHON
from rollgrove.errors import InputError

_CHAT_KEYS = (
    "data.system_prompt",
    "data.chat_template",
    "data.chat_template_kwargs",
    "data.max_image_pixels",
    "rollout.stop",
    "rollout.thinking_tags",
)
_SAMPLING_KEYS = ("rollout.temperature", "rollout.top_p", "rollout.top_k")
# A run's own values are not used, since they were chosen for its machine and its batches.
_DEVICE_KEYS = ("rollout.cache_tokens", "rollout.cuda_graphs", "train.micro_batch_tokens")
_EXPORT_KEYS = ("model.export_dtype", "model.lora.merge")
_CLIENTS_PART = {
    "data.prompt_template": "is not applied. Send the whole text of each prompt.",
    "episode.tools": "is not offered to the model. Send the tools with a request, and run their calls in the client.",
}
_ADVICE = {
    "seed": "Set seed in the request.",
    "rollout.temperature": "Set temperature in the request.",
    "rollout.top_p": "Set top_p in the request.",
    "rollout.top_k": "Set top_k in the request.",
    "rollout.max_new_tokens": "Set max_tokens in the request.",
    "episode.max_context_tokens": "Use --max-context-tokens.",
}


def reject_unserved_keys(keys: Iterable[str]) -> None:
    """Raise `InputError` for an override that would have no effect."""
    allowed = ("model", *_CHAT_KEYS, *_DEVICE_KEYS)
    for key in keys:
        if key in _EXPORT_KEYS or not any(f"{key}.".startswith(f"{name}.") for name in allowed):
            others = ", ".join((*_CHAT_KEYS, *_DEVICE_KEYS))
            advice = _ADVICE.get(key, f"It takes the keys of model that load it, and {others}.")
            raise InputError(f"{key} has no effect on rollgrove serve. {advice}")


def served_tree(tree: dict[str, Any], task: str | None) -> tuple[dict[str, Any], list[str]]:
    """Return a tree with only the model and the way to prompt it, and notices about what is left out.

    Without a `task`, a value on which the tasks differ is taken from the top level.
    """
    tasks = task_trees(tree)
    if task is not None and task not in tasks:
        advice = f"Its tasks are {', '.join(tasks)}." if tasks else "Leave it out."
        raise InputError(f"--task is {task}, but the config has no such task. {advice}")
    owners = [each for name, each in tasks.items() if task in (None, name)] or [tree]

    # A valid config must have data and a reward. These are never loaded.
    served = {"data": {"train": [FROM_PYTHON]}, "reward": {"functions": ["math"]}}
    served |= {key: tree[key] for key in ("version", "output", "model") if key in tree}
    notices = []
    for key in (*_CHAT_KEYS, *_SAMPLING_KEYS):
        top_level = _value(tree, key, None)
        value, *others = (_value(owner, key, top_level) for owner in owners)
        if any(other != value for other in others):
            value = top_level
            notices.append(f"the tasks differ in {key}, so the top level's is used. For one task's, add --task NAME.")
        if value is not None:
            assign(served, key, value)
    for key, notice in _CLIENTS_PART.items():
        if any(_value(owner, key, _value(tree, key, None)) for owner in owners):
            notices.append(f"{key} {notice}")
    return served, notices


def _value(tree: dict[str, Any], key: str, default: Any) -> Any:
    section, _, name = key.partition(".")
    return tree[section].get(name, default) if isinstance(tree.get(section), dict) else default
