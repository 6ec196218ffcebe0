"""The verdict of a trial with `tasks`, from the verdict of each task."""

from collections.abc import Mapping
from typing import Any

from rollgrove.config.tasks import about_task, is_task_key
from rollgrove.orchestrator.by_task import with_task_prefix


def join_verdicts(verdicts: Mapping[str | None, dict[str, Any]]) -> dict[str, Any]:
    """Return the totals and all problems, with each task's own verdict under `tasks`."""
    if None in verdicts:
        return verdicts[None]

    def weighted_mean(figure: str, weight: str) -> float | None:
        known = [verdict for verdict in verdicts.values() if verdict[figure] is not None]
        total_weight = sum(verdict[weight] for verdict in known)
        return sum(verdict[figure] * verdict[weight] for verdict in known) / total_weight if known else None

    problems = []
    metrics: dict[str, Any] = {}
    reward_times: dict[str, Any] = {}
    for task, verdict in verdicts.items():
        problems += [_problem_of_task(task, problem) for problem in verdict["problems"]]
        metrics |= with_task_prefix(task, verdict["metrics"])
        reward_times |= {f"{task}/{name}": time for name, time in verdict["reward_times"].items()}
    first = next(iter(verdicts.values()))
    return {
        "failed": any(verdict["failed"] for verdict in verdicts.values()),
        "groups": sum(verdict["groups"] for verdict in verdicts.values()),
        "samples": sum(verdict["samples"] for verdict in verdicts.values()),
        "signal": weighted_mean("signal", "groups"),
        "signal_rule": first["signal_rule"],
        "truncated": weighted_mean("truncated", "samples"),
        "reward": weighted_mean("reward", "samples"),
        "reward_times": reward_times,
        "sampling_seconds": first["sampling_seconds"],
        "metrics": metrics,
        "problems": problems,
        "tasks": dict(verdicts),
    }


def _problem_of_task(task: str | None, problem: dict[str, Any]) -> dict[str, Any]:
    settings = [f"tasks.{task}.{key}" if is_task_key(key) else key for key in problem["settings"]]
    return problem | {"task": task, "settings": settings, "message": about_task(task, problem["message"])}
