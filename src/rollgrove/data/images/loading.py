"""Turning the value that a row has for one image into a checked file."""

import base64
import io
import os
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import BadRow
from rollgrove.data.images.row_image import RowImage
from rollgrove.data.images.store import ImageStore
from rollgrove.utils.images import ImageFile, decode_image, image_digest
from rollgrove.utils.redaction import without_url_credentials
from rollgrove.utils.text import error_summary, excerpt

SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")
"""The keys under which a mapping has its image. `datasets` has bytes and a path, and then the path is only a name."""

_MAX_FILE_BYTES = 256_000_000
_DOWNLOAD_SECONDS = 60
# PNG and JPEG files begin like this in Base64.
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/")
# Pillow hands these formats to another program.
_VECTOR_FORMATS = ("EPS", "WMF")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

# This file uses os.path, because Path's methods can raise on an invalid or very long name.
# ruff: noqa: PTH111, PTH113


class LoadedImage(NamedTuple):
    file: ImageFile
    for_row: Any
    """What `Prompt.row` has for the image: a path or a URL as it was given, and else a `RowImage`."""


class ImageLoader:
    """Finds, checks and stores images. Several threads can call it at once."""

    def __init__(self, config: DataConfig, store: ImageStore) -> None:
        self._config = config
        self._store = store
        self._client = (
            httpx.Client(follow_redirects=True, timeout=_DOWNLOAD_SECONDS) if config.fetch_image_urls else None
        )
        # Rows can share a PIL object, which is not safe to use from two threads.
        self._object_lock = threading.Lock()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def load(self, value: Any, folder: Path) -> LoadedImage:
        """Raise BadRow if `value` is no usable image. A relative path starts at `folder`."""
        source = value
        while isinstance(source, Mapping) and has_source(source):
            key = next(key for key in SOURCE_KEYS if source.get(key) is not None)
            source = f"data:;base64,{source[key]}" if key == "base64" else source[key]
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        if isinstance(source, str) and not source.lstrip().startswith(("data:", *_BASE64_STARTS)):
            image = self._from_address(source.strip(), folder)
            return LoadedImage(image.file, image if isinstance(value, Mapping) else value)

        image = self._checked(self._embedded_bytes(source), "an image")
        return LoadedImage(image.file, image)

    def _from_address(self, address: str, folder: Path) -> RowImage:
        name = f"the image {excerpt(without_url_credentials(address), 200)}"
        if address.lower().startswith(("http://", "https://")):
            return self._checked(self._download(address, name), name)
        path = _find_file(address, folder, name)
        return self._checked(_read_file(path, name), name, path)

    def _embedded_bytes(self, source: Any) -> bytes:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str):
            return _decode_base64(source.strip())
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((), (3,), (4,)):
            source = Image.fromarray(source)
        if not isinstance(source, Image.Image):
            raise BadRow(f"has {excerpt(source, 80)} as an image. Give a path, the bytes of a file, or a PIL image.")
        self._check_size(source.size, "an image")
        try:
            with self._object_lock:
                return _file_bytes_of(source)
        except Exception as error:  # each of Pillow's formats has its own exception types
            raise BadRow(f"has a PIL image that can't be read ({error_summary(error)}). Replace it.") from None

    def _download(self, url: str, name: str) -> bytes:
        if self._client is None:
            raise BadRow(f"has {name}, which is a URL. To download such images, set data.fetch_image_urls=true.")
        deadline = time.monotonic() + _DOWNLOAD_SECONDS
        data = bytearray()
        try:
            with self._client.stream("GET", url) as response:
                if not response.is_success:
                    raise BadRow(f"has {name}, for which the server answers HTTP {response.status_code}. Correct it.")
                for chunk in response.iter_bytes():
                    data += chunk
                    _check_file_size(len(data), name)
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout(f"it takes more than {_DOWNLOAD_SECONDS} s")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = without_url_credentials(error_summary(error))
            raise BadRow(f"has {name}, which can't be downloaded ({cause}). Correct it, or try again.") from None
        return bytes(data)

    def _checked(self, data: bytes, name: str, path: Path | None = None) -> RowImage:
        """Decode the whole file, since a header says nothing about a download that was cut off."""
        try:
            image = Image.open(io.BytesIO(data))
            if image.format in _VECTOR_FORMATS:
                raise UnidentifiedImageError
            self._check_size(image.size, name)
            size = _decoded_size(image, data)
        except BadRow:
            raise
        except UnidentifiedImageError:
            raise BadRow(f"has {name} whose bytes are not PNG, JPEG or another image format. Replace it.") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise BadRow(f"has {name} with too many pixels ({error_summary(error)}). Make it smaller.") from None
        except Exception as error:  # each of Pillow's formats has its own exception types
            raise BadRow(f"has {name} whose file is damaged ({error_summary(error)}). Replace it.") from None
        digest = image_digest(data)
        return RowImage(ImageFile(digest, size, path or self._store.add(digest, data)), image.mode)

    def _check_size(self, size: tuple[int, int], name: str) -> None:
        width, height = size
        limit = self._config.max_image_pixels
        if width * height > limit:
            raise BadRow(
                f"has {name} of {width:,}×{height:,} pixels, more than data.max_image_pixels ({limit:,}) allows. Make "
                "it smaller, or raise the limit."
            )


def has_source(mapping: Mapping[str, Any]) -> bool:
    return any(mapping.get(key) is not None for key in SOURCE_KEYS)


def _find_file(address: str, folder: Path, name: str) -> Path:
    if address.startswith("file://"):
        address = urllib.request.url2pathname(address.removeprefix("file://"))
    # verl and TRL start a relative path at the working directory. A file from Windows has backslashes.
    folders = list(dict.fromkeys([folder.absolute(), Path.cwd()]))
    for spelling in (address, address.replace("\\", "/")):
        for base in folders:
            path = base / os.path.expanduser(spelling)
            if os.path.isfile(path):
                return path
    place = "" if Path(address).is_absolute() else f" (looked from {' and '.join(map(str, folders))})"
    raise BadRow(
        f"has {name}, but there is no such file{place}. Correct the path. If the column holds no pictures, name "
        "another with data.image_column, or set that to false."
    )


def _read_file(path: Path, name: str) -> bytes:
    try:
        _check_file_size(path.stat().st_size, name)
        return path.read_bytes()
    except OSError as error:
        raise BadRow(f"has {name}, which can't be read ({error.strerror}). Check its permissions.") from None


def _check_file_size(num_bytes: int, name: str) -> None:
    if num_bytes > _MAX_FILE_BYTES:
        raise BadRow(f"has {name}, which is larger than {_MAX_FILE_BYTES // 10**6} MB. Make it smaller.")


def _decode_base64(text: str) -> bytes:
    encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(urllib.parse.unquote(encoded))
    except ValueError as error:
        raise BadRow(f"has an image that is not valid Base64 ({error}). Replace it.") from None


def _file_bytes_of(image: Image.Image) -> bytes:
    """Return the bytes of a file with the same pixels."""
    # Pillow empties `tile` when it loads the pixels, which then stay in the memory of the user's object.
    if getattr(image, "tile", None) and getattr(image, "filename", None) and image.tell() == 0:
        return Path(os.fsdecode(image.filename)).read_bytes()  # type: ignore[attr-defined]
    upright = ImageOps.exif_transpose(image)
    if upright.mode not in _PNG_MODES:
        upright = upright.convert("RGB")
    encoded = io.BytesIO()
    upright.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def _decoded_size(image: Image.Image, data: bytes) -> tuple[int, int]:
    """Return the size that `decode_image` gives. Raise whatever Pillow raises for a damaged file."""
    if image.format != "JPEG":
        return decode_image(data).size
    width, height = image.size
    image.draft(None, (1, 1))  # At an eighth of its size, a JPEG is decoded faster, and still read to its end.
    ImageOps.exif_transpose(image)
    is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
    return (height, width) if is_sideways else (width, height)
