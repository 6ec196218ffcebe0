"""A row's prompt as an agent gets it. With images, a message's content is a list of OpenAI's content parts."""

import io
from collections.abc import Iterator
from typing import Any

from PIL import Image

from rollgrove.data.cells import last_user_index
from rollgrove.data.images.markers import with_image_parts
from rollgrove.episodes.endpoint.images import ACCEPTED_FORMATS
from rollgrove.types import Message, Prompt
from rollgrove.utils.data_uris import to_data_uri, to_png
from rollgrove.utils.images import ImageFile


def prompt_arguments(prompt: Prompt) -> dict[str, Any]:
    """Return the agent's parameters `prompt` and `messages`. Either can be sent to the endpoint as it is."""
    if not prompt.images:
        return {"prompt": prompt.text, "messages": list(prompt.messages)}
    files = (image.file for image in prompt.images)
    messages = [_with_image_urls(message, files) for message in prompt.messages]
    return {"prompt": messages[last_user_index(messages)]["content"], "messages": messages}


def _with_image_urls(message: Message, files: Iterator[ImageFile]) -> Message:
    content = with_image_parts(message)["content"]
    if isinstance(content, str):
        return message
    parts = []
    for part in content:
        parts.append(_image_url_part(next(files)) if part["type"] == "image" else part)
    return message | {"content": parts}


def _image_url_part(file: ImageFile) -> dict[str, Any]:
    data = file.read()
    if Image.open(io.BytesIO(data)).format not in ACCEPTED_FORMATS:
        data = to_png(file.open())
    return {"type": "image_url", "image_url": {"url": to_data_uri(data)}}
