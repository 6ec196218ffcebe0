"""The generated dataset `builtin:json`: requests for a small JSON object, each with the schema that it must fit."""

import json
from typing import Any

_NAMES = ("Ana", "Ben", "Eva", "Ivan", "Kim", "Leo", "Mia", "Omar", "Sara", "Tom")
_CITIES = ("Berlin", "Cairo", "Delhi", "Lima", "London", "Oslo", "Paris", "Rome", "Seoul", "Tokyo")
_COLORS = ("black", "blue", "brown", "gray", "green", "orange", "pink", "red", "white", "yellow")

# Each kind of object has a text field and a number field: the key and the values of each.
_KINDS = (
    ("name", _NAMES, "age", range(19, 64, 3)),
    ("city", _CITIES, "day", range(1, 30, 2)),
    ("color", _COLORS, "size", range(2, 17)),
)


def json_objects() -> list[dict[str, Any]]:
    """Return 450 rows, such as "Write a JSON object with name Ana and age 31." with a schema for just that object."""
    return [
        _row({text_key: text, number_key: number})
        for text_key, texts, number_key, numbers in _KINDS
        for text in texts
        for number in numbers
    ]


def _row(fields: dict[str, Any]) -> dict[str, Any]:
    # The schema fixes the values too. With types alone, a model could learn one object for each kind of prompt.
    schema = {
        "type": "object",
        "properties": {key: {"const": value} for key, value in fields.items()},
        "required": list(fields),
        "additionalProperties": False,
    }
    request = " and ".join(f"{key} {value}" for key, value in fields.items())
    return {"prompt": f"Write a JSON object with {request}.", "schema": json.dumps(schema)}
