"""Hydra's command line, as far as launch scripts use it. Hydra itself pins a parser that math-verify can't share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

DELETE = object()
"""The value of `~key`."""

_FLAGS = {"--config-name": "name", "-cn": "name", "--config-path": "folder", "-cp": "folder"}
_FLAGS |= {"--config-dir": "folder", "-cd": "folder"}
_OVERRIDE = re.compile(r"(~|\+{0,2})([\w$][\w$./@-]*)(?:=(.*))?", re.DOTALL)
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_INTEGER = r"(?:0|[1-9](?:_?\d)*)"
_FLOAT = rf"[-+]?(?:(?:{_INTEGER}\.?|{_INTEGER}?\.\d(?:_?\d)*)(?:e[-+]?\d+)?|inf|nan)"


@dataclass
class CommandLine:
    name: str | None = None
    folder: str | None = None
    changes: list[tuple[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_command_line(arguments: Sequence[str]) -> CommandLine:
    line, rest = CommandLine(), iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in _FLAGS:
            setattr(line, _FLAGS[flag], value if equals else next(rest, None))
        elif argument.strip():
            try:
                line.changes.append(_override(argument.strip()))
            except InputError as error:
                line.problems.append(f"{excerpt(argument)} {error}")
    return line


def _override(argument: str) -> tuple[str, Any]:
    match = _OVERRIDE.fullmatch(argument)
    if match and match[1] == "~":
        return match[2], DELETE
    if not match or match[3] is None:
        raise InputError("is neither key=value nor one of Hydra's flags --config-name, --config-path and --config-dir.")
    try:
        value, rest = _value(match[3], ",")
    except RecursionError:
        raise InputError("is nested too deeply.") from None
    if rest.startswith(","):
        raise InputError("has a comma, which asks Hydra for a sweep. Write a list in brackets, or quote the text.")
    if rest:
        raise InputError(f"has {excerpt(rest, 40)} after its value. Quote the whole value.")
    return match[2], value


def _value(text: str, ends: str) -> tuple[Any, str]:
    """The value that `text` begins with, and what follows it."""
    text = text.lstrip()
    if text.startswith(("[", "{")):
        return _container(text[1:].lstrip(), "]" if text[0] == "[" else "}")
    if text.startswith(("'", '"')):
        if not (quoted := _QUOTED.match(text)):
            raise InputError("has a quote that is never closed.")
        # Backslashes are halved only before a quote, so LaTeX and \n stay as they are.
        inner = re.sub(rf"(\\+)(?={quoted[1]}|\Z)", lambda run: run[1][: len(run[1]) // 2], quoted[2])
        return inner, text[quoted.end() :].lstrip()
    depth = at = 0
    while at < len(text) and (depth or text[at] not in ends):
        depth += text.startswith("${", at) - (depth > 0 and text[at] == "}")
        at += 1 + (text[at] == "\\")
    return _scalar(text[:at].strip()), text[at:]


def _container(text: str, closer: str) -> tuple[Any, str]:
    items = []
    while not text.startswith(closer):
        key = ""
        if closer == "}":
            key, colon, text = text.partition(":")
            if not colon:
                raise InputError("has a mapping that is not written as {key:value}.")
        value, text = _value(text, f",{closer}")
        items.append((key.strip().strip("'\""), value))
        if not text.startswith((",", closer)):
            raise InputError(f"lacks a closing {closer}. If it has spaces, the shell needs it quoted.")
        text = text.removeprefix(",").lstrip()
    return dict(items) if closer == "}" else [value for _, value in items], text[1:].lstrip()


def _scalar(text: str) -> Any:
    if text.lower() in (words := {"null": None, "true": True, "false": False}):
        return words[text.lower()]
    if re.fullmatch(rf"[-+]?{_INTEGER}", text) and len(text) < 100:
        return int(text)
    if re.fullmatch(_FLOAT, text, re.IGNORECASE):
        return float(text)
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)
