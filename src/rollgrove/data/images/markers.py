"""The place of an image in a message's text.

All ways to write it become verl's marker `<image>`, so that a message's content stays one string. The n-th marker in
the messages is the prompt's n-th image. What the assistant says is only text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrove.data.cells import IMAGE_MARKER, BadRow, is_image_part
from rollgrove.data.images.row_image import RowImage
from rollgrove.types import Message
from rollgrove.utils.images import ImageFile
from rollgrove.utils.text import pluralize

_ANY_MARKER = re.compile(r"<image(?: rollgrove:([0-9a-f]{32}))?>")


def named_marker(digest: str) -> str:
    """Return the marker for a content part that has its own image. `place_images` turns it into the plain marker."""
    return f"<image rollgrove:{digest}>"


def named_digests(text: str) -> list[str]:
    return [digest for digest in _ANY_MARKER.findall(text) if digest]


def with_plain_markers(text: str) -> str:
    return _ANY_MARKER.sub(IMAGE_MARKER, text)


def count_markers(messages: Sequence[Message]) -> int:
    return sum(message["content"].count(IMAGE_MARKER) for message in messages if message["role"] != "assistant")


def place_images(
    messages: Sequence[Message], column_files: Sequence[ImageFile], part_files: Mapping[str, ImageFile]
) -> tuple[list[Message], list[ImageFile]]:
    """Return the messages with one plain marker for each image, and the images in the order of the markers.

    The plain markers take `column_files` in order. If there are none, these go before the first user message, as in
    TRL. `part_files` are the images of the named markers, by digest.
    """
    messages = list(messages)
    num_markers = count_markers(messages)
    if column_files and not num_markers and not part_files:
        index = next(index for index, message in enumerate(messages) if message["role"] == "user")
        messages[index] = messages[index] | {"content": IMAGE_MARKER * len(column_files) + messages[index]["content"]}
    elif num_markers != len(column_files):
        cure = "Give it one image for each."
        if not column_files:
            cure = (
                "Give it a column images, or name its column with data.image_column. If the marker is plain text, set "
                "data.image_column=false."
            )
        raise BadRow(
            f"has {pluralize(len(column_files), 'image')} in its column, but {pluralize(num_markers, 'place')} for "
            f"one in its prompt ({IMAGE_MARKER}, or an image part that is empty). {cure}"
        )

    files = []
    unplaced = iter(column_files)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            digests = _ANY_MARKER.findall(message["content"])
            files += [part_files[digest] if digest else next(unplaced) for digest in digests]
            messages[index] = message | {"content": with_plain_markers(message["content"])}
    return messages, files


def with_markers_for_parts(message: Any) -> Any:
    """Return a message from an environment's `reset` with a marker for each part that stands for a row's image."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    marker_part = {"type": "text", "text": IMAGE_MARKER}
    return {**message, "content": [marker_part if _is_rows_image(part) else part for part in message["content"]]}


def _is_rows_image(part: Any) -> bool:
    if not is_image_part(part):
        return False
    return all(value is None or isinstance(value, RowImage) for key, value in part.items() if key != "type")


def with_image_parts(message: Message) -> Message:
    """Return a message with typed content parts, as chat templates take images, if it has any marker."""
    if not count_markers([message]):
        return message
    parts: list[dict[str, Any]] = []
    for index, text in enumerate(message["content"].split(IMAGE_MARKER)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}
