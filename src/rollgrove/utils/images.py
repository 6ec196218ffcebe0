"""References to images. A prompt holds these and no pixels, so that memory doesn't grow with the size of the data."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rollgrove.errors import RunError


def image_digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def decode_image(data: bytes, enough_size: tuple[int, int] | None = None) -> Image.Image:
    """Return an image file's pixels as `transformers` loads them: upright, and in RGB.

    With `enough_size`, a larger JPEG file may be decoded at a fraction of its size, which is faster.
    """
    image = Image.open(io.BytesIO(data))
    if enough_size:
        image.draft(None, enough_size)
    return ImageOps.exif_transpose(image).convert("RGB")


@dataclass(frozen=True)
class ImageFile:
    """An encoded image, such as a PNG or JPEG file. Two are equal if their bytes are.

    A pickle has the bytes themselves, since a worker on another machine may not see the file.
    """

    digest: str
    """The `image_digest` of the bytes."""
    size: tuple[int, int]
    """The width and the height in pixels, after `decode_image`."""
    source: Path | bytes = field(compare=False, repr=False)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(image_digest(data), decode_image(data).size, data)

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        cure = "Restore the file, and start the same command again."
        try:
            data = self.source.read_bytes()
        except OSError as error:
            raise RunError(f"the image {self.source} can no longer be read ({error.strerror}). {cure}") from error
        if image_digest(data) != self.digest:
            raise RunError(f"the image {self.source} has changed since the run started. {cure}")
        return data

    def open(self) -> Image.Image:
        return decode_image(self.read())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.digest, self.size, self.read())

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclass(frozen=True)
class PromptImage:
    """An image at its place in a prompt."""

    file: ImageFile
    spans: tuple[range, ...]
    """The positions of its placeholder tokens, in which the model sees the image. A tiled image has several spans."""

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    def shifted(self, offset: int) -> Self:
        """Return the image in a prompt that has `offset` more tokens before it."""
        return replace(self, spans=tuple(range(span.start + offset, span.stop + offset) for span in self.spans))


PromptImages = tuple[PromptImage, ...]
"""The images of a prompt, in order."""


def with_image_keys(tokens: Sequence[int] | NDArray[np.int64], images: PromptImages) -> NDArray[np.int64]:
    """Return the tokens with the image's key, a negative number, in place of each of its placeholder tokens.

    All images have the same placeholder id. Prefix trees and caches compare these keys instead, so that different
    images never share a node or an entry.
    """
    if not images:
        return np.asarray(tokens, np.int64)
    keyed = np.array(tokens, np.int64)
    for image in images:
        key = -1 - (int(image.file.digest, 16) >> 65)  # 63 of the 128 bits
        for span in image.spans:
            keyed[span.start : span.stop] = key
    return keyed
