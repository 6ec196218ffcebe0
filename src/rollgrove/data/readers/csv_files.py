"""CSV and TSV as spreadsheets save them. Every cell stays text, so 025 stays 025."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

from rollgrove.data.readers.json_files import bounded_lines
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, too_large
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 30
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def table_rows(
    name: str, file: IO[str], names_prompt: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[tuple[RowLocation, dict[str, str]]]:
    """`names_prompt` recognises the header, below any title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = bounded_lines(name, file)
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    start, delimiter = _find_header(name, head, names_prompt)
    padded = f"{delimiter} " in head[start]
    # Tab-separated files are often written without quoting, so there a quote that isn't well formed is text.
    body = itertools.chain(head[start:], lines)
    reader = csv.reader(
        _requoted(body) if delimiter == "\t" else body, delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] = []
    while True:
        place = RowLocation(name, "line", start + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place) from None
            raise InputError(
                f'{place} has a misplaced or unclosed quote ({error}). Inside quotes, write " as "".'
            ) from None
        if cells is None:
            return
        trimmed = [cell.strip("\ufeff\x1a \t") for cell in cells]
        if not header:
            header = _checked_header(place, trimmed)
        elif any(trimmed) and trimmed[: len(header)] != header:
            if any(trimmed[len(header) :]):
                raise InputError(
                    f"{place} has more cells than the header has names. Put quotes around a cell that holds "
                    f"{delimiter!r}."
                )
            if delimiter == ";" and any(map(_DECIMAL_COMMA.fullmatch, trimmed)):
                notify(f"{name} has cells like 1,5, which are read as they are. If they are decimals, write 1.5.")
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                notify(f"{name} has a quoted cell with tabs and line ends. If those are rows, a quote is left open.")
            cells = [cell.rstrip() for cell in cells] if padded else cells
            yield place, {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}


def _find_header(name: str, lines: list[str], names_prompt: Callable[[str], bool]) -> tuple[int, str]:
    """The first line that names a prompt column, or else the first that has several cells."""
    usual = "\t" if ".tsv" in name.lower() else ","
    splits = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
        if line.strip()
    ]
    if not splits:
        raise InputError(f"{name} is empty.")
    named = [split for split in splits if any(map(names_prompt, split[2]))]
    # A title can be the single word "Question", above a header that has it too.
    wide = [split for split in named if sum(map(bool, split[2])) > 1]
    # And a header has as many cells as the line below it.
    widths = {(number, delimiter): len(cells) for number, delimiter, cells in splits}
    fitting = [split for split in wide if widths.get((split[0] + 1, split[1])) == len(split[2])]
    candidates = fitting or wide or named or [split for split in splits if sum(map(bool, split[2])) > 1] or splits
    number, delimiter, _ = min(candidates, key=lambda split: (split[0], -len(split[2])))
    return number, delimiter


def _checked_header(place: RowLocation, header: list[str]) -> list[str]:
    if twice := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{place} names the column {excerpt(twice[0])} twice. Rename one of them.")
    return header[: max(number for number, column in enumerate(header, 1) if column or number == 1)]


def _requoted(lines: Iterator[str]) -> Iterator[str]:
    """Quote the cells that begin with a quotation and go on after it, such as: "Hi" is a greeting."""
    stray = re.compile(r'(?:^|(?<=\t))"(?:[^"\t\n]|"")*+"[^\t\n]+')
    inside = False
    for line in lines:
        if not inside:
            line = stray.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line)
        inside = re.search(r'(?:^|\t)"(?:[^"]|"")*+$', '"' * inside + line) is not None
        yield line
