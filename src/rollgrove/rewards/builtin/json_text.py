"""Find the JSON in a response, and parse it strictly."""

import contextlib
import json
import math
import re
from collections import Counter
from typing import Any, Literal

from rollgrove.utils.text import excerpt

Extraction = Literal["bare", "fenced", "embedded"]
"""What may be around the JSON: nothing, a code fence, or any text."""

MAX_DEPTH = 50
"""The number of arrays and objects that may be inside each other. A validator needs several stack frames for each."""

# A line that opens or closes a Markdown code fence. Group 1 is the language. No line of valid JSON looks like this.
_FENCE_LINE = re.compile(r"^[ \t]*+`{3,}+[ \t]*+(\w*+)[ \t\r]*+$", re.MULTILINE)
_FROM_FIRST_BRACKET_OR_FENCE = re.compile(r"(?:[\[{]|```).*", re.DOTALL)
_OPENING_BRACKET = re.compile(r"[\[{]")


def read_response(response: str, extract: Extraction, prefill: str = "") -> Any:
    """Return the JSON value of a response. Raise `ValueError` with the reason if it has none.

    The response may complete JSON that the prompt's prefill has begun. The prefill's words before that are ignored.
    """
    match = _FROM_FIRST_BRACKET_OR_FENCE.search(prefill)
    begun = match[0] if match else ""
    text = _find_json(begun + response, extract)
    value = parse_json(text)
    if text.strip() in begun:
        raise ValueError("the JSON is all in the prompt's prefill")
    return value


def _find_json(response: str, extract: Extraction) -> str:
    """Return the part of a response that must be JSON."""
    if extract == "bare":
        return response
    # The parts are: text, language, code, "", text, language, code, "", ..., text.
    parts = _FENCE_LINE.split(response)
    fences = zip(parts[1::4], parts[2::4], parts[3::4], strict=False)
    blocks = [code for language, code, _closing in fences if language.lower() in ("", "json")]
    if extract == "fenced":
        is_one_fence = len(parts) == 5 and not parts[0].strip() and not parts[-1].strip()
        return blocks[0] if blocks and is_one_fence else response
    if blocks:
        return blocks[-1]
    return _between_outer_brackets(response)


def _between_outer_brackets(response: str) -> str:
    """Return the text from the first opening bracket to the last closing one, or else the whole response.

    A search for any part that parses would pay for an inner object of broken JSON, and for a list of guesses.
    """
    with contextlib.suppress(ValueError):
        parse_json(response)  # a JSON string may have brackets in it
        return response
    start = _OPENING_BRACKET.search(response)
    end = max(response.rfind("}"), response.rfind("]"))
    if start is None or end < start.start():
        return response
    return response[start.start() : end + 1]


def parse_json(text: str) -> Any:
    """Parse JSON. Raise `ValueError` also for NaN, infinity, a repeated key and deep nesting, unlike `json.loads`."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"an object has the key {excerpt(key, 60)} {count} times")
    return mapping


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{excerpt(text, 60)} is not a finite number")
    return number


def _depth(value: Any) -> int:
    """Return how many arrays and objects are inside each other."""
    depth = 0
    level = [value]
    while any(isinstance(item, list | dict) for item in level):
        depth += 1
        children: list[Any] = []
        for item in level:
            if isinstance(item, list | dict):
                children.extend(item.values() if isinstance(item, dict) else item)
        level = children
    return depth
