"""Rewrite the messages of an OpenAI conversation, so that a chat template can write all of them."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrove.data.cells import REASONING_KEYS, BadRow
from rollgrove.data.rendering import PromptRenderer, results_in_words
from rollgrove.episodes.formats.base import CallFormat
from rollgrove.episodes.tools import ToolCall
from rollgrove.types import Message

# Mistral's templates accept only ids of this form, and other templates accept any.
CALL_ID_LENGTH = 9
_ID = re.compile(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")


@dataclass(frozen=True)
class ToolSupport:
    """How much of a conversation with tools a chat template writes by itself."""

    call_format: CallFormat
    writes_results: bool = False
    writes_calls: bool = False
    writes_parallel_calls: bool = False


def render_history(renderer: PromptRenderer, support: ToolSupport | None, messages: Sequence[Message]) -> str:
    """Return the text of a conversation, with the generation prompt. `support` is needed only if it `uses_tools`."""
    fitted = fit_tool_messages(messages, support) if support else list(messages)
    try:
        return renderer.text([_with_reasoning_keys(message) for message in fitted])
    except BadRow:
        # gpt-oss has room for only one text before a call.
        if not any(map(_has_two_texts_before_call, fitted)):
            raise
    for index, message in enumerate(fitted):
        if _has_two_texts_before_call(message):
            fitted[index] = message | {"reasoning_content": ""}
    return renderer.text([_with_reasoning_keys(message) for message in fitted])


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def call_entry(call_id: str, name: str, arguments: object) -> Message:
    """Return an entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def fit_tool_messages(messages: Sequence[Message], support: ToolSupport) -> list[Message]:
    """Return the messages with their calls and results in a form that the template writes."""
    fitted = list(messages)
    if not support.writes_calls:
        fitted = [_with_calls_in_content(message, support.call_format) for message in fitted]
    if not support.writes_results:
        return _with_results_in_words(fitted)
    fitted = [_with_short_ids(message) for message in fitted]
    if not support.writes_parallel_calls:
        fitted = _one_call_per_message(fitted)
    return [_with_calls_as_json(message) for message in fitted]


def _with_calls_in_content(message: Message, call_format: CallFormat) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [ToolCall(entry["function"]["name"], entry["function"]["arguments"]) for entry in message["tool_calls"]]
    content = "\n".join(filter(None, [message["content"], call_format.write(calls)]))
    return message | {"content": content, "tool_calls": []}


def _with_results_in_words(messages: list[Message]) -> list[Message]:
    """Make the results user messages. One that a user's message follows joins it, since roles often must alternate."""
    fitted = []
    for is_input, group in itertools.groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        consecutive = list(group)
        if is_input and uses_tools(consecutive):
            texts = [message["content"] for message in results_in_words(consecutive)]
            consecutive = [{"role": "user", "content": "\n\n".join(texts)}]
        fitted += consecutive
    return fitted


def _with_short_ids(message: Message) -> Message:
    if message.get("tool_calls"):
        return message | {"tool_calls": [entry | {"id": _short_id(entry.get("id"))} for entry in message["tool_calls"]]}
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short_id(message["tool_call_id"])}
    return message


def _short_id(call_id: object) -> str:
    text = str(call_id)
    if _ID.fullmatch(text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


def _one_call_per_message(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, which its result follows."""
    fitted: list[Message] = []
    unanswered: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [turn["tool_calls"][0]["id"] for turn in unanswered]
            call_id = message.get("tool_call_id")
            fitted.append(unanswered.pop(ids.index(call_id) if call_id in ids else 0))
        elif message["role"] != "tool":
            fitted += unanswered
            unanswered = []

        first, *others = message.get("tool_calls") or [None]
        if others:
            unanswered = [message | {"tool_calls": [first]}]
            unanswered += [{"role": "assistant", "content": "", "tool_calls": [entry]} for entry in others]
        else:
            fitted.append(message)
    return fitted + unanswered


def _with_calls_as_json(message: Message) -> Message:
    """The renderer takes a None in nested data for a gap in a table, and removes it. In JSON text, it stays."""
    if not message.get("tool_calls"):
        return message
    return message | {"tool_calls": json.dumps(message["tool_calls"])}


def _with_reasoning_keys(message: Message) -> Message:
    """Return a message with its reasoning under each key that a template may read."""
    if "reasoning_content" not in message:
        return message
    if message["reasoning_content"]:
        return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _has_two_texts_before_call(message: Message) -> bool:
    return all(message.get(key) for key in ("tool_calls", "content", "reasoning_content"))
