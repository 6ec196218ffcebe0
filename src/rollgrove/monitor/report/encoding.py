"""Text and numbers on their way into a page."""

import json
from typing import Any

from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.utils.text import escape_control_characters


def shown(value: object, limit: int) -> str | None:
    """Of a long text the beginning and the end, where its answer is."""
    if value is None:
        return None
    text, half = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),
        max(10, limit // 2),
    )
    if len(text) > 2 * half + 40:
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
    return escape_control_characters(text)


def rounded(value: object) -> float | None:
    return float(f"{value:.5g}") if is_number(value) else None


def embedded(value: Any) -> str:
    """JSON in ASCII, in which nothing can end a script element or open a comment."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
