"""Recognizing a message that the client sends again, after the changes that clients make without meaning anything.

They strip whitespace, drop or move the thinking, write the JSON of arguments differently, and renew the ids of calls.
"""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from rollgrove.episodes.endpoint.replies import Reply
from rollgrove.types import Message
from rollgrove.utils.thinking import response_of


def tools_key(tools: Sequence[dict[str, Any]]) -> str:
    """Return a text that is equal for equal tools, in any order."""
    return "".join(sorted(json.dumps(tool, sort_keys=True) for tool in tools))


def is_same_message(earlier: Message, message: Message) -> bool:
    """Return whether the client repeats a message that it has written itself."""
    if earlier["role"] != message["role"] or earlier["content"].strip() != message["content"].strip():
        return False
    return _calls_of(earlier.get("tool_calls", ())) == _calls_of(message.get("tool_calls", ()))


def is_echo(reply: Reply, stop: Sequence[str], message: Message) -> bool:
    """Return whether `message` is the model's `reply`, which it has sampled with the stop strings `stop`."""
    if message["role"] != "assistant" or _calls_of(reply.tool_calls) != _calls_of(message.get("tool_calls", ())):
        return False
    content = message["content"]
    if content == reply.content or (reply.tool_calls and not content.strip()):  # Many clients keep only the calls.
        return True
    # A client may put the stop string back at the end, or the thinking at the beginning.
    known_forms = {_without_spacing(reply.content + ending) for ending in ("", *stop)}
    return _without_spacing(content) in known_forms or _without_spacing(response_of(content)) in known_forms


def likeness(reply: Reply, message: Message) -> int:
    """Return how many details show that an echo is of this reply, and not of another one with the same text."""
    same_ids = [call["id"] for call in reply.tool_calls] == [call["id"] for call in message.get("tool_calls", ())]
    same_reasoning = reply.reasoning == message.get("reasoning_content", "")
    return sum((same_ids, same_reasoning, reply.content == message["content"]))


def is_empty(reply: Reply) -> bool:
    """Return whether the reply has nothing for the client to keep. Some then leave it out of their history."""
    return not reply.content.strip() and not reply.tool_calls


def _without_spacing(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())


def _calls_of(tool_calls: Sequence[Message]) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the arguments of each call. A client may add the arguments that were left out, as nulls."""
    functions = [call["function"] for call in tool_calls]
    return [
        (function["name"], {name: value for name, value in function["arguments"].items() if value is not None})
        for function in functions
    ]
