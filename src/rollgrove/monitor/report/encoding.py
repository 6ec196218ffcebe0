"""Shortening and encoding the text and numbers that a report embeds."""

import json
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.utils.text import escape_control_characters

_MIN_CHARS_AT_EACH_END = 10
# This is about the length of the marker that replaces the middle of a text. Removing less would save nothing.
_MIN_REMOVED_CHARS = 40


def display_text(value: object, max_chars: int) -> str | None:
    """Return the value as text of about `max_chars` characters, or None for None.

    A long text loses its middle, since the end of a completion holds its answer.
    """
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    half = max(_MIN_CHARS_AT_EACH_END, max_chars // 2)
    num_removed = len(text) - 2 * half
    if num_removed > _MIN_REMOVED_CHARS:
        text = f"{text[:half]} [… {num_removed:,} characters left out …] {text[-half:]}"
    return escape_control_characters(text)


def shorten_texts(content: Any, max_chars: int) -> Any:
    """Return a copy of nested lists and dicts, in which each text has at most about `max_chars` characters."""
    if isinstance(content, dict):
        return {name: shorten_texts(value, max_chars) for name, value in content.items()}
    if isinstance(content, list):
        return [shorten_texts(value, max_chars) for value in content]
    return display_text(content, max_chars) if isinstance(content, str) else content


def display_number(value: object) -> float | None:
    """Return the value rounded to five significant digits, or None if it is not a finite number."""
    return float(f"{value:.5g}") if is_number(value) else None


def exact_number(value: Any) -> float | None:
    """Return the value, or None if it is not a finite number. This is for counts, and for what the page filters by."""
    return value if is_number(value) else None


def to_script_json(value: Any) -> str:
    """Return ASCII JSON that is safe inside a <script> element: it can't end the element or open an HTML comment."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def embedded_size(value: Any) -> int:
    """Return the number of bytes that the value adds to the page."""
    return len(to_script_json(value))
