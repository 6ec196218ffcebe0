"""Splitting groups and metrics by task. A task's metrics have the usual names, after `tasks/NAME/`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.config.tasks import task_metric_prefix
from rollgrove.types import Group, JsonRecord, Metrics


def groups_by_task(groups: Iterable[Group]) -> dict[str | None, list[Group]]:
    by_task = defaultdict(list)
    for group in groups:
        by_task[group.prompt.task].append(group)
    return dict(by_task)


def with_task_prefix(task: str | None, metrics: Metrics) -> Metrics:
    return {task_metric_prefix(task) + name: value for name, value in metrics.items()}


def records_of_task(records: Sequence[JsonRecord], task: str | None) -> Sequence[JsonRecord]:
    """Return the records of the steps that drew prompts of the task, as if the run had only that task."""
    if task is None:
        return records
    prefix = task_metric_prefix(task)
    return [_TaskRecord(record, prefix) for record in records if f"{prefix}prompts" in record]


@dataclass(frozen=True)
class _TaskRecord(Mapping[str, Any]):
    """A view of one task's metrics, with the record's `step`. Copies in every step would slow a long run."""

    record: JsonRecord
    prefix: str

    def __getitem__(self, name: str) -> Any:
        return self.record[name if name == "step" else self.prefix + name]

    def __iter__(self) -> Iterator[str]:
        yield "step"
        yield from (name.removeprefix(self.prefix) for name in self.record if name.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
