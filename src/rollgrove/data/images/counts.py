"""The figures about a dataset's images that `rollgrove plan` shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Self

from rollgrove.utils.images import PromptImages
from rollgrove.utils.text import pluralize


def count_image_tokens(images: PromptImages) -> int:
    return sum(len(span) for image in images for span in image.spans)


@dataclass
class ImageCounts:
    rows: int = 0
    images: int = 0
    tokens: int = 0
    """The number of placeholder tokens of all images."""
    most_tokens: int = 0
    """The most placeholder tokens in one row."""
    largest: tuple[int, int] = (0, 0)
    """The width and the height of the image with the most pixels."""
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the columns that had images, as an ordered set."""

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        return cls(
            rows=sum(part.rows for part in parts),
            images=sum(part.images for part in parts),
            tokens=sum(part.tokens for part in parts),
            most_tokens=max(part.most_tokens for part in parts),
            largest=max((part.largest for part in parts), key=prod),
            columns={name: None for part in parts for name in part.columns},
        )

    def add(self, images: PromptImages) -> None:
        if not images:
            return
        num_tokens = count_image_tokens(images)
        self.rows += 1
        self.images += len(images)
        self.tokens += num_tokens
        self.most_tokens = max(self.most_tokens, num_tokens)
        self.largest = max(self.largest, *(image.file.size for image in images), key=prod)

    def describe(self) -> str:
        source = f" from {' or '.join(map(repr, self.columns))}" if self.columns else ""
        width, height = self.largest
        return (
            f"{pluralize(self.images, 'image')}{source} in {pluralize(self.rows, 'row')}, of up to {width}×{height} "
            f"pixels; {pluralize(round(self.tokens / self.images), 'token')} for an image on average, and up to "
            f"{self.most_tokens:,} in a row"
        )
