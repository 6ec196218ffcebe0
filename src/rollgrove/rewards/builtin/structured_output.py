"""The `json_schema` reward. The `jsonschema` library is imported on first use, so other rewards don't wait for it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollgrove.rewards.builtin.json_text import Extraction, read_response
from rollgrove.rewards.builtin.row_values import required_cell
from rollgrove.types import Row, Score
from rollgrove.utils.text import excerpt
from rollgrove.utils.thinking import response_of

_DEFAULT_COLUMN = "schema"


def json_schema(
    completion: str,
    row: Row | None = None,
    finish_reason: str = "stop",
    *,
    schema: Any = None,
    column: str | None = None,
    extract: Extraction = "fenced",
    check_formats: bool = True,
    require_stop: bool = False,
    response: str | None = None,
    prefill: str = "",
) -> dict[str, float | str]:
    """Score 1 if the response is JSON that fits `schema`, or else the schema in the row's `column`, and 0 if not.

    The field `is_json` says whether the response parses, and `reason` explains a 0. A bad schema raises `ValueError`,
    whatever the completion is.
    """
    from rollgrove.rewards.builtin.schema_loading import load_schema
    from rollgrove.rewards.builtin.schema_validation import first_violation

    if schema is None:
        schema = _schema_in_row(row or {}, column)
    validator = load_schema(schema, check_formats)
    try:
        value = read_response(response_of(completion) if response is None else response, extract, prefill)
    except ValueError as error:
        return {"score": 0.0, "is_json": 0.0, "reason": f"not JSON: {error}"}

    reason = first_violation(validator, value)
    if reason is None and require_stop and finish_reason != "stop":
        reason = "a limit has cut the completion off"
    if reason:
        return {"score": 0.0, "is_json": 1.0, "reason": reason}
    return {"score": 1.0, "is_json": 1.0}


def explain_zeros(name: str, scores: Sequence[Score]) -> str:
    """Return why the `json_schema` reward that is logged as `name` has given 0 to all these samples."""
    parsed = [score for score in scores if score.fields.get(f"{name}/is_json")]
    if len(parsed) > len(scores) / 2:
        reason = excerpt(parsed[0].fields[f"{name}/reason"])
        return f"Most responses are JSON, but none fits. One reason is {reason}. Describe the schema in the prompt."
    return (
        "Most responses are not JSON. Ask for JSON alone in the prompt, or accept text around it with extract: "
        "embedded in the reward's kwargs."
    )


def check_json_schema(schema: Any, column: str | None) -> Callable[[Row], None] | None:
    """Check the reward's options. If the schemas are in the rows, return the function that checks a row."""
    from rollgrove.rewards.builtin.schema_loading import load_schema

    if schema is None:
        return partial(_check_row, column)
    if column is not None:
        raise ValueError("schema and column are both set, but the schema can come from only one. Remove the other")
    load_schema(schema)
    return None


def _check_row(column: str | None, row: Row) -> None:
    from rollgrove.rewards.builtin.schema_loading import load_schema

    load_schema(_schema_in_row(row, column))


def _schema_in_row(row: Row, column: str | None) -> Any:
    """Return the schema in a row's column. A dot in `column` selects a nested value."""
    column = _DEFAULT_COLUMN if column is None else column
    cell = required_cell(row, column, "is no schema", "set column or schema in the reward's kwargs")
    return _without_null_keywords(cell)


def _without_null_keywords(value: Any) -> Any:
    """Undo what Arrow and pandas do to a mapping: they add the keys of all other rows as None, and make lists arrays.

    `{"const": null}` stays, since Arrow adds a key only next to those that a mapping has.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        is_lone_const = list(value) == ["const"]
        return {key: _without_null_keywords(item) for key, item in value.items() if item is not None or is_lone_const}
    if isinstance(value, list | tuple):
        return [_without_null_keywords(item) for item in value]
    return value
