"""Choosing which values of a metrics record are plotted by trackers and in the report."""

from rollgrove.types import JsonRecord

# These keys identify a record or an evaluation. They are not measurements.
_IDENTIFIERS = ("step", "eval/test_id", "eval/version")
_MAX_MAGNITUDE = 1e300


def plotted_metrics(record: JsonRecord) -> dict[str, float]:
    """Return the numeric metrics of one record of metrics.jsonl."""
    return {name: value for name, value in record.items() if name not in _IDENTIFIERS and is_number(value)}


def is_number(value: object) -> bool:
    """Return whether the value is a finite number, and small enough that a sum of many does not overflow."""
    return isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE
