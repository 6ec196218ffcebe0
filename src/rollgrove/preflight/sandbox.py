"""Check that a run which executes a model's code has a sandbox, and the time to use it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.episodes.python_tool import python
from rollgrove.errors import InputError
from rollgrove.preflight.task_inputs import TaskInputs, naming_task
from rollgrove.rewards.functions import without_partials
from rollgrove.sandbox import require_sandbox
from rollgrove.types import Row

# The sandbox's clock stops while a program waits for a core, but the time-out of the whole call does not.
_TIMEOUT_FACTOR = 2


class _Use(NamedTuple):
    """A reward or a tool that runs code."""

    label: str
    timeout_key: str
    timeout_s: float


def check_sandbox(tasks: Sequence[TaskInputs], *, runs_here: bool) -> list[str]:
    """Raise `InputError` unless the tasks can run their code, and return the notices.

    `runs_here` is false in a plan for another machine, about whose sandbox this one says nothing.
    """
    users = []
    for task in tasks:
        with naming_task(task.name):
            for use in _uses(task):
                _check_timeout(use, task.config.sandbox)
                users.append((use.label, task.config.sandbox))
    if not users:
        return []

    label, sandbox = users[0]
    if runs_here:
        require_sandbox(label, sandbox)
    if sandbox.unsafe:
        return ["sandbox.unsafe is set, so the model's code can read and change your files, and use the network."]
    if not runs_here and not sandbox.url:
        return [f"{label} needs a sandbox on the other machine. `rollgrove doctor` there says whether it has one."]
    return []


def _uses(task: TaskInputs) -> Iterator[_Use]:
    for reward in task.rewards:
        if _is_true_for_a_row(reward.builtin_info.needs_sandbox, task):
            yield _Use(f"the reward {reward.name}", "reward.timeout_s", task.config.reward.timeout_s)
    if task.episodes and any(without_partials(tool.function) is python for tool in task.episodes.tools):
        yield _Use("the tool python", "episode.timeout_s", task.config.episode.timeout_s)


def _is_true_for_a_row(condition: Callable[[Row], bool] | None, task: TaskInputs) -> bool:
    return condition is not None and any(condition(prompt.row) for dataset in task.datasets for prompt in dataset)


def _check_timeout(use: _Use, sandbox: SandboxConfig) -> None:
    needed = _TIMEOUT_FACTOR * sandbox.timeout_s
    if use.timeout_s < needed:
        raise InputError(
            f"{use.label} gives a program {sandbox.timeout_s:g} s (sandbox.timeout_s), but {use.timeout_key} is "
            f"{use.timeout_s:g}, so slow code could count as a failure and go unpunished. Raise {use.timeout_key} to "
            f"{needed:g} or more, or lower sandbox.timeout_s."
        )
