"""How one dataset's images are read: what is loaded, what is refused, and what only gets a notice."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import IMAGE_MARKER, BadRow
from rollgrove.data.chat_columns import AddNote
from rollgrove.data.columns import normalize_name
from rollgrove.data.images.loading import ImageLoader
from rollgrove.data.images.markers import count_markers, place_images
from rollgrove.data.images.rows import DEFAULT_COLUMNS, ImageExtractor, RowWithImages, is_empty
from rollgrove.data.images.store import ImageStore
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.errors import InputError
from rollgrove.types import Message, Row
from rollgrove.utils.images import ImageFile
from rollgrove.utils.text import error_summary

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_OTHER_MEDIA = {"video": "video", "videos": "video", "audio": "audio", "audios": "audio"}


@dataclass(frozen=True)
class ImageSetup:
    """What a task does with the images in its data."""

    tokenizer: Callable[[], ImageTokenizer] | None = None
    """A function that loads the model's processor, which a run without images never needs. None if none is read."""
    reason: str = "this run reads no images"
    """Why `tokenizer` is None, for messages."""
    is_silent: bool = False
    """Whether markers are plain text, and image columns get no notice."""
    refuses_markers: bool = False
    """Whether `<image>` is a fault, as it is for a model that reads only text."""
    placeholder_id: int | None = None
    """The token in whose places the model sees an image."""


class ImageReader:
    """The images of one dataset."""

    def __init__(self, config: DataConfig, setup: ImageSetup) -> None:
        self._config = config
        self._setup = setup
        self._media_columns_by_keys: dict[tuple[str, ...], list[str]] = {}

    def load(self, rows: Iterable[RowWithImages]) -> Iterator[RowWithImages]:
        """Yield the rows with their images loaded, or as they are if the run reads no images."""
        if self._setup.tokenizer is None:
            yield from map(_as_datasets_gives_it, rows)
            return
        with contextlib.closing(ImageLoader(self._config, ImageStore())) as loader:
            yield from ImageExtractor(self._config, loader).extract(rows)

    def place(
        self, row: RowWithImages, messages: Sequence[Message], add_note: AddNote
    ) -> tuple[list[Message], list[ImageFile]]:
        """Return the messages with a marker for each image, and the images. Raise BadRow for what can't be read."""
        setup = self._setup
        for note in row.notes:
            add_note(note)
        if setup.refuses_markers and count_markers(messages):
            raise BadRow(
                f"has the marker {IMAGE_MARKER}, but {setup.reason}. Use a vision-language model. If the marker is "
                "plain text, set data.image_column=false."
            )
        if not setup.is_silent:
            self._check_unread_columns(row.record.row, messages, add_note)
        if setup.tokenizer is None:
            return list(messages), []
        if not (row.column_files or row.part_files or self._config.image_column):
            for key in (key for key, value in row.record.row.items() if _looks_like_image(value)):
                add_note(f"the model does not see the column {key}. To show it, set data.image_column={key}.")
        if row.column_files:
            messages = list(map(setup.tokenizer().without_own_markers, messages))
        return place_images(messages, row.column_files, row.part_files)

    def check_has_no_placeholder(self, tokens: Sequence[int]) -> None:
        """Raise BadRow if a prompt without images has the model's token for one, as text that is templated does."""
        if self._setup.placeholder_id is not None and self._setup.placeholder_id in tokens:
            raise BadRow(
                "has the model's token for an image in its prompt, but no image. Give it a column images, or name its "
                "column with data.image_column. If the token is plain text, set data.image_column=false."
            )

    def _check_unread_columns(self, row: Row, messages: Sequence[Message], add_note: AddNote) -> None:
        for key in self._media_columns(row):
            if is_empty(row[key]):
                continue
            kind = _OTHER_MEDIA.get(normalize_name(key))
            reason = f"rollgrove trains on no {kind}" if kind else self._setup.reason
            is_strict = self._setup.tokenizer or self._setup.refuses_markers
            if kind and is_strict and any(f"<{kind}>" in message["content"] for message in messages):
                raise BadRow(f"has the marker <{kind}> and the column {key}, but {reason}. Remove the row.")
            add_note(f"the model does not see the column {key}, since {reason}. Reward functions find it in row.")

    def _media_columns(self, row: Row) -> list[str]:
        keys = tuple(row)
        if keys not in self._media_columns_by_keys:
            names = {*_OTHER_MEDIA, *(() if self._setup.tokenizer else DEFAULT_COLUMNS)}
            self._media_columns_by_keys[keys] = [key for key in keys if normalize_name(key) in names]
        return self._media_columns_by_keys[keys]


def _looks_like_image(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, str):
        return first[-5:].lower().endswith(_IMAGE_SUFFIXES) and " " not in first
    return isinstance(first, Image.Image) or (isinstance(first, Mapping) and first.keys() == {"bytes", "path"})


def _as_datasets_gives_it(row: RowWithImages) -> RowWithImages:
    record = row.record
    if record.decode_images:
        try:
            row.record = record._replace(row=record.decode_images(record.row))
        except OSError as error:
            raise InputError(
                f"{record.location} has an image that the datasets library can't decode ({error_summary(error)}). "
                "Replace it, or remove its column."
            ) from None
    return row
