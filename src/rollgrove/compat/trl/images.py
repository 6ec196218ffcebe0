"""Images as TRL has them: in a column `images` or `image`, or as typed parts of a prompt's messages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from rollgrove.data.cells import is_image_part
from rollgrove.data.images.rows import DEFAULT_COLUMNS, is_empty
from rollgrove.errors import InputError
from rollgrove.model.vision.tower import vision_weights
from rollgrove.types import Message, Row


def image_settings(rows: Sequence[Row], trained_model: PreTrainedModel | None) -> dict[str, Any]:
    """Return the settings of a run whose model reads images. `trained_model` tells whether the tower is trained."""
    row = next(filter(_has_images, rows), None)
    if row is None:
        return {}
    if isinstance(row.get("prompt"), str):
        raise InputError(
            "the dataset has images, but its prompts are text. As in TRL, images need conversational prompts: "
            "[{'role': 'user', 'content': ...}]."
        )

    settings: dict[str, Any] = {}
    if all(column in row for column in DEFAULT_COLUMNS):
        settings["data.image_column"] = "images"
    if trained_model is not None:  # TRL trains every weight that the script has not frozen.
        weights = dict(trained_model.named_parameters())
        settings["model.train_vision"] = any(weights[name].requires_grad for name in vision_weights(trained_model))
    return settings


def prompt_for_rewards(prompt: Any, row: Row) -> Any:
    """Return the prompt as TRL gives it if the data has an image column: as typed parts, which hold the images."""
    if isinstance(prompt, str) or row.keys().isdisjoint(DEFAULT_COLUMNS):
        return prompt
    images = _column_images(row)
    has_places = any(map(_is_empty_place, _parts_of(prompt)))
    unplaced = iter(images)
    messages = []
    for message in prompt:
        parts = message.get("content")
        if isinstance(parts, str):
            parts = [{"type": "text", "text": parts}]
            if message["role"] == "user" and not has_places:
                parts = [*({"type": "image", "image": image} for image in unplaced), *parts]
        elif parts:
            parts = [{**part, "image": next(unplaced, None)} if _is_empty_place(part) else part for part in parts]
        messages.append({**message, "content": parts})
    return messages


def without_images(messages: Sequence[Message]) -> list[Message]:
    """Return the messages as plain text if they have images, which a reward model's tokenizer can't read."""
    if not has_image_parts(_parts_of(messages)):
        return list(messages)
    plain = []
    for message in messages:
        if isinstance(message.get("content"), list):
            message = message | {"content": "".join(part.get("text") or "" for part in _parts_of([message]))}
        plain.append(message)
    return plain


def has_image_parts(parts: Iterable[Any]) -> bool:
    return any(map(is_image_part, parts))


def _has_images(row: Any) -> bool:
    return isinstance(row, Mapping) and (bool(_column_images(row)) or has_image_parts(_parts_of(row.get("prompt"))))


def _column_images(row: Row) -> list[Any]:
    cell = row["images"] if "images" in row else row.get("image")
    if is_empty(cell):
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _parts_of(prompt: Any) -> Iterator[Mapping[str, Any]]:
    for message in prompt if isinstance(prompt, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list):
            yield from (part for part in content if isinstance(part, Mapping))


def _is_empty_place(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image" and part.get("image") is None
