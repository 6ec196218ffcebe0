"""The field `images` of a saved sample. It names each image, and holds no pixels. docs/images.md describes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrove.utils.images import ImageFile, PromptImage, PromptImages


def image_records(images: PromptImages) -> list[dict[str, Any]]:
    return [
        {
            "digest": image.file.digest,
            "size": list(image.file.size),
            "path": str(image.file.source) if isinstance(image.file.source, Path) else None,
            "spans": [[span.start, span.stop] for span in image.spans],
        }
        for image in images
    ]


def saved_images(sample: Mapping[str, Any]) -> PromptImages:
    """Return the images that a saved sample names. Raise ValueError if the field is damaged.

    No file is read here. `ImageFile.read` raises RunError if one has since been removed or changed.
    """
    try:
        return tuple(map(_read_record, sample.get("images") or ()))
    except (KeyError, TypeError) as error:
        raise ValueError("the field images is not a list of saved images") from error


def _read_record(record: Mapping[str, Any]) -> PromptImage:
    width, height = record["size"]
    file = ImageFile(str(record["digest"]), (int(width), int(height)), Path(record["path"] or ""))
    return PromptImage(file, tuple(range(start, stop) for start, stop in record["spans"]))


def saved_digests(sample: Mapping[str, Any]) -> list[str]:
    """Return the digests of a saved sample's images. Whatever is damaged in the field is left out."""
    records = sample.get("images")
    if not isinstance(records, list):
        return []
    return [str(record.get("digest")) for record in records if isinstance(record, Mapping)]


def without_repeated_placeholders(tokens: Sequence[int], images: PromptImages) -> list[int]:
    """Return the tokens with only the first of each span of placeholders, for text that people read."""
    repeats = {position for image in images for span in image.spans for position in span[1:]}
    return [token for position, token in enumerate(tokens) if position not in repeats]
