"""Telling apart the metrics and the eval rows of the tasks of a mix. Without `tasks`, the one task's name is None."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.runs.prompt_scores import RowScores
from rollgrove.types import JsonRecord


def split_metric_name(name: str) -> tuple[str | None, str]:
    """Split `tasks/NAME/eval/reward` into the task and `eval/reward`. The task of any other metric is None."""
    parts = name.split("/", 2)
    if len(parts) == 3 and parts[0] == "tasks":
        return parts[1], parts[2]
    return None, name


def is_eval_metric(name: str) -> bool:
    return split_metric_name(name)[1].startswith("eval/")


def tasks_in(record: JsonRecord) -> list[str]:
    """Return the tasks that have metrics in one record of metrics.jsonl."""
    tasks = (split_metric_name(name)[0] for name in record)
    return list(dict.fromkeys(filter(None, tasks)))


def metrics_of_task(record: JsonRecord, task: str | None) -> JsonRecord:
    """Return a task's metrics under their usual names."""
    prefix = task_metric_prefix(task)
    return {name.removeprefix(prefix): value for name, value in record.items() if name.startswith(prefix)}


def task_of_row(row: RowScores) -> str | None:
    """Return the task of an eval row. In a mix, both its question and its dataset begin with `NAME/`."""
    task, slash, _ = str(row.question).partition("/")
    return task if slash and row.dataset.startswith(f"{task}/") else None


def with_keys_by_task(rows: Sequence[RowScores]) -> list[RowScores]:
    """Give a prompt that is in several tasks other keys in each, since each task scores it with its own rewards."""
    num_tasks = Counter(key for key, _ in {(row.prompt_key, task_of_row(row)) for row in rows})

    def in_its_task(row: RowScores) -> RowScores:
        task = task_of_row(row)
        return replace(row, prompt_key=f"{task}-{row.prompt_key}", row_key=row.row_key and f"{task}-{row.row_key}")

    return [in_its_task(row) if num_tasks[row.prompt_key] > 1 else row for row in rows]
