"""Checking what an environment's `step` has returned."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from rollgrove.data.cells import BadRow, read_message
from rollgrove.types import Message
from rollgrove.utils.text import excerpt

# An assistant message would look like a turn of the model's own.
_ROLES = ("user", "tool", "system")
_KEYS = ("role", "content", "name", "tool_call_id")


def read_step_result(result: Any) -> tuple[list[Message], float | None]:
    """Return the next messages, which are none at the end of the episode, and the reward. Raise `ValueError` if bad."""
    observation, reward = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    is_valid_reward = reward is None or _is_finite_number(reward)
    if not (isinstance(observation, str | Mapping | list | None) and is_valid_reward):
        raise ValueError(
            f"step returned {excerpt(result)}. Return the next message, a list of messages, or None to end the "
            "episode, either alone or in a tuple with a finite reward."
        )

    if isinstance(observation, str):
        messages = [{"role": "user", "content": observation}]
    elif isinstance(observation, Mapping):
        messages = [_read_message(observation)]
    else:
        messages = [_read_message(message) for message in observation or ()]
    return messages, None if reward is None else float(reward)


def _read_message(message: Any) -> Message:
    """Return a copy of a message, in which every value is text."""
    problem = f"step returned the message {excerpt(message)}."
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise ValueError(f"{problem} A message is a dict with content and a role, one of {', '.join(_ROLES)}.")
    if not set(message).issubset(_KEYS):
        raise ValueError(f"{problem} A message can have only the keys {', '.join(_KEYS)}.")
    try:
        # Text is taken as it is, since `ChatFormat.sanitize` repairs what a dataset would refuse.
        copied = dict(message) if isinstance(message.get("content"), str) else read_message(message)
    except BadRow:
        raise ValueError(f"{problem} Its content must be text.") from None
    if not all(isinstance(value, str) for value in copied.values()):
        raise ValueError(f"{problem} Its name and tool_call_id must be text.")
    return copied


def _is_finite_number(value: object) -> bool:
    """Return whether `value` is one finite number, of Python, NumPy or torch."""
    try:
        return isinstance(value, SupportsFloat) and not isinstance(value, str) and math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):  # an array of several numbers
        return False
