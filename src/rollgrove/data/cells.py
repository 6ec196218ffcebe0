"""A row's values as text and as conversations."""

import ast
import json
import math
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rollgrove.data.columns import LABEL_KEYS, Column, find_column, plain_name, value_at
from rollgrove.errors import InputError
from rollgrove.types import Message, Row
from rollgrove.utils.text import did_you_mean, excerpt

_SINGLE_BACKSLASH = re.compile(r"\frac[{\d]|\x08(?:oxed|egin|inom)|\t(?:imes|ext\{|heta)")
_FIELD = re.compile(r"\{\{(\w*)\}\}|\{([^\W\d]\w*)\}")


class BadRow(Exception):
    """The message continues a sentence that begins with the row's place."""


def cell(value: Any) -> Any:
    """A number as the text that a person would write, and a blank as None. Lists and mappings stay."""
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise BadRow("has bytes that are not valid text. Save the file as UTF-8.")
        if garbled := _SINGLE_BACKSLASH.search(value):
            raise BadRow(f"has {garbled[0]!r}, which is LaTeX whose backslash was read as an escape. Write it twice.")
        return value if value.strip() else None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, float | Decimal):
        # A column with one gap or one decimal turns all its integers into floats: 142.0 was 142.
        return re.sub(r"\.0+$", "", f"{Decimal(str(value)):f}") if math.isfinite(value) else None
    return None if isinstance(value, list | tuple | Mapping) and not value else value


def read_prompt(value: Any) -> str | list[Message]:
    if isinstance(value, str) and (opening := re.match(r"""\[\s*\{\s*(["'])(role|content)\1""", value)):
        try:  # a chat in a table's cell, as JSON or as pandas writes it
            value = json.loads(value) if opening[1] == '"' else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow("has a prompt that begins like a list of messages, but is not valid JSON.") from None
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(m, Mapping) and m.get("role") for m in value):
        raise BadRow(f"has the prompt {excerpt(value, 80)}, which is neither text nor messages with role and content.")
    messages = [_message(message) for message in value]
    if messages[-1]["role"] == "assistant":
        raise BadRow("ends its prompt with the assistant's message, which the model should write. Remove that message.")
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise BadRow("has a prompt without a user's message. Add one, or remove the row.")
    return messages


def _message(message: Mapping[str, Any]) -> Message:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadRow(f"has a message whose content is {excerpt(content, 80)}. Only text is supported.")
    cell(content)
    # Parquet gives every message the keys of all others, as None.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def last_user(messages: list[Message]) -> int:
    return max(index for index, message in enumerate(messages) if message["role"] == "user")


def with_question(messages: list[Message], text: str) -> list[Message]:
    index = last_user(messages)
    return [*messages[:index], {**messages[index], "content": text}, *messages[index + 1 :]]


class Template:
    """`{prompt}` and `{column}` are filled in. `{{name}}` gives `{name}`, and all other braces are text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = [match[2] for match in _FIELD.finditer(text) if match[2]]
        if not self.fields:
            raise InputError("data.prompt_template has no {prompt} or {column}, so all prompts would be the same.")

    def fill(self, prompt: str, row: Row, answer: Column | None) -> str:
        def value(match: re.Match[str]) -> str:
            if not (name := match[2]):
                return f"{{{match[1]}}}"
            if name == "prompt":
                return prompt
            literal = f"To keep the braces as text, write {{{{{name}}}}}."
            if not (found := find_column(row, name)):
                hint = did_you_mean(name, map(str, row))
                raise BadRow(f"has no column {name}, which data.prompt_template asks for.{hint} {literal}")
            if found[0] == answer or (answer is None and plain_name(name) in LABEL_KEYS):
                raise BadRow(f"would give its answer away, since data.prompt_template has {{{name}}}. {literal}")
            return str(cell(value_at(row, found[0])) or "")

        return _FIELD.sub(value, self._text)
