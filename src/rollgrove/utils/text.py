"""Text from outside: reading it as people save it, and showing it harmlessly."""

import codecs
import difflib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import IO

LabelledLines = list[tuple[str, str]]

_CHUNK, _CHUNKS_TO_SEARCH = 1 << 20, 256
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Control codes, the marks that reorder text, and surrogates, which no terminal encoding can carry.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def detect_encoding(stream: IO[bytes]) -> str:
    """UTF-8, UTF-16 or UTF-32 where the bytes say so, and Windows-1252 where they hold no UTF-8.

    A file with a few stray bytes among its UTF-8 counts as UTF-8, so that those are reported and nothing is garbled.
    """
    chunk = stream.read(_CHUNK)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if chunk.startswith(mark):
            return encoding
    head = chunk[:256]
    if head.count(0) > len(head) // 4:
        return "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    all_ascii = True
    for _ in range(_CHUNKS_TO_SEARCH):
        if not decoder.decode(chunk).isascii():
            return "utf-8"
        all_ascii = all_ascii and chunk.isascii()
        if not (chunk := stream.read(_CHUNK)):
            break
    return "utf-8" if all_ascii else "cp1252"


def escape_control_characters(text: str) -> str:
    """Spell out whatever a terminal would act on. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(value: object, limit: int = 200) -> str:
    """A one-line quotation of a value, for a message."""
    quoted = repr(value)
    return quoted if len(quoted) <= limit else f"{quoted[: limit // 2]} ... {quoted[-limit // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.0f} MB"


def error_summary(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def format_labelled_lines(lines: LabelledLines, indent: int = 8) -> str:
    """Labels in a column, and their texts wrapped beside them."""
    width = max(60, shutil.get_terminal_size((400, 0)).columns)
    wrapper = textwrap.TextWrapper(width - indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(label.ljust(indent) + ("\n" + " " * indent).join(wrapper.wrap(text)) for label, text in lines)


def print_text(text: str, *, error: bool = False) -> None:
    """Print text that may hold a user's or a model's words. Nothing in it is markup."""
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(
            escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding),
            file=stream,
            flush=True,
        )
    except OSError:  # a closed pipe or terminal must not end a run
        return
