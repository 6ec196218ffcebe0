"""When a warning is due, judging by a run's metrics records. `records` always ends with the current step's."""

from collections.abc import Callable, Sequence

from rollgrove.types import JsonRecord

HealthWarning = tuple[str, str]
"""A warning's kind, which is stored in warnings.jsonl, and its message."""

# The number of consecutive steps for which a problem must last before it is reported.
PERSISTENT_STEPS = 3
# While a problem lasts, its warning is repeated at this interval.
REPEAT_EVERY_STEPS = 50


def metric_above(name: str, threshold: float) -> Callable[[JsonRecord], bool]:
    """Return a condition that is true for a record in which this metric exists and is above the threshold."""
    return lambda record: (record.get(name) or 0) > threshold


def count_consecutive_steps(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool]) -> int:
    """Return the number of consecutive records, counted back from the last one, that meet the condition."""
    for count, record in enumerate(reversed(records)):
        if not condition(record):
            return count
    return len(records)


def is_warning_due(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool], min_steps: int = 1) -> bool:
    """Return True when the condition has held for `min_steps` consecutive steps, and then at regular intervals."""
    num_steps = count_consecutive_steps(records, condition)
    return num_steps >= min_steps and (num_steps - min_steps) % REPEAT_EVERY_STEPS == 0


def is_first_in_block(records: Sequence[JsonRecord], condition: Callable[[JsonRecord], bool]) -> bool:
    """Return True in the first step that meets the condition, in each block of `REPEAT_EVERY_STEPS` steps.

    This suits a metric that moves around its threshold, for which `is_warning_due` would warn at every crossing.
    """
    steps_in_block = (records[-1]["step"] - 1) % REPEAT_EVERY_STEPS + 1
    *earlier, latest = records[-steps_in_block:]
    return condition(latest) and not any(map(condition, earlier))
