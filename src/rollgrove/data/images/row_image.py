"""The value that reward functions find in a row in place of an embedded image."""

import io
from typing import Any, SupportsIndex

from PIL import Image, ImageOps

from rollgrove.utils.images import ImageFile


class RowImage(Image.Image):
    """A PIL image, upright and in its file's own mode, as `datasets` gives it. The file is read on first use."""

    def __init__(self, file: ImageFile, mode: str) -> None:
        super().__init__()
        self.file = file
        self._mode = mode
        self._size = file.size
        self._is_loaded = False

    def load(self) -> Any:
        if not self._is_loaded:
            decoded = ImageOps.exif_transpose(Image.open(io.BytesIO(self.file.read())))
            self.im = decoded.im
            self.palette = decoded.palette
            self.info = decoded.info | self.info
            self._mode = decoded.mode
            self._is_loaded = True
        return super().load()

    def __eq__(self, other: object) -> bool:
        # PIL's own comparison is false for images of different classes.
        return isinstance(other, Image.Image) and self.copy() == other.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._is_loaded:  # the user may have drawn on it
            return Image.Image, (), self.__getstate__()
        return type(self), (self.file, self.mode)

    def __repr__(self) -> str:
        """Return a text that identifies the image. The data fingerprint and the keys of eval rows hash it."""
        return f"RowImage({self.file.digest}, size={self.file.size})"
