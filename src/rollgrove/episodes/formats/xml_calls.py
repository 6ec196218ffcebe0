"""The formats that put each argument between tags: Qwen3.5 and Qwen3-Coder, GLM, DeepSeek V4 and Muse.

They look like XML, but nothing in a value is escaped.
"""

import re
from functools import cached_property
from typing import Any

from rollgrove.episodes.formats.argument_types import typed_argument
from rollgrove.episodes.formats.base import NAME, CallFormat, CallText, ToolParameters, marker
from rollgrove.episodes.formats.literals import TextReader, read_literal
from rollgrove.episodes.tools import ToolCall

_DSML = "\uff5cDSML\uff5c"


class XmlCalls(CallFormat):
    """One or more functions between the markers, each with its name and then its arguments."""

    function_start: re.Pattern[str]
    """It has the group `name`."""
    function_end: str
    argument_tag: str
    """The text that every `argument_start` begins with."""
    argument_start: re.Pattern[str]
    """It has the group `key`, and the group `is_string` if the format states that."""
    argument_end: str
    padding = ""
    """The text on both sides of a value that does not belong to it."""

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        reader = TextReader(self._functions(text))
        calls = []
        while not reader.is_at_end():
            name = reader.match(self.function_start)["name"]
            arguments = {}
            while not reader.accept(self.function_end):
                opening = reader.match(self.argument_start)
                arguments[opening["key"]] = self._value(opening, reader.until(self._value_end), name, tools)
            calls.append(ToolCall(name, arguments))
        return calls

    def _functions(self, text: CallText) -> str:
        return text.body

    @cached_property
    def _value_end(self) -> re.Pattern[str]:
        """A closing tag ends the value only if the call goes on after it. Otherwise it is a part of the value."""
        following = f"{re.escape(self.argument_tag)}|{re.escape(self.function_end)}"
        return re.compile(rf"{re.escape(self.argument_end)}(?=\s*(?:{following}))")

    def _value(self, opening: re.Match[str], text: str, name: str, tools: ToolParameters) -> Any:
        if self.argument_tag in text:
            raise ValueError("an argument is not closed before the next one")
        text = text.removeprefix(self.padding).removesuffix(self.padding)
        is_string = opening.groupdict().get("is_string")
        if is_string is None:
            return typed_argument(text, opening["key"], tools.get(name, {}))
        return text if is_string == "true" else read_literal(text)


class QwenXmlCalls(XmlCalls):
    """The format of Qwen3-Coder, of Qwen3.5 and later, and of Nemotron 3."""

    start = marker("<tool_call>")
    end = marker("</tool_call>")
    example = "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
    function_start = re.compile(r"<function=(?P<name>[^<>\n]+)>")
    function_end = "</function>"
    argument_tag = "<parameter="
    argument_start = re.compile(r"<parameter=(?P<key>[^<>\n]+)>")
    argument_end = "</parameter>"
    padding = "\n"


class GlmCalls(XmlCalls):
    """The format of GLM-4.5 and later, and of Laguna."""

    start = marker("<tool_call>")
    end = marker("</tool_call>")
    example = "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    role_headers = ("<|observation|>", "<|user|>")
    function_start = re.compile(f"(?P<name>{NAME})")
    function_end = "</tool_call>"
    argument_tag = "<arg_key>"
    argument_start = re.compile(r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>")
    argument_end = "</arg_value>"

    def _functions(self, text: CallText) -> str:
        return f"{text.body}{text.end}"  # only the end marker shows that no argument is missing


class DsmlCalls(XmlCalls):
    """The format of DeepSeek V4."""

    start = marker(f"<{_DSML} calls>")
    end = marker(f"</{_DSML} calls>")
    example = (
        f'<{_DSML} calls>\n<{_DSML} invoke name="NAME">\n<{_DSML} parameter name="KEY" string="true">VALUE'
        f"</{_DSML} parameter>\n</{_DSML} invoke>\n</{_DSML} calls>"
    )
    function_start = re.compile(f'<{_DSML} invoke name="(?P<name>[^"]+)">')
    function_end = f"</{_DSML} invoke>"
    argument_tag = f"<{_DSML} parameter"
    argument_start = re.compile(f'{argument_tag} name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">')
    argument_end = f"</{_DSML} parameter>"


class MuseCalls(XmlCalls):
    """Each call is a message, which is addressed to the tool."""

    start = re.compile(r" ?to=(?!self<|user<|commentary<)[^\s<]{1,200}<\|message\|>")
    end = marker("</atem:function_calls>")
    example = (
        'to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n<atem:parameter name="KEY">VALUE'
        "</atem:parameter>\n</atem:invoke>\n</atem:function_calls>"
    )
    separator = re.compile(r"<\|eom\|>|<\|start\|>assistant| ?to=commentary<\|message\|>")
    function_start = re.compile(r'<atem:invoke name="(?P<name>[^"]+)">')
    function_end = "</atem:invoke>"
    argument_tag = "<atem:parameter"
    argument_start = re.compile(r'<atem:parameter name="(?P<key>[^"]+)">')
    argument_end = "</atem:parameter>"

    def _functions(self, text: CallText) -> str:
        return text.body.lstrip().removeprefix("<atem:function_calls>")
