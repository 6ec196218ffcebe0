"""The folder in which images that have no file of their own are kept, so that they take no memory.

It lies in the Hugging Face cache, like the data that `datasets` unpacks. Users point that at a large disk, while the
temporary folder is often small or in memory. It outlives a run, because the run's saved samples name its files.
"""

import contextlib
import os
import time
import uuid
from pathlib import Path

from huggingface_hub import constants

from rollgrove.errors import InputError

_DAY_SECONDS = 86_400
_UNUSED_DAYS = 60


class ImageStore:
    """Image files that are named by their digest. Any number of threads and processes can share the folder."""

    def __init__(self) -> None:
        self.folder = Path(constants.HF_ASSETS_CACHE).absolute() / "rollgrove" / "images"
        self._is_pruned = False

    def path_of(self, digest: str) -> Path:
        return self.folder / digest[:2] / digest

    def add(self, digest: str, data: bytes) -> Path:
        """Store an image, or mark it as used if it is there already."""
        if not self._is_pruned:
            self._is_pruned = True
            self._remove_unused()
        path = self.path_of(digest)
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                os.utime(path)
                return path

        partial = path.with_name(f"{digest}.{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise InputError(
                f"the data's images can't be written to {self.folder} ({error.strerror}). Make room there, or set the "
                "environment variable HF_ASSETS_CACHE to another folder."
            ) from None
        return path

    def _remove_unused(self) -> None:
        """Remove the files that no run has asked for in a long time. The folder is searched at most once a day."""
        stamp = self.folder / "last-pruned"
        now = time.time()
        with contextlib.suppress(OSError):  # a new folder has nothing to remove
            if stamp.exists() and now - stamp.stat().st_mtime < _DAY_SECONDS:
                return
            stamp.touch()
        for path in self.folder.glob("??/*"):
            with contextlib.suppress(OSError):  # another process may have removed it
                if now - path.stat().st_mtime > _UNUSED_DAYS * _DAY_SECONDS:
                    path.unlink()
