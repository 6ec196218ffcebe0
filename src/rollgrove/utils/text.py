"""Text helpers: detecting a file's encoding, formatting parts of messages, and printing untrusted text safely."""

import codecs
import contextlib
import difflib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import IO

LabelledLines = list[tuple[str, str]]
"""Pairs of a label and a text, as `rollgrove plan` and `rollgrove doctor` print them."""

_CHUNK_BYTES = 1 << 20
_MAX_CHUNKS_TO_SEARCH = 256
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Control codes, the marks that reorder bidirectional text, and surrogates, which can't be encoded for a terminal.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def detect_encoding(stream: IO[bytes]) -> str:
    """Return the encoding of a text file: UTF-8, UTF-16, UTF-32 or Windows-1252. This reads from `stream`.

    1. A byte order mark decides, if there is one.
    2. A file that begins with many zero bytes is UTF-16.
    3. A file that is pure ASCII, or that has any valid multi-byte UTF-8 character, is UTF-8. A few invalid bytes in
       such a file are then reported as errors, and the rest of the text is not garbled.
    4. Any other file is Windows-1252. Only the first 256 MiB are searched.
    """
    chunk = stream.read(_CHUNK_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if chunk.startswith(mark):
            return encoding

    # In UTF-16, one of the two bytes of an ASCII character is zero. Its position gives the byte order.
    head = chunk[:256]
    if head.count(0) > len(head) // 4:
        is_big_endian = head[::2].count(0) > head[1::2].count(0)
        return "utf-16-be" if is_big_endian else "utf-16-le"

    # The decoder drops invalid bytes, so any non-ASCII character in its output was valid UTF-8.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    all_ascii = True
    for _ in range(_MAX_CHUNKS_TO_SEARCH):
        if not decoder.decode(chunk).isascii():
            return "utf-8"
        all_ascii = all_ascii and chunk.isascii()
        chunk = stream.read(_CHUNK_BYTES)
        if not chunk:
            break
    return "utf-8" if all_ascii else "cp1252"


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret by its backslash escape. Newlines and tabs are kept."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(value: object, limit: int = 200) -> str:
    """Return the `repr` of a value for a message. If it has over `limit` characters, its middle is left out."""
    quoted = repr(value)
    if len(quoted) <= limit:
        return quoted
    return f"{quoted[: limit // 2]} ... {quoted[-limit // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to a message, which suggests the most similar choice. Empty if none is similar."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def pluralize(number: int, noun: str) -> str:
    """Return a count with its noun, such as "1 step" or "1,200 steps"."""
    suffix = "" if number == 1 else "s"
    return f"{number:,} {noun}{suffix}"


def format_bytes(size: float) -> str:
    """Return a number of bytes in GB, or in MB if it is below 0.1 GB."""
    if size >= 1e8:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB"


def error_summary(error: BaseException) -> str:
    """Return an exception's type and the first line of its message, to quote in one of our messages."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return f"{type(error).__name__}: {lines[0][:300]}"


def format_labelled_lines(lines: LabelledLines, indent: int = 8) -> str:
    """Return two columns: the labels in the first `indent` characters, and the texts wrapped to the terminal."""
    width = max(60, shutil.get_terminal_size(fallback=(400, 0)).columns)
    wrapper = textwrap.TextWrapper(width - indent, break_long_words=False, break_on_hyphens=False)
    indented_newline = "\n" + " " * indent
    return "\n".join(label.ljust(indent) + indented_newline.join(wrapper.wrap(text)) for label, text in lines)


def print_text(text: str, *, error: bool = False) -> None:
    """Print text that may come from a user's data or from a model. With `error`, print to standard error.

    No markup is interpreted. Control characters, and characters that the stream can't encode, are escaped.
    """
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    printable = escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
    with contextlib.suppress(OSError):  # A closed pipe or terminal must not end a run.
        print(printable, file=stream, flush=True)
