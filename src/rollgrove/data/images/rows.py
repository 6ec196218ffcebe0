"""Taking the images out of rows: from the image column, and from the typed parts of messages."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import IMAGE_MARKER, BadRow, is_chat, is_image_part, read_structure
from rollgrove.data.columns import Column, Columns, find_column, value_at, with_value
from rollgrove.data.images.loading import ImageLoader, has_source
from rollgrove.data.images.markers import named_marker
from rollgrove.data.records import SourceRow
from rollgrove.errors import InputError
from rollgrove.utils.images import ImageFile

DEFAULT_COLUMNS = ("images", "image")
# verl passes these keys of an image on to Qwen's tools.
_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
# Decoding and downloading release the GIL. This many rows are in memory at a time.
_THREADS = 8


@dataclass
class RowWithImages:
    """A row whose images are in files."""

    record: SourceRow
    """The row as rewards get it. It holds no image's bytes."""
    columns: Columns
    """The columns of the prompt and the completion, whose messages may have images."""
    is_stored_sample: bool = False
    """Whether the row is a saved sample, whose field `images` is not an image column."""
    cells: dict[Column | None, Any] = field(default_factory=dict)
    """The prompt and the completion, if they had image parts. Those are now markers."""
    column: Column | None = None
    column_files: list[ImageFile] = field(default_factory=list)
    part_files: dict[str, ImageFile] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    fault: BadRow | None = None

    def cell(self, column: Column | None) -> Any:
        return self.cells[column] if column in self.cells else value_at(self.record.row, column)


class ImageExtractor:
    """Loads the images of one dataset's rows."""

    def __init__(self, config: DataConfig, loader: ImageLoader) -> None:
        self._names = [config.image_column] if config.image_column else list(DEFAULT_COLUMNS)
        self._loader = loader

    def extract(self, rows: Iterable[RowWithImages]) -> Iterator[RowWithImages]:
        """Yield the rows in their order, filled in."""
        pending: deque[tuple[RowWithImages, Future[None] | None]] = deque()
        with ThreadPoolExecutor(_THREADS, "rollgrove-images") as pool:
            for row in rows:
                row.column = None if row.is_stored_sample else self._find_column(row.record)
                has_work = row.column or row.record.decode_images or _chats_with_image_parts(row)
                pending.append((row, pool.submit(self._load_all, row) if has_work else None))
                if len(pending) > _THREADS:
                    yield _when_done(*pending.popleft())
            while pending:
                yield _when_done(*pending.popleft())

    def _find_column(self, record: SourceRow) -> Column | None:
        columns = [column for name in self._names for column in find_column(record.row, name)]
        filled = [column for column in columns if not is_empty(value_at(record.row, column))]
        if len(filled) > 1:
            names = [".".join(column) for column in filled]
            raise InputError(
                f"{record.location} has the columns {' and '.join(names)}, and either could hold the images. Choose "
                f"one, as in data.image_column={names[0]}."
            )
        return filled[0] if filled else None

    def _load_all(self, row: RowWithImages) -> None:
        load = partial(self._load, row, _folder_of(row.record.location.file))
        values = row.record.row
        try:
            if row.column:
                values = with_value(values, row.column, _load_column(row, load))
            for column, messages in _chats_with_image_parts(row).items():
                loaded = [_load_parts(message, row, load) for message in messages]
                row.cells[column] = [with_markers for with_markers, _ in loaded]
                values = with_value(values, column, [for_row for _, for_row in loaded])
            if row.record.decode_images:  # a reward may read further image columns, such as a mask
                values = _load_others(values, load)
        except BadRow as fault:
            row.fault = fault
        row.record = row.record._replace(row=values)

    def _load(self, row: RowWithImages, folder: Path, value: Any) -> tuple[ImageFile, Any]:
        if isinstance(value, Mapping) and any(value.get(key) is not None for key in _SIZE_KEYS):
            row.notes["an image has size settings of its own, which are not used. Set model.processor_kwargs."] = None
        return self._loader.load(value, folder)


_Load = Callable[[Any], tuple[ImageFile, Any]]


def is_empty(cell: Any) -> bool:
    """Return whether a cell has no image, video or audio, in one of the ways in which files and pandas say that."""
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "null", "None")
    if isinstance(cell, float):
        return math.isnan(cell)
    if isinstance(cell, Mapping):
        return all(value is None for value in cell.values())
    if _is_list(cell):
        return all(item is None for item in cell)
    return cell is None


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)


def _when_done(row: RowWithImages, work: Future[None] | None) -> RowWithImages:
    if work:
        work.result()
    return row


def _folder_of(source: str) -> Path:
    """Return the folder of a data file or a saved dataset. Hub datasets and Python rows have the working directory."""
    for name in (source, source.partition(":")[0]):  # a sheet or a split comes after a colon
        if os.path.isfile(name):  # noqa: PTH113 (os.path never raises)
            return Path(name).parent
        if os.path.isdir(name):  # noqa: PTH112
            return Path(name)
    return Path.cwd()


def _load_column(row: RowWithImages, load: _Load) -> Any:
    """Load the images of the image column, and return the column's value for the rewards."""
    cell = value_at(row.record.row, row.column)
    if isinstance(cell, str):  # a CSV cell has a list as text
        cell = read_structure(cell)
    loaded = [load(item) for item in (cell if _is_list(cell) else [cell]) if item is not None]
    row.column_files = [file for file, _ in loaded]
    return [for_row for _, for_row in loaded] if _is_list(cell) else loaded[0][1]


def _chats_with_image_parts(row: RowWithImages) -> dict[Column, list[Any]]:
    chats = {}
    for column in filter(None, (row.columns.prompt, row.columns.completion)):
        cell = value_at(row.record.row, column)
        if isinstance(cell, str) and "image" in cell:
            cell = read_structure(cell)
        messages = list(cell) if _is_list(cell) else []
        if is_chat(messages) and any(is_image_part(part) for message in messages for part in _parts_of(message)):
            chats[column] = messages
    return chats


def _parts_of(message: Mapping[str, Any]) -> list[Any]:
    content: Any = message.get("content")
    return list(content) if _is_list(content) else []


def _load_parts(message: Mapping[str, Any], row: RowWithImages, load: _Load) -> tuple[Any, Any]:
    """Return the message with text parts that are markers in place of its image parts, and the message for rewards."""
    if not any(map(is_image_part, _parts_of(message))):
        return message, message
    if message["role"] == "assistant":
        raise BadRow("has an image in an assistant's message, but the model writes only text. Remove it.")
    with_markers = _parts_of(message)
    for_row = _parts_of(message)
    for index, part in enumerate(_parts_of(message)):
        if is_image_part(part) and has_source(part):
            file, image = load(part)
            row.part_files[file.digest] = file
            with_markers[index] = {"type": "text", "text": named_marker(file.digest)}
            for_row[index] = {"type": "image", "image": image}
        elif is_image_part(part):
            with_markers[index] = {"type": "text", "text": IMAGE_MARKER}
    return {**message, "content": with_markers}, {**message, "content": for_row}


def _load_others(value: Any, load: _Load) -> Any:
    """Return a value of a `datasets.Dataset`, with PIL images in place of those that are still encoded."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"} and has_source(value):
        return load(value)[1]
    if isinstance(value, Mapping):
        return {key: _load_others(item, load) for key, item in value.items()}
    return [_load_others(item, load) for item in value] if isinstance(value, list) else value
