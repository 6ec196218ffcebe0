"""A row with its place in the data, and the limits on its size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

MAX_ROW_BYTES = 16_000_000
MAX_DEPTH = 64


class RowLocation(NamedTuple):
    file: str
    unit: str
    number: int
    """Counted from 1, as editors do."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class SourceRow(NamedTuple):
    place: RowLocation
    row: Mapping[str, Any]
    done: float
    """How much of its file has been read."""


def checked_row(place: RowLocation, row: object, done: float) -> SourceRow:
    if not isinstance(row, Mapping):
        raise InputError(f'{place} is {excerpt(row, 80)}, but a row is an object: {{"prompt": ..., "answer": ...}}.')
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = (item for value in level for item in (value.values() if isinstance(value, Mapping) else value))
        if not (level := list({id(item): item for item in inner if isinstance(item, dict | list | tuple)}.values())):
            return SourceRow(place, row, done)
    raise too_deep(place)


def too_deep(place: RowLocation) -> InputError:
    return InputError(f"{place} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten or remove it.")


def too_large(place: RowLocation) -> InputError:
    return InputError(
        f"{place} is larger than {MAX_ROW_BYTES // 10**6} MB, the limit for one row. Check for a quote that is never "
        "closed; keep large values in files of their own, and their paths in the row."
    )
