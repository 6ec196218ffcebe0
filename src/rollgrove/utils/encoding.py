"""Finding the encoding of a text file. UTF-8 and marked files are recognized; charset-normalizer guesses the rest."""

import codecs
from typing import IO, NamedTuple

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
_MAX_BLOCKS_TO_SEARCH = 128
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What spreadsheets and editors write. With its whole list, the library takes short files for rare DOS or Mac encodings.
_CANDIDATES = [
    *(f"cp{page}" for page in (874, 932, 949, 950, 1250, 1251, 1252, 1253, 1254, 1255, 1256)),
    *("gb18030", "euc_jp", "koi8_r", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"),
]
# The library counts punctuation as mess. At its default limit, it finds no encoding for rows of formulas.
_MAX_MESS = 1.0


class Encoding(NamedTuple):
    """The result of `find_encoding`."""

    codec: str
    is_guess: bool = False
    example: str = ""
    """A few words in the guessed encoding, by which the user can tell whether the guess is right."""


def find_encoding(stream: IO[bytes], declared: str | None = None) -> Encoding | None:
    """Return the encoding of a seekable stream, or None if it is not text in a usual encoding.

    `declared` is the user's choice, and replaces the guess. It does not apply to a file that has a byte order mark or
    is valid UTF-8 beyond ASCII, so that such files can be used together with others.
    """
    head = stream.read(_SAMPLE_BYTES)
    for mark, codec in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return Encoding(codec)
    if b"\0" in head[:4]:  # valid in UTF-8, but only UTF-16 and UTF-32 begin a text like this
        return Encoding(declared) if declared else _guess(head)

    stream.seek(0)
    lines = _non_ascii_lines(stream)
    num_utf8_lines = sum(map(_is_utf8, lines))
    if declared and (not lines or num_utf8_lines < len(lines)):
        return Encoding(declared)
    # A guess would garble all the good lines of a UTF-8 file for the sake of a damaged one. Its reader reports that.
    if 2 * num_utf8_lines >= len(lines):
        return Encoding("utf-8")
    return _guess(b"".join(lines))


def is_text_codec(name: str) -> bool:
    """Return whether `name` is a text encoding that Python knows."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def _guess(sample: bytes) -> Encoding | None:
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        sample, steps=8, chunk_size=2048, threshold=_MAX_MESS, cp_isolation=_CANDIDATES, preemptive_behaviour=False
    )
    best = matches.best()
    if best is None:
        return None
    # The library orders equally good matches by name. Among those, Windows-1252 is by far the most common.
    tied = [codec for match in matches if not best < match for codec in match.could_be_from_charset]
    codec = "cp1252" if "cp1252" in tied else best.encoding
    text = sample[:_SAMPLE_BYTES].decode(codec, "ignore")
    start = next((index for index, character in enumerate(text) if not character.isascii()), 0)
    return Encoding(codec, is_guess=True, example=text[max(0, start - 15) : start + 30].strip())


def _non_ascii_lines(stream: IO[bytes]) -> list[bytes]:
    """Return a sample of the lines that are not plain ASCII. The others say nothing about the encoding."""
    lines: list[bytes] = []
    for _ in range(_MAX_BLOCKS_TO_SEARCH):
        block = stream.read(2 * _BLOCK_BYTES) + stream.readline(_BLOCK_BYTES)
        if not block.isascii():
            lines += [line for line in block.splitlines(keepends=True) if not line.isascii()]
        if not block or sum(map(len, lines)) > _SAMPLE_BYTES:
            break
    return lines


def _is_utf8(line: bytes) -> bool:
    try:
        # A very long line may have been cut off in the middle of a character.
        codecs.getincrementaldecoder("utf-8")().decode(line, final=len(line) < _BLOCK_BYTES)
    except UnicodeDecodeError:
        return False
    return True
