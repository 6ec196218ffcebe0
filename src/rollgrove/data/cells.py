"""Interpreting the values of a row: as text, as chat messages, and in `data.prompt_template`."""

import ast
import contextlib
import json
import math
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rollgrove.data.columns import LABEL_KEYS, Column, find_column, normalize_name, value_at
from rollgrove.errors import InputError
from rollgrove.types import Message, Row
from rollgrove.utils.text import did_you_mean, excerpt

# LaTeX commands whose backslash was read as an escape: `\f` in \frac, `\b` in \boxed, `\t` in \times.
_GARBLED_LATEX = re.compile(r"\frac[{\d]|\x08(?:oxed|egin|inom)|\t(?:imes|ext\{|heta)")
# Group 1 is the name in an escaped `{{name}}`, and group 2 the name in a `{name}` placeholder.
_PLACEHOLDER = re.compile(r"\{\{(\w*)\}\}|\{([^\W\d]\w*)\}")
# The start of a list of messages that is stored as text. Group 1 is the quote character.
_SERIALIZED_CHAT = re.compile(r"""\[\s*\{\s*(["'])(role|content)\1""")
# Parsing a Python literal takes about 100 bytes of memory per character.
_MAX_LITERAL_CHARACTERS = 1_000_000

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which a message can have the assistant's thinking."""
IMAGE_MARKER = "<image>"
"""The place of an image in a message's text."""
IMAGE_PART_TYPES = ("image", "image_url", "input_image")


class BadRow(Exception):
    """An error in one row. The message has no subject ("has no ..."): the caller puts the row's location before it."""


def normalize_cell(value: Any) -> Any:
    """Return a number as text, and a blank value as None. Non-empty text, lists and mappings are unchanged."""
    if isinstance(value, str):
        _check_text(value)
        return value if value.strip() else None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return None
        # One missing or decimal value turns all integers of a column into floats, so read 142.0 as 142.
        return re.sub(r"\.0+$", "", f"{Decimal(str(value)):f}")
    if isinstance(value, list | tuple | Mapping) and not value:
        return None
    return value


def check_encoding(text: str) -> None:
    """Raise BadRow if the text has bytes that its file's encoding could not decode."""
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadRow("has bytes that are not valid text. Save the file as UTF-8, or set data.encoding.")


def _check_text(text: str) -> None:
    """Raise BadRow if the text was damaged by a wrong encoding or by unescaped backslashes."""
    check_encoding(text)
    garbled = _GARBLED_LATEX.search(text)
    if garbled:
        raise BadRow(f"has {garbled[0]!r}, which is LaTeX whose backslash was read as an escape. Double the backslash.")


def read_prompt(value: Any) -> str | list[Message]:
    """Return the value of a prompt column as text or as validated chat messages."""
    messages = read_text_or_messages(value)
    if isinstance(messages, str):
        return messages
    if messages[-1]["role"] == "assistant" and read_structure(messages[-1].get("tool_calls")):
        raise BadRow(
            "ends its prompt with the assistant's tool call, which the model can't continue. Add the tool's result, or "
            "remove the call."
        )
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise BadRow("has a prompt without a user's message. Add one, or remove the row.")
    return messages


def read_text_or_messages(value: Any) -> str | list[Message]:
    """Return the value of a prompt column as text or as chat messages, whatever their order is."""
    if isinstance(value, str):
        chat_start = _SERIALIZED_CHAT.match(value)
        if not chat_start:
            return value
        # A CSV cell can hold messages as JSON, or as the Python literal that pandas writes.
        try:
            value = json.loads(value) if chat_start[1] == '"' else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow("has a prompt that begins like a list of messages, but is not valid JSON.") from None

    if not is_chat(value):
        raise BadRow(f"has the prompt {excerpt(value, 80)}, which is neither text nor messages with role and content.")
    return [read_message(message) for message in value]


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) and item.get("role") for item in value)


def read_message(message: Mapping[str, Any]) -> Message:
    """Return the message with its content as one string."""
    content = message.get("content")
    if not isinstance(content, str):
        content = read_structure(content)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif message["role"] == "tool" and _is_json_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and any(read_structure(message.get(key)) for key in ("tool_calls", *REASONING_KEYS)):
        content = ""
    if not isinstance(content, str):
        raise BadRow(_describe_unusable_content(content))
    _check_text(content)
    # Parquet gives every message the keys of all the other messages, with the value None.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PART_TYPES


def _describe_unusable_content(content: Any) -> str:
    parts = content if isinstance(content, list) else []
    kinds = [str(part.get("type")) for part in parts if isinstance(part, Mapping)]
    for kind in kinds:
        if "video" in kind or "audio" in kind:
            return f"has a content part of the type {excerpt(kind, 40)}. Only text and images are supported."
    if set(kinds).intersection(IMAGE_PART_TYPES):
        return (
            "has an image in a message. Only text is supported here. Images need a vision-language model, must come "
            "from the data, and are turned off by data.image_column=false."
        )
    if parts:
        part = next(part for part in parts if not _is_text_part(part))
        return f"has the content part {excerpt(part, 80)}, which has no text. Only text and images are supported."
    return f"has a message whose content is {excerpt(content, 80)}. Only text is supported."


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _is_json_result(content: Any) -> bool:
    """Return whether a tool's result is data, and not text or a list of content parts."""
    if isinstance(content, list):
        return not any(isinstance(item, dict) and item.get("type") in ("text", *IMAGE_PART_TYPES) for item in content)
    return isinstance(content, dict | int | float)


def read_structure(value: Any) -> Any:
    """Return a copy of a nested value as lists and dicts, however a file stored it. Other values are unchanged.

    A CSV cell has it as JSON or as a Python literal, and pandas has arrays in place of lists. Parquet gives a mapping
    the keys of all other mappings in its column, with the value None, so such keys are removed.
    """
    if not isinstance(value, str):
        return _without_missing_fields(value)
    if value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(value) <= _MAX_LITERAL_CHARACTERS:
                return _without_missing_fields(ast.literal_eval(value.strip()))
    return value


def _without_missing_fields(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_missing_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_missing_fields(item) for item in value]
    return value


def contains_ignoring_spaces(text: str, part: str) -> bool:
    """Return whether `part` is in `text`, apart from whitespace, which templates and tokenizers may change."""
    return part in text or "".join(part.split()) in "".join(text.split())


def last_user_index(messages: list[Message]) -> int:
    return max(index for index, message in enumerate(messages) if message["role"] == "user")


def replace_last_user_message(messages: list[Message], text: str) -> list[Message]:
    """Return a copy of `messages` in which the last user message has the content `text`."""
    index = last_user_index(messages)
    return [*messages[:index], {**messages[index], "content": text}, *messages[index + 1 :]]


class PromptTemplate:
    """The template in `data.prompt_template`.

    `{prompt}` and `{column}` are filled in. `{{name}}` gives the text `{name}`, and all other braces are plain text.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [match[2] for match in _PLACEHOLDER.finditer(text) if match[2]]
        if not self.fields and IMAGE_MARKER not in text:
            raise InputError("data.prompt_template has no {prompt} or {column}, so all prompts would be the same.")

    def fill(self, prompt: str, row: Row, answer_column: Column | None) -> str:
        """Return the filled-in template. Raise BadRow if a placeholder is unknown or would leak the answer."""

        def replacement(match: re.Match[str]) -> str:
            escaped_name, name = match.groups()
            if not name:
                return f"{{{escaped_name}}}"
            if name == "prompt":
                return prompt

            escape_hint = f"To keep the braces as text, write {{{{{name}}}}}."
            columns = find_column(row, name)
            if not columns:
                hint = did_you_mean(name, map(str, row))
                raise BadRow(f"has no column {name}, which data.prompt_template asks for.{hint} {escape_hint}")
            if columns[0] == answer_column or (answer_column is None and normalize_name(name) in LABEL_KEYS):
                raise BadRow(f"would give its answer away, since data.prompt_template has {{{name}}}. {escape_hint}")
            return str(normalize_cell(value_at(row, columns[0])) or "")

        return _PLACEHOLDER.sub(replacement, self._text)
