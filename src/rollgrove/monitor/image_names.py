"""Naming a prompt's images in a line of text."""

from pathlib import Path

from rollgrove.utils.images import PromptImage, PromptImages
from rollgrove.utils.text import excerpt

_NAME_CHARACTERS = 40
_DIGEST_CHARACTERS = 8


def describe_image(image: PromptImage) -> str:
    """Return the image's file name, or the start of its digest if it has no file of its own, and its size."""
    file = image.file
    name = file_name(image)
    label = excerpt(name, _NAME_CHARACTERS) if name else file.digest[:_DIGEST_CHARACTERS]
    return f"{label} ({file.size[0]}×{file.size[1]})"


def describe_images(images: PromptImages) -> str:
    first = f"image {describe_image(images[0])}"
    return first if len(images) == 1 else f"{first} and {len(images) - 1} more"


def file_name(image: PromptImage) -> str:
    """Return the name of the user's file. It is empty for an image from the data itself, which is stored by digest."""
    source = image.file.source
    return source.name if isinstance(source, Path) and image.file.digest not in source.name else ""
