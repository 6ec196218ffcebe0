"""Find the cell that the option `column` of a built-in reward names."""

from collections.abc import Mapping
from typing import Any

from rollgrove.types import Row
from rollgrove.utils.text import did_you_mean


def required_cell(row: Row, column: str, content: str, advice: str) -> Any:
    """Return the value in a row's column. A dot in `column` selects a nested value.

    If there is none, the `ValueError` begins with `content`, such as "is no schema", and ends with `advice`.
    """
    cell: Any = row
    for key in [column] if column in row else column.split("."):
        cell = cell.get(key) if isinstance(cell, Mapping) else None
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        hint = "" if column in row else did_you_mean(column, map(str, row))
        raise ValueError(f"there {content} in the column {column}.{hint} Fill that column, or {advice}")
    return cell
