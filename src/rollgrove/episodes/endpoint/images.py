"""The images in a request: `image_url` parts that hold a data URI. Nothing that a client names is fetched or opened.

In a message's text, an image is a marker with its digest. So two messages are equal only if their images are.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, UnidentifiedImageError

from rollgrove.data.cells import IMAGE_MARKER
from rollgrove.data.images.markers import named_digests, named_marker, with_plain_markers
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.types import Message
from rollgrove.utils.images import ImageFile, image_digest
from rollgrove.utils.text import error_summary

# Pillow knows many more formats, and hands some of them to other programs.
ACCEPTED_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_IMAGES = 500


class RequestImages:
    """The files of one request. They are decoded only when needed, since a client sends its whole history each time."""

    def __init__(self) -> None:
        self.by_digest: dict[str, bytes] = {}
        self._count = 0

    def add(self, part: Mapping[str, Any], param: str) -> str:
        """Read an image part, and return its marker."""
        self._count += 1
        if self._count > _MAX_IMAGES:
            raise ApiError(f"A request may have at most {_MAX_IMAGES} images.", param=param)
        source = part.get("image_url")
        url = source.get("url") if isinstance(source, Mapping) else source
        header, separator, encoded = url.partition(";base64,") if isinstance(url, str) else ("", "", "")
        if not (separator and header.startswith("data:")):
            raise ApiError(
                f"{param} has an image that is not a data URI. The server fetches no URLs and opens no files, so send "
                "it as data:image/png;base64,...",
                param=param,
            )
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError as error:
            raise ApiError(f"{param} has an image that is not valid Base64 ({error}).", param=param) from None
        digest = image_digest(data)
        self.by_digest[digest] = data
        return named_marker(digest)


@dataclass(frozen=True)
class ImageInput:
    """How an endpoint gives images to a model that reads them."""

    tokenizer: ImageTokenizer
    max_pixels: int

    def take(
        self, messages: Sequence[Message], images: Mapping[str, bytes], known: Sequence[ImageFile] = ()
    ) -> tuple[list[Message], list[ImageFile]]:
        """Return the messages with a plain marker for each image, and those images, checked.

        `known` are files that have been checked before, such as those of the row.
        """
        files_by_digest = {file.digest: file for file in known}
        files = []
        for message in messages:
            for digest in named_digests(message["content"]):
                if digest not in files_by_digest:
                    files_by_digest[digest] = self._checked(images[digest])
                files.append(files_by_digest[digest])
        plain = [message | {"content": with_plain_markers(self._escape(message["content"]))} for message in messages]
        return plain, files

    def _escape(self, text: str) -> str:
        """Break up the text that would be taken for an image: `<image>` becomes `< image>`."""
        for token in (IMAGE_MARKER, *self.tokenizer.processor.reserved_tokens):
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def _checked(self, data: bytes) -> ImageFile:
        try:
            width, height = Image.open(io.BytesIO(data), formats=ACCEPTED_FORMATS).size
            if width * height <= self.max_pixels:
                return ImageFile.from_bytes(data)
        except UnidentifiedImageError:
            raise ApiError(f"An image is not one of {', '.join(ACCEPTED_FORMATS)}.", param="messages") from None
        except Exception as error:  # each of Pillow's formats has its own exception types
            raise ApiError(f"An image can't be read ({error_summary(error)}).", param="messages") from None
        raise ApiError(
            f"An image has {width:,}×{height:,} pixels, more than data.max_image_pixels ({self.max_pixels:,}) allows.",
            param="messages",
        )


def without_named_markers(text: str) -> str:
    """Break up a client's text that looks like one of our markers, so that it stays text."""
    for digest in named_digests(text):
        marker = named_marker(digest)
        text = text.replace(marker, f"< {marker[1:]}")
    return text
