"""Finding the encoding of a text file. UTF-8 and marked files are recognized; charset-normalizer guesses the rest."""

import codecs
import re
from typing import IO, NamedTuple

_SAMPLE_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_MAX_BLOCKS_TO_SEARCH = 128
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What spreadsheets and editors write. cp1250 is left out, because the library takes many cp1252 files for it.
_CANDIDATES = [
    *(f"cp{page}" for page in (874, 932, 949, 950, 1251, 1252, 1253, 1254, 1255, 1256)),
    *("gb18030", "euc_jp", "koi8_r", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"),
]
# The library counts punctuation as mess. At its default limit, it finds no encoding for rows of formulas.
_MAX_MESS = 1.0
_AROUND_NON_ASCII = re.compile(r".{0,15}[^\x00-\x7f].{0,29}")


class Encoding(NamedTuple):
    """The result of `find_encoding`."""

    codec: str
    is_guess: bool = False
    example: str = ""
    """A few words in the guessed encoding, by which the user can tell whether the guess is right."""


def find_encoding(stream: IO[bytes], declared: str | None = None) -> Encoding | None:
    """Return the encoding of a seekable stream, or None if it is not text in a usual encoding.

    `declared` is the user's choice, and replaces the guess. It does not apply to a file that has a byte order mark or
    is UTF-8 beyond ASCII, so that such files can be used together with others.
    """
    sample = stream.read(_SAMPLE_BYTES)
    for mark, codec in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return Encoding(codec)
    if b"\0" not in sample[:4]:  # UTF-16 and UTF-32 begin with one, and their bytes can't be split into lines
        stream.seek(0)
        sample = _non_ascii_lines(stream)
        if not sample:
            return Encoding(declared or "utf-8")
        if _is_utf8(sample):
            return Encoding("utf-8")
    return Encoding(declared) if declared else _guess(sample)


def is_text_codec(name: str) -> bool:
    """Return whether `name` is a text encoding that Python knows."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def _guess(sample: bytes) -> Encoding | None:
    import charset_normalizer

    matches = charset_normalizer.from_bytes(sample, threshold=_MAX_MESS, cp_isolation=_CANDIDATES)
    if not matches:
        return None
    # The library orders equally good matches by name. Of those, Windows-1252 is by far the most common.
    best_matches = [match for match in matches if not matches[0] < match]
    match = max(best_matches, key=lambda match: "cp1252" in match.could_be_from_charset)
    text = str(match)
    example = _AROUND_NON_ASCII.search(text)
    return Encoding(match.encoding, is_guess=True, example=(example[0] if example else text[:45]).strip())


def _non_ascii_lines(stream: IO[bytes]) -> bytes:
    """Return the first lines that are not plain ASCII. The others say nothing about the encoding."""
    sample = b""
    for _ in range(_MAX_BLOCKS_TO_SEARCH):
        block = stream.read(_BLOCK_BYTES) + stream.readline(_BLOCK_BYTES)
        if not block.isascii():
            sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
        if not block or len(sample) > _SAMPLE_BYTES:
            break
    return sample


def _is_utf8(sample: bytes) -> bool:
    """Return whether the sample is UTF-8. A few damaged bytes are allowed, so that the reader can name their lines."""
    text = sample.decode("utf-8", "ignore")
    num_damaged_bytes = len(sample) - len(text.encode())
    num_non_ascii_characters = len(text) - len(text.encode("ascii", "ignore"))
    return num_non_ascii_characters >= num_damaged_bytes
