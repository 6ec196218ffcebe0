"""Reading CSV and TSV files as spreadsheets save them. Every cell stays text, so 025 stays 025."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from rollgrove.data.readers.json_files import bounded_lines
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, too_large
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 30
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
# A TSV cell that starts with a quotation and continues after it, such as: "Hi" is a greeting
_PARTLY_QUOTED_CELL = re.compile(r'(?:^|(?<=\t))"(?:[^"\t\n]|"")*+"[^\t\n]+')
# A quoted TSV cell that is still open at the end of the line.
_OPEN_QUOTED_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+$')


class _HeaderCandidate(NamedTuple):
    """One line of the file, split with one of the possible delimiters."""

    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def has_several_cells(self) -> bool:
        return sum(1 for cell in self.cells if cell) > 1


def read_csv(
    name: str, file: IO[str], is_prompt_column: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[tuple[RowLocation, dict[str, str]]]:
    """Yield the rows of a CSV or TSV file, skipping blank rows and repeated headers.

    `is_prompt_column` helps to find the header if there is a title above it. `notify` takes hints for the user.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = bounded_lines(name, file)
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    header_index, delimiter = _find_header(name, first_lines, is_prompt_column)
    is_padded = f"{delimiter} " in first_lines[header_index]
    table_lines = itertools.chain(first_lines[header_index:], lines)

    header: list[str] = []
    for location, cells in _parse_lines(name, table_lines, header_index, delimiter, is_padded):
        # Joined files keep their byte order marks, and DOS tools leave a Ctrl-Z at the end.
        trimmed = [cell.strip("\ufeff\x1a \t") for cell in cells]
        if not header:
            header = _checked_header(location, trimmed)
            continue
        if not any(trimmed) or trimmed[: len(header)] == header:
            continue

        if any(trimmed[len(header) :]):
            raise InputError(
                f"{location} has more cells than the header has names. Put quotes around a cell that holds "
                f"{delimiter!r}."
            )
        if delimiter == ";" and any(map(_DECIMAL_COMMA.fullmatch, trimmed)):
            notify(f"{name} has cells like 1,5, which are read as they are. If they are decimals, write 1.5.")
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            notify(f"{name} has a quoted cell with tabs and line ends. If those are rows, a quote is left open.")

        if is_padded:
            cells = [cell.rstrip() for cell in cells]
        yield location, {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}


def _parse_lines(
    name: str, lines: Iterator[str], num_skipped_lines: int, delimiter: str, is_padded: bool
) -> Iterator[tuple[RowLocation, list[str]]]:
    """Yield the cells of each record, with the line on which the record starts."""
    if delimiter == "\t":
        lines = _escape_stray_quotes(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        location = RowLocation(name, "line", num_skipped_lines + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(location) from None
            raise InputError(
                f'{location} has a misplaced or unclosed quote ({error}). Inside quotes, write " as "".'
            ) from None
        if cells is None:
            return
        yield location, cells


def _find_header(name: str, lines: list[str], is_prompt_column: Callable[[str], bool]) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter.

    The header is the first line that names a prompt column, or else the first line that has several cells.
    """
    likely_delimiter = "\t" if ".tsv" in name.lower() else ","
    candidates = []
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        for delimiter in dict.fromkeys(likely_delimiter + _DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append(_HeaderCandidate(index, delimiter, cells))
    if not candidates:
        raise InputError(f"{name} is empty.")

    with_prompt = [line for line in candidates if any(map(is_prompt_column, line.cells))]
    # A title can be the single word "Question", above a header that has this word too.
    with_prompt_and_more = [line for line in with_prompt if line.has_several_cells]
    # A header has as many cells as the line below it.
    widths = {(line.line_index, line.delimiter): len(line.cells) for line in candidates}
    matching_next_line = [
        line for line in with_prompt_and_more if widths.get((line.line_index + 1, line.delimiter)) == len(line.cells)
    ]
    with_several_cells = [line for line in candidates if line.has_several_cells]

    best = matching_next_line or with_prompt_and_more or with_prompt or with_several_cells or candidates
    header = min(best, key=lambda line: (line.line_index, -len(line.cells)))
    return header.line_index, header.delimiter


def _checked_header(location: RowLocation, header: list[str]) -> list[str]:
    """Return the header without its trailing empty cells. Raise if a column name is repeated."""
    for column in header:
        if column and header.count(column) > 1:
            raise InputError(f"{location} names the column {excerpt(column)} twice. Rename one of them.")
    width = max(number for number, column in enumerate(header, 1) if column or number == 1)
    return header[:width]


def _escape_stray_quotes(lines: Iterator[str]) -> Iterator[str]:
    """Quote the TSV cells that are only partly quoted. TSV often has no quoting, so such quotes are text."""

    def quoted(cell: re.Match[str]) -> str:
        return '"' + cell[0].replace('"', '""') + '"'

    in_quoted_cell = False
    for line in lines:
        if in_quoted_cell:
            in_quoted_cell = _OPEN_QUOTED_CELL.search('"' + line) is not None
        else:
            line = _PARTLY_QUOTED_CELL.sub(quoted, line)
            in_quoted_cell = _OPEN_QUOTED_CELL.search(line) is not None
        yield line
