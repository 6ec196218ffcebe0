"""What a line of metrics.jsonl has for a curve."""

from rollgrove.types import JsonRecord


def plotted_metrics(line: JsonRecord) -> dict[str, float]:
    return {name: value for name, value in line.items() if name not in ("step", "eval/test_id") and is_number(value)}


def is_number(value: object) -> bool:
    """A finite one, and far enough from infinite to be summed."""
    return isinstance(value, int | float) and abs(value) < 1e300
