"""The images of a report. A sample names each by its digest, and the page holds one thumbnail for each digest."""

import base64
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrove.monitor.image_names import file_name
from rollgrove.monitor.report.encoding import display_text, embedded_size
from rollgrove.monitor.thumbnails import read_thumbnail
from rollgrove.types import JsonRecord
from rollgrove.utils.saved_images import saved_images

_MAX_IMAGES_PER_SAMPLE = 100
_OPENING_KEY = "images"
_LATER_KEY = "laterImages"


def images_content(record: JsonRecord, *, in_opening: bool) -> dict[str, Any]:
    """Return the field for the images of a saved line: those before its first turn, or else those after it."""
    prompt_tokens = record.get("prompt_tokens")
    prompt_length = len(prompt_tokens) if isinstance(prompt_tokens, list) else 0
    try:
        images = [image for image in saved_images(record) if (image.spans[0].start < prompt_length) == in_opening]
    except (ValueError, IndexError, OverflowError):
        return {}

    contents = [
        {
            "digest": display_text(image.file.digest, max_chars=40),
            "name": display_text(file_name(image), max_chars=200),
            "size": list(image.file.size),
        }
        for image in images[:_MAX_IMAGES_PER_SAMPLE]
    ]
    return {_OPENING_KEY if in_opening else _LATER_KEY: contents} if contents else {}


def select_thumbnails(
    folders: Sequence[Path], runs: Sequence[Mapping[str, Any]], changes: Mapping[str, Any], max_bytes: float
) -> dict[str, str]:
    """Return the JPEG files that fit into `max_bytes`, in base64 and by digest.

    The changed prompts and each run's two kinds of samples take turns. Of the samples, the latest come first.
    """
    sources = [_digests_in(changes["prompts"])]
    for run in runs:
        for _, steps in itertools.groupby(reversed(run["sampleSteps"]), key=lambda step: step["kind"]):
            sources.append(_digests_in(list(steps)))
    digests = dict.fromkeys(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources))))

    thumbnails = {}
    bytes_left = max_bytes
    for digest in digests:
        data = next(filter(None, (read_thumbnail(folder, digest) for folder in folders)), None)
        if data is None:
            continue
        encoded = base64.b64encode(data).decode()
        bytes_left -= embedded_size({digest: encoded})
        if bytes_left < 0:
            break
        thumbnails[digest] = encoded
    return thumbnails


def _digests_in(content: Any) -> Iterator[str]:
    if isinstance(content, list):
        for item in content:
            yield from _digests_in(item)
    elif isinstance(content, dict):
        for key, value in content.items():
            if key in (_OPENING_KEY, _LATER_KEY):
                yield from (image["digest"] for image in value)
            else:
                yield from _digests_in(value)
