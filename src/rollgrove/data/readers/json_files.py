"""JSON lines and JSON arrays, a row at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, too_deep, too_large
from rollgrove.errors import InputError

_CHUNK = 1 << 20
_SPACE = re.compile(r"\s*")
_SHAPES = "Write one object on each line, or one array of objects."


def bounded_lines(name: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(RowLocation(name, "line", number))
        yield line


def json_lines(name: str, file: IO[str]) -> Iterator[tuple[RowLocation, Any]]:
    for number, line in enumerate(bounded_lines(name, file), 1):
        # Files joined with `cat` keep their byte order marks, and DOS tools leave a Ctrl-Z at the end.
        if line := line.strip().strip("\ufeff\x1a"):
            place = RowLocation(name, "line", number)
            try:
                yield place, json.loads(line)
            except RecursionError:
                raise too_deep(place) from None
            except ValueError as error:
                problem = "opens an object of several lines" if line == "{" else f"is not JSON: {_problem(error)}"
                raise InputError(f"{place} {problem}. {_SHAPES}") from None


def json_array(name: str, file: IO[str]) -> Iterator[tuple[RowLocation, Any]]:
    text = _Buffer(file)
    text.punctuation("[")
    for number in itertools.count(1):
        if text.punctuation("]"):
            break
        place = RowLocation(name, "row", number)
        yield place, text.value(place)
        if text.punctuation("]"):
            break
        if not text.punctuation(","):
            raise InputError(f"{place} is followed by neither a comma nor the array's end. Is the file complete?")
    if text.peek().strip("\x1a"):
        raise InputError(f"{name} goes on after the end of its array. {_SHAPES}")


class _Buffer:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at = file, "", 0
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that isn't white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def punctuation(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self, place: RowLocation) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep(place) from None
            except ValueError as error:
                # Whether the row is wrong or only cut off by the buffer's end shows once more is read.
                if len(self._text) - self._at > MAX_ROW_BYTES:
                    if "Unterminated" in str(error) or getattr(error, "pos", 0) > len(self._text) - 20:
                        raise too_large(place) from None
                elif self._read():
                    continue
                raise InputError(f"{place} is not JSON: {_problem(error)}. {_SHAPES}") from None
            else:
                return value

    def _read(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_CHUNK, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)


def _problem(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(":")[0]
    near = error.doc[max(0, error.pos - 15) : error.pos + 15]
    hint = " (a backslash, as in LaTeX, must be doubled)" if "escape" in error.msg else ""
    return f"{error.msg.removesuffix(' at')} near {near!r}{hint}"
