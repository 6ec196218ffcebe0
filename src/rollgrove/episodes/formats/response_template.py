"""The format that a tokenizer describes in its `response_template`, read by the response parsing of transformers."""

import re
from collections.abc import Mapping
from typing import Any, Self

import regex
from transformers import PreTrainedTokenizerBase

from rollgrove.data.rendering import function_of
from rollgrove.episodes.formats.base import CallFormat, CallText, ToolParameters, unescaped
from rollgrove.episodes.formats.json_calls import call_from_json
from rollgrove.episodes.tools import ToolCall

_END_OF_TEXT = r"\Z"


class ResponseTemplateCalls(CallFormat):
    """Calls between the markers of the template's field `tool_calls`.

    transformers gets one call at a time. So a malformed call spoils no other, and thinking and streaming work as in
    the other formats.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Mapping[str, Any], example: str) -> None:
        field = template["fields"]["tool_calls"]
        self._tokenizer = tokenizer
        self._template = {**template, "fields": {"tool_calls": field}}
        self.start = _delimiter(field, "open")
        self.end = _delimiter(field, "close")
        self.example = example
        self.other_markers = unescaped(unescaped(repr(field)))  # `repr` doubles the backslashes of a pattern
        self.separator = _content_markers(template["fields"].get("content", {}))

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, example: str) -> Self | None:
        """Return the tokenizer's format, or None if it describes no marker that opens a call."""
        template = getattr(tokenizer, "response_template", None)
        try:
            call_format = cls(tokenizer, template or {}, example)
        except (KeyError, TypeError, AttributeError, regex.error):
            return None
        return None if call_format.start.match("") else call_format

    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        schemas: Any = [{"name": name, "parameters": parameters} for name, parameters in tools.items()]
        try:
            message: Any = self._tokenizer.parse_response("".join(text), self._template, prefix="", tools=schemas)
            return [call_from_json(function_of(entry)) for entry in _flatten(message["tool_calls"])]
        except (LookupError, TypeError, AttributeError) as error:  # the result has whatever shape the model gave it
            raise ValueError("the text does not fit the response template") from error


def _delimiter(field: Mapping[str, Any], key: str) -> re.Pattern[str]:
    """Return a field's opening or closing marker. The template has it as a text, a list of texts or a pattern."""
    literals = sorted(_flatten(field.get(key) or []), key=len, reverse=True)
    source = field.get(f"{key}_pattern") or "|".join(map(re.escape, literals)) or _END_OF_TEXT
    pattern: re.Pattern[str] = regex.compile(source, regex.DOTALL)  # the dialect that transformers uses
    return pattern


def _content_markers(field: Mapping[str, Any]) -> re.Pattern[str] | None:
    """Return the markers around the content, if the format has any. Otherwise the content is all that is not marked."""
    opening = _delimiter(field, "open")
    if opening.match(""):
        return None
    sources = [pattern.pattern for pattern in (opening, _delimiter(field, "close")) if not pattern.match("")]
    markers: re.Pattern[str] = regex.compile("|".join(sources), regex.DOTALL)
    return markers


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [item for part in value for item in _flatten(part)]
    return [value]
