"""The time at which the current async reward call times out. A reward can then fail earlier, with a better reason."""

import time
from contextvars import ContextVar

_deadline: ContextVar[float | None] = ContextVar("reward_deadline", default=None)


def start_deadline(timeout: float) -> None:
    """Record that the call which the current task is about to make has `timeout` seconds."""
    _deadline.set(time.monotonic() + timeout)


def seconds_left() -> float | None:
    """Return the time until the current call times out, or None outside such a call."""
    deadline = _deadline.get()
    return None if deadline is None else deadline - time.monotonic()
