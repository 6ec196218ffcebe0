"""The formats that look like a function call in a programming language: Gemma 4, LFM2 and OLMo 3."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rollgrove.episodes.formats.argument_types import properties_of
from rollgrove.episodes.formats.base import NAME, CallFormat, CallText, ToolParameters, marker
from rollgrove.episodes.formats.literals import TextReader
from rollgrove.episodes.tools import ToolCall

_GEMMA_HEADER = re.compile(rf"call:({NAME})\s*(?=\{{)")
_FUNCTION = re.compile(rf"({NAME})\(")
_KEYWORD = re.compile(rf"({NAME})\s*=")

_ReadArgument = Callable[[TextReader, str], Any]
"""A function that reads the next argument of the tool with the given name."""


class GemmaCalls(CallFormat):
    """The format of Gemma 4."""

    start = marker("<|tool_call>")
    end = marker("<tool_call|>")
    example = '<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:123}<tool_call|>'
    role_headers = ("<|tool_response>",)

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        reader = TextReader(text.body)
        call = ToolCall(reader.match(_GEMMA_HEADER)[1], reader.value())
        reader.expect_end()
        return [call]


class OlmoCalls(CallFormat):
    """The format of OLMo 3: Python calls, one on each line."""

    start = marker("<function_calls>")
    end = marker("</function_calls>")
    example = '<function_calls>NAME(KEY="TEXT", KEY=123)</function_calls>'

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        reader = TextReader(text.body)
        calls = []
        while not reader.is_at_end():
            calls.append(_read_python_call(reader, _read_value))
        return calls


class LfmCalls(CallFormat):
    """The format of LFM2: a list of Python calls."""

    start = marker("<|tool_call_start|>")
    end = marker("<|tool_call_end|>")
    example = "<|tool_call_start|>[NAME(KEY='TEXT', KEY=123)]<|tool_call_end|>"

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        return _read_call_list(text.body, _read_value)

    def write(self, calls: Sequence[ToolCall]) -> str:
        texts = []
        for call in calls:
            arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
            texts.append(f"{call.name}({arguments})")
        return f"<|tool_call_start|>[{', '.join(texts)}]<|tool_call_end|>"


class UnescapedLfmCalls(LfmCalls):
    """The format of those templates of LFM2.5 that put quotes around a string and escape nothing in it."""

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        try:
            return _read_call_list(text.body, lambda reader, name: _read_unescaped(reader, ""))
        except ValueError:  # a string has quotes in it
            return _read_call_list(text.body, lambda reader, name: _read_unescaped(reader, _after_value(name, tools)))


def _read_call_list(text: str, read_argument: _ReadArgument) -> list[ToolCall]:
    reader = TextReader(text)
    reader.expect("[")
    calls = [_read_python_call(reader, read_argument) for _ in reader.items("]")]
    reader.expect_end()
    return calls


def _read_python_call(reader: TextReader, read_argument: _ReadArgument) -> ToolCall:
    name = reader.match(_FUNCTION)[1]
    arguments = {}
    for _ in reader.items(")"):
        key = reader.match(_KEYWORD)[1]
        arguments[key] = read_argument(reader, name)
    return ToolCall(name, arguments)


def _read_value(reader: TextReader, name: str) -> Any:
    return reader.value()


def _read_unescaped(reader: TextReader, following: str) -> Any:
    """Read a value. A string ends at the first quote that the pattern `following` comes after."""
    for quote in "'\"":
        if reader.accept(quote):
            return reader.until(re.compile(f"{quote}(?={following})"))
    return reader.value()


def _after_value(name: str, tools: ToolParameters) -> str:
    """Return the pattern of what can follow an argument: another parameter of the tool, another call, or the end."""
    keys = "|".join(map(re.escape, properties_of(tools.get(name, {})))) or r"\w+"
    names = "|".join(map(re.escape, tools))
    return rf", ?(?:{keys})=|\), ?(?:{names})\(|\)\]\s*\Z"
