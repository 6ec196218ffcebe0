"""Reading JSON Lines files and JSON arrays one row at a time, without loading the whole file."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, too_deep, too_large
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

_CHUNK_CHARACTERS = 1 << 20
_WHITESPACE = re.compile(r"\s*")
_FORMAT_HINT = "Write one object on each line, or one array of objects."


def bounded_lines(name: str, file: IO[str]) -> Iterator[str]:
    """Yield the lines of a file. Raise on a line longer than MAX_ROW_BYTES, without reading all of it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(RowLocation(name, "line", number))
        yield line


def read_json_lines(name: str, file: IO[str], context: ReadContext) -> Iterator[tuple[RowLocation, Any]]:
    decoder = _make_decoder(name, context)
    for number, line in enumerate(bounded_lines(name, file), 1):
        # Files joined with `cat` keep their byte order marks, and DOS tools leave a Ctrl-Z at the end.
        line = line.strip().strip("\ufeff\x1a")
        if not line:
            continue
        location = RowLocation(name, "line", number)
        try:
            yield location, decoder.decode(line)
        except RecursionError:
            raise too_deep(location) from None
        except ValueError as error:
            if line == "{":
                raise InputError(f"{location} opens an object of several lines. {_FORMAT_HINT}") from None
            raise InputError(f"{location} is not JSON: {_describe_json_error(error)}. {_FORMAT_HINT}") from None


def read_json_array(name: str, file: IO[str], context: ReadContext) -> Iterator[tuple[RowLocation, Any]]:
    scanner = _JsonScanner(file, _make_decoder(name, context))
    scanner.consume("[")
    for number in itertools.count(1):
        if scanner.consume("]"):
            break
        location = RowLocation(name, "row", number)
        yield location, scanner.read_value(location)
        if scanner.consume("]"):
            break
        if not scanner.consume(","):
            raise InputError(f"{location} is followed by neither a comma nor the array's end. Is the file complete?")
    if scanner.peek().strip("\x1a"):
        raise InputError(f"{name} goes on after the end of its array. {_FORMAT_HINT}")


def _make_decoder(name: str, context: ReadContext) -> json.JSONDecoder:
    """Return a decoder that gives a notice for a repeated key. Python keeps the last value without a word."""

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            context.notify(f"{name} has an object with the key {excerpt(key, 80)} twice. Only the last value is read.")
        return mapping

    return json.JSONDecoder(object_pairs_hook=make_object)


class _JsonScanner:
    """A buffered reader that takes JSON values and punctuation from a file, one at a time."""

    def __init__(self, file: IO[str], decoder: json.JSONDecoder) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self._decoder = decoder

    def peek(self) -> str:
        """Skip whitespace, and return the next character without consuming it. Return "" at the end of the file."""
        while True:
            space = _WHITESPACE.match(self._text, self._position)
            if space:
                self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def consume(self, character: str) -> bool:
        """Consume the next character if it is `character`, and return whether it was."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_value(self, location: RowLocation) -> Any:
        """Decode and return the next JSON value."""
        self.peek()
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._text, self._position)
            except RecursionError:
                raise too_deep(location) from None
            except ValueError as error:
                # The row is either invalid or cut off by the end of the buffer. Reading more shows which.
                if len(self._text) - self._position > MAX_ROW_BYTES:
                    # An error in the buffer's last 20 characters probably means that the row goes on.
                    is_near_end = getattr(error, "pos", 0) > len(self._text) - 20
                    if is_near_end or "Unterminated" in str(error):
                        raise too_large(location) from None
                elif self._read_more():
                    continue
                raise InputError(f"{location} is not JSON: {_describe_json_error(error)}. {_FORMAT_HINT}") from None
            else:
                return value

    def _read_more(self) -> bool:
        """Drop the consumed text and read more. Return False at the end of the file."""
        rest = self._text[self._position :]
        more = self._file.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._text = rest + more
        self._position = 0
        return bool(more)


def _describe_json_error(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(":")[0]
    near = error.doc[max(0, error.pos - 15) : error.pos + 15]
    rest = error.doc[error.pos : error.pos + 3]
    hint = ""
    if "escape" in error.msg:
        hint = " (a backslash, as in LaTeX, must be doubled)"
    elif rest == "```":
        hint = " (remove the Markdown code fence)"
    elif rest.startswith(("//", "/*", "#")):
        hint = " (JSON has no comments)"
    elif rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        hint = " (remove the comma after the last item)"
    return f"{error.msg.removesuffix(' at')} near {near!r}{hint}"
