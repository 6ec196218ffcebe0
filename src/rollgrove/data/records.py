"""A raw row with its location in the data, and the limits on a row's size."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

MAX_ROW_BYTES = 16_000_000
MAX_DEPTH = 64


class RowLocation(NamedTuple):
    """The position of a row, for error messages."""

    file: str
    unit: str
    """The thing that `number` counts: "line" or "row"."""
    number: int
    """The line or row number, counted from 1 as in an editor."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class SourceRow(NamedTuple):
    """A row as it was read from its source."""

    location: RowLocation
    row: Mapping[str, Any]
    fraction_read: float
    """The fraction of the source that has been read so far, for the progress bar."""
    decode_images: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """Set if the row is from `datasets`, and its images are still encoded. It gives the row that `datasets` would."""


def checked_row(location: RowLocation, row: object, fraction_read: float) -> SourceRow:
    """Return a SourceRow, after checking that the row is a mapping and is not nested too deeply."""
    if not isinstance(row, Mapping):
        raise InputError(f'{location} is {excerpt(row, 80)}, but a row is an object: {{"prompt": ..., "answer": ...}}.')

    containers: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        # Keyed by id, so that a container with many references to it is visited only once per level.
        children = {}
        for container in containers:
            items = container.values() if isinstance(container, Mapping) else container
            for item in items:
                if isinstance(item, dict | list | tuple):
                    children[id(item)] = item
        if not children:
            return SourceRow(location, row, fraction_read)
        containers = list(children.values())
    raise too_deep(location)


def too_deep(location: RowLocation) -> InputError:
    return InputError(f"{location} is nested more than {MAX_DEPTH} levels deep, the limit. Flatten or remove it.")


def too_large(location: RowLocation) -> InputError:
    return InputError(
        f"{location} is larger than {MAX_ROW_BYTES // 10**6} MB, the limit for one row. Check for a quote that is "
        "never closed. Keep large values in separate files, and put their paths in the row."
    )
