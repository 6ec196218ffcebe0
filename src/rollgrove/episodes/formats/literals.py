"""Read values that are written like JSON or like Python literals. Nothing is compiled or executed."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

GEMMA_QUOTE = '<|"|>'

_SPACES = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_QUOTED = re.compile(r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """, re.DOTALL | re.VERBOSE)
_GEMMA_QUOTE = re.compile(re.escape(GEMMA_QUOTE))
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[0-9a-fA-F]{6}|.)", re.DOTALL)
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class TextReader:
    """A position in a text that only moves forward. Its methods raise `ValueError` if the text is not as expected."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def is_next(self, expected: str | tuple[str, ...]) -> bool:
        self._skip_spaces()
        return self._text.startswith(expected, self._position)

    def is_at_end(self) -> bool:
        self._skip_spaces()
        return self._position == len(self._text)

    def accept(self, expected: str) -> bool:
        """Move past `expected` if it comes next, and return whether it did."""
        if not self.is_next(expected):
            return False
        self._position += len(expected)
        return True

    def expect(self, expected: str) -> None:
        if not self.accept(expected):
            raise ValueError(f"{expected} is missing")

    def expect_end(self) -> None:
        if not self.is_at_end():
            raise ValueError("there is text after the end")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Move past the match of `pattern`, which must come next."""
        self._skip_spaces()
        return self._move_past(pattern.match(self._text, self._position))

    def until(self, pattern: re.Pattern[str]) -> str:
        """Move past the next match of `pattern`, and return the text before it with all of its spaces."""
        start = self._position
        return self._text[start : self._move_past(pattern.search(self._text, start)).start()]

    def items(self, closing: str) -> Iterator[None]:
        """Stop before each item of a list with commas, for the caller to read it. Then move past `closing`."""
        while not self.accept(closing):
            yield
            if not self.accept(","):
                self.expect(closing)
                return

    def value(self) -> Any:
        """Read a value of JSON, of Python, or of Gemma 4, whose keys have no quotes."""
        if self.accept("{"):
            return {self._key(): self.value() for _ in self.items("}")}
        if self.accept("["):
            return [self.value() for _ in self.items("]")]
        if self.accept("("):
            return [self.value() for _ in self.items(")")]
        if self.accept(GEMMA_QUOTE):
            return self.until(_GEMMA_QUOTE)
        if self.is_next(("'", '"')):
            return _unquote(self.match(_QUOTED)[0])
        return _scalar(self.match(_WORD)[0])

    def _key(self) -> str:
        is_quoted = self.is_next(("'", '"', GEMMA_QUOTE))
        key: str = self.value() if is_quoted else self.match(_BARE_KEY)[0].strip()
        self.expect(":")
        return key

    def _skip_spaces(self) -> None:
        self._move_past(_SPACES.match(self._text, self._position))

    def _move_past(self, match: re.Match[str] | None) -> re.Match[str]:
        if match is None:
            raise ValueError("a part of the call is missing")
        self._position = match.end()
        return match


def read_literal(text: str) -> Any:
    """Return the value that is the whole of `text`, or raise `ValueError`."""
    reader = TextReader(text)
    value = reader.value()
    reader.expect_end()
    return value


def _scalar(word: str) -> Any:
    if word in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[word]
    value = json.loads(word)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("JSON has no such number")
    return value


def _unquote(quoted: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(quoted, strict=False))
    return _ESCAPE.sub(_escaped_character, quoted[1:-1])


def _escaped_character(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return _ESCAPED_CHARACTERS.get(code, match[0])
