"""Reading the messages of a request. Clients write the same message in many ways, and all of them give one form here.

In that form, `role` is system, user, assistant or tool, and `content` is text. An assistant's message may have
`reasoning_content`, and `tool_calls` whose arguments are a mapping. A tool's message has `tool_call_id` and `name`.
An image is a marker in the text, as images.py describes.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.images import RequestImages, without_named_markers
from rollgrove.episodes.formats.history import call_entry
from rollgrove.types import Message

_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image")
# Some clients keep the model's thinking as a part of the content.
_THINKING_PARTS = ("thinking", "reasoning")


class _CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(BaseModel):
    id: str | None = None
    function: _CalledFunction


class ClientMessage(BaseModel):
    """A message as the client has sent it. Fields that no chat template reads are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


def read_messages(client_messages: Sequence[ClientMessage], images: RequestImages | None = None) -> list[Message]:
    """Return the messages, and add their images to `images`. Without that, only text is accepted."""
    messages: list[Message] = []
    names_by_call_id: dict[str | None, str] = {}
    for index, client_message in enumerate(client_messages):
        role = "system" if client_message.role == "developer" else client_message.role
        content = _read_content(client_message, f"messages[{index}].content", images)
        message: Message = {"role": role, "content": content}
        if role == "tool":
            message["tool_call_id"] = client_message.tool_call_id or ""
            message["name"] = names_by_call_id.get(client_message.tool_call_id) or client_message.name or ""
        elif role == "assistant":
            message |= _assistant_fields(client_message)
            names_by_call_id |= {call.id: call.function.name for call in client_message.tool_calls or ()}

        if messages and _has_calls_of(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def _has_calls_of(earlier: Message, message: Message) -> bool:
    """Return whether the client has split one assistant's turn: `message` has only further calls of `earlier`."""
    return earlier["role"] == "assistant" and "tool_calls" in message and not message["content"]


def _read_content(message: ClientMessage, param: str, images: RequestImages | None) -> str:
    if images is None:
        return _text_of(message.content, param, "Only text is supported.")
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    pieces = []
    for is_image, run in itertools.groupby(parts, key=_is_image):
        if not is_image:
            pieces.append(without_named_markers(_text_of(list(run), param, "Only text and image_url are supported.")))
        elif message.role == "assistant":
            raise ApiError(f"{param} has an image, but the assistant writes only text.", param=param)
        else:
            pieces += [images.add(part, param) for part in run if isinstance(part, dict)]
    return "".join(pieces)


def _is_image(part: str | dict[str, Any]) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_PARTS


def _text_of(content: str | list[str | dict[str, Any]] | None, param: str, advice: str) -> str:
    if not isinstance(content, list):
        return _encodable(content or "")
    texts = []
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        elif part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif part.get("type") not in _THINKING_PARTS:
            raise ApiError(f"{param} has a part of type {part.get('type')!r}. {advice}", param=param)
    return _encodable("\n".join(texts))


def _encodable(text: str) -> str:
    """Replace lone surrogates. JSON can hold them, as in a text that was cut inside an emoji, but a tokenizer can't."""
    return text.encode(errors="replace").decode()


def _assistant_fields(message: ClientMessage) -> Message:
    fields: Message = {}
    reasoning = message.reasoning_content or message.reasoning
    if reasoning and isinstance(reasoning, str):
        fields["reasoning_content"] = _encodable(reasoning)
    if message.tool_calls:
        fields["tool_calls"] = [
            call_entry(call.id or "", call.function.name, _read_arguments(call.function)) for call in message.tool_calls
        ]
    return fields


def _read_arguments(function: _CalledFunction) -> dict[str, Any]:
    arguments: Any = function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"The arguments of a call of {function.name} are not a JSON object.", param="messages")
    return arguments
