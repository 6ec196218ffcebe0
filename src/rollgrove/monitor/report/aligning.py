"""Naming the settings and the functions of several runs alike, so that a mix can be compared with a run of one task."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollgrove.config.tasks import is_task_key
from rollgrove.monitor.report.settings import read_settings, task_names
from rollgrove.runs.folder import RunFolder

# The plan names these functions by their role. They belong to the whole run, and to no task.
TRAINING_ROLES = ("advantage ", "loss ")


class AlignedRun(NamedTuple):
    settings: dict[str, Any]
    stands_for: str | None
    """For a run without `tasks`: the task of another run that has the same data, and whose name its settings get."""

    def has_place_for(self, key: str) -> bool:
        """Return whether a setting applies to the run. Those of a task that it does not have don't."""
        tasks = task_names(self.settings)
        if key.startswith("tasks."):
            return key.split(".")[1] in tasks
        return not (tasks and is_task_key(key))

    def function_name(self, name: str) -> str:
        """Return the name that a function of the run's plan would have in the mix."""
        if self.stands_for is None or name.startswith(TRAINING_ROLES):
            return name
        return f"{self.stands_for}/{name}"


def align_runs(folders: Sequence[RunFolder]) -> list[AlignedRun]:
    all_settings = [read_settings(folder) for folder in folders]
    runs = []
    for settings in all_settings:
        task = _matching_task(settings, all_settings)
        renamed = {
            f"tasks.{task}.{key}" if task and is_task_key(key) else key: value for key, value in settings.items()
        }
        runs.append(AlignedRun(renamed, task))
    return runs


def _matching_task(settings: Mapping[str, Any], all_settings: Sequence[Mapping[str, Any]]) -> str | None:
    """Return the task that has the run's eval data and training data, or else its eval data, or else the other."""
    for keys in (("data.eval", "data.train"), ("data.eval",), ("data.train",)):
        for other in all_settings:
            for task in task_names(other):
                if all(settings.get(key) and settings[key] == other.get(f"tasks.{task}.{key}") for key in keys):
                    return task
    return None
