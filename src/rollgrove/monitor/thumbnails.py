"""Small copies of the images in a run's saved samples, so that its report needs nothing outside the run folder."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from rollgrove.runs import files
from rollgrove.utils.images import ImageFile, decode_image

THUMBNAILS_FOLDER = "thumbnails"
_MAX_SIZE = (256, 256)
_JPEG_QUALITY = 70
_JPEG_SIGNATURE = b"\xff\xd8\xff"
# Even noise of `_MAX_SIZE` takes less than half of this.
_MAX_FILE_BYTES = 100_000
_DIGEST = re.compile("[0-9a-f]{32}")


def save_thumbnails(run: Path, images: Iterable[ImageFile]) -> None:
    """Save a thumbnail of each image that has none in this run folder yet."""
    for image in images:
        path = _thumbnail_path(run, image.digest)
        if path.exists():
            continue
        pixels = decode_image(image.read(), _MAX_SIZE)
        pixels.thumbnail(_MAX_SIZE)
        pixels.info.clear()  # A comment in the file would be copied.
        encoded = io.BytesIO()
        pixels.save(encoded, "JPEG", quality=_JPEG_QUALITY, optimize=True)
        with files.reporting_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            temporary = files.temporary_path(path)
            temporary.write_bytes(encoded.getvalue())
            temporary.replace(path)


def read_thumbnail(run: Path, digest: str) -> bytes | None:
    """Return a thumbnail's JPEG file, or None if it is missing or damaged.

    The run folder may come from anyone, and a report is passed on. So this never reads a file elsewhere.
    """
    if not _DIGEST.fullmatch(digest):
        return None
    path = _thumbnail_path(run, digest)
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        data = path.read_bytes()
    except OSError:
        return None
    return data if data.startswith(_JPEG_SIGNATURE) else None


def _thumbnail_path(run: Path, digest: str) -> Path:
    return run / THUMBNAILS_FOLDER / f"{digest}.jpg"
