"""Checksums of files, to find damage. The hash is XXH3, which is much faster than a disk."""

import hashlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

import xxhash

# A file system's clock can be this coarse. A file that is younger could change again without getting a new time.
_CLOCK_RESOLUTION_SECONDS = 2.0

_checksums_read: dict[tuple[int, ...], str] = {}
"""The hashes of the files that this process has read, by inode and time of change, so that each is read only once."""


class FileChecksum(TypedDict):
    bytes: int
    xxh3: str


Checksums = Mapping[str, FileChecksum]
"""The checksums of a folder's files, by their paths relative to the folder."""


def checksum_of_parts(parts: Iterable[Any]) -> FileChecksum:
    """Return the checksum of a file from its content in memory: bytes or contiguous arrays, in the file's order."""
    digest = xxhash.xxh3_64()
    size = 0
    for part in parts:
        digest.update(part)
        size += memoryview(part).nbytes
    return {"bytes": size, "xxh3": digest.hexdigest()}


def checksum_of_file(path: Path) -> FileChecksum:
    """Return the checksum of a file on disk."""
    status = path.stat()
    version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    is_settled = time.time() - status.st_ctime > _CLOCK_RESOLUTION_SECONDS
    digest = _checksums_read.get(version)
    if digest is None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        if is_settled:
            _checksums_read[version] = digest
    return {"bytes": status.st_size, "xxh3": digest}


def first_mismatch(folder: Path, checksums: Checksums) -> str | None:
    """Return a phrase about the first file that differs from its checksum, or None if all are intact."""
    try:
        # All sizes come first, so that a cut-off folder is found without reading it.
        for name, expected in checksums.items():
            if not (folder / name).exists():
                return f"{name} is missing"
            size = (folder / name).stat().st_size
            if size != expected["bytes"]:
                return f"{name} has {size:,} bytes instead of {expected['bytes']:,}"
        for name, expected in checksums.items():
            if checksum_of_file(folder / name) != expected:
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{name} can't be read ({error.strerror})"
    return None
