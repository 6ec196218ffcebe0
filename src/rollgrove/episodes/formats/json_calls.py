"""The formats whose arguments are a JSON object: Hermes and Llama, Mistral, gpt-oss and Inkling."""

import json
import re
from collections.abc import Collection
from typing import Any

from rollgrove.episodes.formats.base import NAME, CallFormat, CallText, ToolParameters, marker
from rollgrove.episodes.tools import ToolCall

# The "name" of a JSON object. This matches even if the rest of the JSON is malformed.
_JSON_NAME = re.compile(r'\{[^{]*?"name"\s*:\s*"([^"]*)"')
_MISTRAL_HEADER = re.compile(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class JsonCalls(CallFormat):
    """JSON in `<tool_call>` tags (Hermes, Qwen2.5, Qwen3), or a turn that is nothing but JSON (Llama 3)."""

    start = marker("<tool_call>")
    end = marker("</tool_call>")
    example = '{"name": ..., "arguments": {...}}'

    @property
    def problem(self) -> str:
        return f"a tool call is JSON of the form {self.example}"

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        return [call_from_json(json.loads(text.body))]

    def parse_bare(self, text: str, tool_names: Collection[str]) -> list[ToolCall]:
        """Return the call of a turn without tags. The names tell a malformed call from an answer that is JSON."""
        (call,) = self.parse(CallText("", text, ""), {})
        name_match = _JSON_NAME.match(text)
        if call.arguments is not None or (name_match and name_match[1] in tool_names):
            return [call]
        return []


JSON_CALLS = JsonCalls()


class MistralCalls(CallFormat):
    """Each call follows `[TOOL_CALLS]`, and lasts until the next one."""

    start = marker("[TOOL_CALLS]")
    end = re.compile(r"(?=\[TOOL_CALLS\])")
    example = '[TOOL_CALLS]NAME[ARGS]{"KEY": VALUE}'
    other_markers = "[CALL_ID]"

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        header = _MISTRAL_HEADER.match(text.body)
        if header is None:
            raise ValueError("the call has no name")
        return [ToolCall(header[1], _json_object(text.body[header.end() :]))]


class MistralListCalls(MistralCalls):
    """The format of Mistral 7B v0.3 and Mistral NeMo: all calls are in one JSON list."""

    example = '[TOOL_CALLS][{"name": NAME, "arguments": {"KEY": VALUE}}]'

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        entries = json.loads(text.body)
        if not isinstance(entries, list):
            raise ValueError("the calls are not a list")
        return [call_from_json(entry) for entry in entries]


class HarmonyCalls(CallFormat):
    """The format of gpt-oss. Its template names the tool before the channel, and the model often names it after."""

    start = re.compile(r" to=[^\s<]{1,200} ?<\|channel\|>|<\|channel\|>\w{1,20} to=")
    end = re.compile(r"<\|call\|>|<\|end\|>")
    example = '<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"KEY": VALUE}<|call|>'
    separator = re.compile(r"<\|end\|>|<\|start\|>assistant")

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        header, _, arguments = f"{text.start}{text.body}".partition("<|message|>")
        recipient = _RECIPIENT.search(header)
        if recipient is None:
            raise ValueError("the call has no name")
        return [ToolCall(recipient[1], _json_object(arguments))]


class InklingCalls(CallFormat):
    """Each call is a message, whose header has the tool's name too."""

    start = re.compile(r"(?:(?<![\w.-])[\w.-]{1,200})?<\|content_invoke_tool_json\|>")
    end = marker("<|end_message|>")
    example = 'NAME<|content_invoke_tool_json|>{"name": NAME, "args": {"KEY": VALUE}}<|end_message|>'
    separator = re.compile(r"<\|end_message\|>|<\|message_model\|>")

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        call = _json_object(text.body)
        return [call_from_json({"name": call.get("name"), "arguments": call.get("args")})]


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("the JSON is not an object")
    return value


def call_from_json(entry: Any) -> ToolCall:
    """Return the call for an object with a name and arguments. Raise `ValueError` for anything else."""
    if not (isinstance(entry, dict) and isinstance(entry.get("name"), str)):
        raise ValueError("the call has no name")
    arguments = entry.get("arguments", entry.get("parameters"))
    if isinstance(arguments, str):  # OpenAI's format has the arguments as a string of JSON
        arguments = json.loads(arguments)
    return ToolCall(entry["name"], arguments)
