"""Text helpers: formatting parts of messages, and printing untrusted text safely."""

import contextlib
import difflib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable

LabelledLines = list[tuple[str, str]]
"""Pairs of a label and a text, as `rollgrove plan` and `rollgrove doctor` print them."""

# Control codes, the marks that reorder bidirectional text, and surrogates, which can't be encoded for a terminal.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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


def error_summary(error: BaseException, limit: int = 300) -> str:
    """Return an exception's type and message on one line, to quote in one of our messages.

    Libraries often give the cause or the cure last, so a message of over `limit` characters loses its middle.
    """
    message = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if not message:
        return type(error).__name__
    if len(message) > limit:
        message = f"{message[: limit // 2]} ... {message[-limit // 2 :]}"
    return f"{type(error).__name__}: {message}"


def tail(text: str, limit: int) -> str:
    """Return at most the last `limit` characters. The cut is between words: half a secret would not be redacted."""
    if len(text) <= limit:
        return text
    last_part = text[-limit - 1 :]
    # A text without spaces, such as a long number, has to be cut somewhere.
    return re.sub(r"\A\S*\s?", "", last_part) or last_part[1:]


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
