"""A parser for the part of Hydra's command line that launch scripts use.

Hydra itself can't be a dependency: it pins a version of the ANTLR parser that conflicts with math-verify's.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

DELETE = object()
"""The value of the override `~key`, which removes the key."""

_CONFIG_NAME_FLAGS = ("--config-name", "-cn")
_CONFIG_PATH_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")
_OVERRIDE = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[\w$][\w$./@-]*)(?:=(?P<value>.*))?", re.DOTALL)
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_INTEGER = r"(?:0|[1-9](?:_?\d)*)"
_FLOAT = rf"[-+]?(?:(?:{_INTEGER}\.?|{_INTEGER}?\.\d(?:_?\d)*)(?:e[-+]?\d+)?|inf|nan)"
_KEYWORDS = {"null": None, "true": True, "false": False}
# Longer runs of digits are read as floats, since int() raises an error on very long text.
_INTEGER_LENGTH_LIMIT = 100


@dataclass
class HydraArguments:
    """A parsed Hydra command line."""

    config_name: str | None = None
    config_path: str | None = None
    overrides: list[tuple[str, Any]] = field(default_factory=list)
    """The pairs of dotted key and value, in the order of the command line."""
    errors: list[str] = field(default_factory=list)
    """One message for each argument that could not be parsed."""


def parse_hydra_arguments(arguments: Sequence[str]) -> HydraArguments:
    """Parse a command line. Errors are collected, not raised, so that the user sees all of them at once."""
    parsed = HydraArguments()
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag in _CONFIG_NAME_FLAGS:
            parsed.config_name = value if equals else next(remaining, None)
        elif flag in _CONFIG_PATH_FLAGS:
            parsed.config_path = value if equals else next(remaining, None)
        elif argument.strip():
            try:
                parsed.overrides.append(_parse_override(argument.strip()))
            except InputError as error:
                # The errors in this module have no subject, because the argument is put in front of them here.
                parsed.errors.append(f"{excerpt(argument)} {error}")
    return parsed


def _parse_override(argument: str) -> tuple[str, Any]:
    """Return the key and the value of `key=value`, `+key=value`, `++key=value` or `~key`."""
    match = _OVERRIDE.fullmatch(argument)
    if match and match["prefix"] == "~":
        return match["key"], DELETE
    if not match or match["value"] is None:
        raise InputError("is neither key=value nor one of Hydra's flags --config-name, --config-path and --config-dir.")

    try:
        value, rest = _parse_value(match["value"], terminators=",")
    except RecursionError:
        raise InputError("is nested too deeply.") from None
    if rest.startswith(","):
        raise InputError("has a comma, which asks Hydra for a sweep. Write a list in brackets, or quote the text.")
    if rest:
        raise InputError(f"has {excerpt(rest, 40)} after its value. Quote the whole value.")
    return match["key"], value


def _parse_value(text: str, terminators: str) -> tuple[Any, str]:
    """Return the value at the start of `text`, and the text after it. An unquoted value ends at any terminator."""
    text = text.lstrip()
    if text.startswith("["):
        return _parse_container(text[1:].lstrip(), closing_bracket="]")
    if text.startswith("{"):
        return _parse_container(text[1:].lstrip(), closing_bracket="}")
    if text.startswith(("'", '"')):
        return _parse_quoted(text)

    depth = 0  # the number of open interpolations, `${...}`, inside which a terminator does not count
    position = 0
    while position < len(text) and (depth or text[position] not in terminators):
        if text.startswith("${", position):
            depth += 1
        elif depth and text[position] == "}":
            depth -= 1
        position += 2 if text[position] == "\\" else 1
    return _parse_scalar(text[:position].strip()), text[position:]


def _parse_quoted(text: str) -> tuple[str, str]:
    """Return the quoted string at the start of `text`, and the text after it."""
    match = _QUOTED.match(text)
    if not match:
        raise InputError("has a quote that is never closed.")
    quote, content = match.groups()
    # Backslashes are halved only before a quote, so LaTeX and \n stay as they are.
    content = re.sub(rf"(\\+)(?={quote}|\Z)", lambda backslashes: "\\" * (len(backslashes[1]) // 2), content)
    return content, text[match.end() :].lstrip()


def _parse_container(text: str, closing_bracket: str) -> tuple[Any, str]:
    """Return a list or a dict, and the text after it. `text` starts after the opening bracket."""
    is_dict = closing_bracket == "}"
    items = []
    while not text.startswith(closing_bracket):
        key = ""
        if is_dict:
            key, colon, text = text.partition(":")
            if not colon:
                raise InputError("has a mapping that is not written as {key:value}.")
        value, text = _parse_value(text, terminators=f",{closing_bracket}")
        items.append((key.strip().strip("'\""), value))
        if not text.startswith((",", closing_bracket)):
            raise InputError(f"lacks a closing {closing_bracket}. If it has spaces, quote it for the shell.")
        text = text.removeprefix(",").lstrip()

    rest = text[1:].lstrip()
    if is_dict:
        return dict(items), rest
    return [value for _, value in items], rest


def _parse_scalar(text: str) -> Any:
    """Return unquoted text as None, a bool, an int, a float, or a string without its escaping backslashes."""
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if re.fullmatch(rf"[-+]?{_INTEGER}", text) and len(text) < _INTEGER_LENGTH_LIMIT:
        return int(text)
    if re.fullmatch(_FLOAT, text, re.IGNORECASE):
        return float(text)
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)
