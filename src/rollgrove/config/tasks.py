"""The `tasks` config list: a mix of datasets, each with its own rewards, episodes and sampling limits.

A task's sections are kept as the user wrote them, because a key that a task leaves out follows the top-level section.
`Config.for_task` merges the two.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, JsonValue, model_validator

from rollgrove.config.base import NonEmptyStr, Section
from rollgrove.config.rollout import RolloutConfig
from rollgrove.utils.text import excerpt

TASK_SECTIONS = ("data", "reward", "episode", "rollout")
TASK_ROLLOUT_KEYS = ("max_new_tokens", "stop")
# All tasks share one order of draws, one sampler and one limit on failed rewards.
_RUN_WIDE_KEYS = ("data.shuffle", "data.drop_last", "data.chat_template", "reward.max_failure_rate")


class TaskConfig(Section):
    """An entry of `tasks`."""

    name: NonEmptyStr
    """The task's name in the metrics (`tasks/NAME/...`), in the saved samples, and in overrides such as
    `tasks.NAME.weight=2`."""
    weight: float = 1.0
    """The task's share of the prompts, relative to the other tasks' weights. The shares are exact over the run."""
    data: dict[str, JsonValue] = Field(default_factory=dict)
    """The task's `data` keys, at least `train`."""
    reward: dict[str, JsonValue] = Field(default_factory=dict)
    """The task's `reward` keys."""
    episode: dict[str, JsonValue] = Field(default_factory=dict)
    """The task's `episode` keys: its agent, its tools or its environment."""
    rollout: dict[str, JsonValue] = Field(default_factory=dict)
    """The task's sampling limits: `max_new_tokens` and `stop`."""

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, tree: Any) -> Any:
        """Take a number as a name, and an empty section as no section."""
        if not isinstance(tree, dict):
            return tree
        if type(tree.get("name")) is int:
            tree = tree | {"name": str(tree["name"])}
        return {key: value for key, value in tree.items() if not (key in TASK_SECTIONS and value is None)}

    @model_validator(mode="after")
    def _check_name_and_weight(self) -> Self:
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ValueError(
                f"a task is named {self.name!r}, but the name is a part of metric names and of overrides. Use only "
                "letters, digits, - and _."
            )
        if self.weight <= 0:
            raise ValueError(
                f"the task {self.name} has weight {self.weight:g}, so none of its prompts would be drawn. Give it a "
                f"weight above 0, or remove it with tasks.{self.name}=null."
            )
        return self

    def own_keys(self) -> list[str]:
        """Return the dotted keys that the task sets, such as `data.train`."""
        return [f"{section}.{key}" for section in TASK_SECTIONS for key in getattr(self, section)]


def as_task_list(value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"tasks is {excerpt(value, 60)}, but it should be a list, in which each task has a name. Write it as "
            "tasks: [{name: maths, data: {train: FILE}}, ...]."
        )
    return tuple(value)


def is_task_key(key: str) -> bool:
    """Return whether each task may have its own value for this dotted key."""
    section, _, name = key.partition(".")
    if section == "rollout":
        return name in TASK_ROLLOUT_KEYS
    return section in TASK_SECTIONS and key not in _RUN_WIDE_KEYS


def key_within_task(key: str) -> str:
    """Shorten `tasks.NAME.data.train` to `data.train`. Any other key is returned as it is."""
    parts = key.split(".", 2)
    return parts[2] if len(parts) == 3 and parts[0] == "tasks" else key


def check_tasks(tasks: Sequence[TaskConfig], changed_keys: Sequence[str]) -> None:
    """Raise ValueError if the tasks don't fit together. `changed_keys` are the top-level keys that the user has set."""
    for name, count in Counter(task.name for task in tasks).items():
        if count > 1:
            raise ValueError(f"{count} tasks are named {name}, so their metrics would be mixed. Rename one.")
    for key in changed_keys:
        if key in ("data.train", "data.eval"):
            raise ValueError(
                f"{key} is set, but with tasks each dataset belongs to one task. Move it there, as in "
                f"tasks.{tasks[0].name}.{key}."
            )
        if is_task_key(key) and all(key in task.own_keys() for task in tasks):
            raise ValueError(
                f"{key} is set, but has no effect, because every task has its own. Remove it, or change a task's "
                f"value, as in tasks.{tasks[0].name}.{key}."
            )
    for task in tasks:
        for key in task.own_keys():
            is_unknown = key.startswith("rollout.") and key.removeprefix("rollout.") not in RolloutConfig.model_fields
            if not is_task_key(key) and not is_unknown:  # The task's own validation suggests a key for a typo.
                raise ValueError(
                    f"the task {task.name} has {key}, which can't differ between tasks. Set it at the top level of the "
                    f"config. Of the rollout section, a task may have {' and '.join(TASK_ROLLOUT_KEYS)}."
                )


def about_task(name: str | None, message: str) -> str:
    """Return a message that says which task it is about. Without `tasks`, that is the message itself."""
    return f"in the task {name}, {message}" if name else message


def task_metric_prefix(name: str | None) -> str:
    return f"tasks/{name}/" if name else ""
