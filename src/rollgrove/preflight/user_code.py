"""Hashes of the user's functions, by which a resumed run and the report can name the code that has changed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollgrove.preflight.inputs import RunInputs
from rollgrove.preflight.task_inputs import TaskInputs
from rollgrove.rewards.functions import UserFunctions, function_name
from rollgrove.rewards.loading import locate_function
from rollgrove.rewards.source_text import FunctionSource, digest, find_source


@dataclass(frozen=True)
class UserCode:
    """The hashes of a run's rewards, extractor, tools, environment, agent, advantage and loss."""

    code_digests: dict[str, str]
    """The hash of each function's source text. A built-in function, or one without source, is left out."""
    value_digests: dict[str, str]
    """The hash of the numbers and strings that each function holds in its closure, defaults and attributes."""
    objects: str | None
    """One hash of both for all functions that were passed as Python objects. None if there are no such functions."""
    objects_state: str | None
    """A hash of what else those functions refer to, such as globals. It may differ each time that a program starts."""

    def as_json(self) -> dict[str, Any]:
        return {
            "reward_code": digest(sorted(self.code_digests.values())),
            "code_digests": self.code_digests,
            "value_digests": self.value_digests,
        }

    def change_notices(self, earlier_plan: Mapping[str, Any]) -> list[str]:
        """Compare with a stored run. One of the first release has only a hash of bytecode, which says nothing here."""
        notices = []
        edited = _changed(earlier_plan.get("code_digests", {}), self.code_digests)
        if edited:
            notices.append(f"your functions' code has changed since this run's earlier steps: {', '.join(edited)}.")
        rebound = _changed(earlier_plan.get("value_digests", {}), self.value_digests)
        rebound = [name for name in rebound if name not in edited]
        if rebound:
            notices.append(
                "these functions hold other values than at this run's earlier start, in a closure, a default or an "
                f"attribute: {', '.join(rebound)}."
            )
        return notices


def describe_user_code(inputs: RunInputs, user_functions: UserFunctions) -> UserCode:
    sources = {name: find_source(function) for name, function in _named_functions(inputs)}
    objects: list[FunctionSource] = list(map(find_source, user_functions.values()))
    return UserCode(
        code_digests={name: digest(source.texts) for name, source in sources.items() if source.texts},
        value_digests={name: digest(source.bound_values) for name, source in sources.items() if source.bound_values},
        objects=digest([(source.texts, source.bound_values) for source in objects]) if objects else None,
        objects_state=digest([source.state for source in objects]) if objects else None,
    )


def _named_functions(inputs: RunInputs) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield each reward under its name in the metrics, and each other function under its role and its name."""
    for task in inputs.tasks:
        for name, function in _functions_of_task(task):
            yield f"{task.name}/{name}" if task.name else name, function
    algorithm = inputs.config.algorithm
    for role, spec in (("advantage", algorithm.advantage), ("loss", algorithm.loss)):
        if ":" in spec:
            yield f"{role} {spec.rpartition(':')[2]}", locate_function(f"algorithm.{role}", spec)()


def _functions_of_task(task: TaskInputs) -> Iterator[tuple[str, Callable[..., Any]]]:
    for reward in task.rewards:
        yield reward.name, reward.function
    if task.extractor:
        yield f"extractor {task.extractor.extract.name}", task.extractor.extract.function
    if task.episodes:
        for tool in task.episodes.tools:
            yield f"tool {tool.name}", tool.function
        if task.episodes.agent_runner:
            agent = task.episodes.agent_runner.agent
            yield f"agent {agent.name}", agent.function
        if task.episodes.environment:
            environment_class = task.episodes.environment.environment_class
            yield f"environment {function_name(environment_class)}", environment_class


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name in now if name in before and before[name] != now[name]]
