"""Reading CSV and TSV files as spreadsheets save them. Every cell stays text, so 025 stays 025."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

from rollgrove.data.readers import tables
from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.json_files import bounded_lines
from rollgrove.data.records import MAX_ROW_BYTES, RowLocation, too_large
from rollgrove.errors import InputError

_DELIMITERS = ",\t;|"
_MARKDOWN_FENCE = re.compile(r"`{3,}|~{3,}")
# A TSV cell that starts with a quotation and continues after it, such as: "Hi" is a greeting
_PARTLY_QUOTED_CELL = re.compile(r'(?:^|(?<=\t))"(?:[^"\t\n]|"")*+"[^\t\n]+')
# A quoted TSV cell that is still open at the end of the line.
_OPEN_QUOTED_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+$')


_Record = tuple[RowLocation, list[str]]


def read_csv(name: str, file: IO[str], context: ReadContext) -> Iterator[tables.TableRow]:
    """Return a lazy iterator over the data rows of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = bounded_lines(name, file)
    first_lines = list(itertools.islice(lines, tables.HEADER_SEARCH_LINES))
    header = _find_header(name, first_lines, context.is_prompt_column)
    is_padded = f"{header.delimiter} " in first_lines[header.line_index]
    table_lines = itertools.chain(first_lines[header.line_index :], lines)

    records = _parse_lines(name, table_lines, header.line_index, header.delimiter, is_padded)
    fence = _open_fence(first_lines[: header.line_index])
    if fence:
        records = _until_fence(records, fence, table_lines, context)
    return tables.without_units_and_totals(_named_rows(name, records, header.delimiter, is_padded, context), context)


def _named_rows(
    name: str, records: Iterator[_Record], delimiter: str, is_padded: bool, context: ReadContext
) -> Iterator[tables.TableRow]:
    """Yield the records by column name, skipping blank rows and repeated headers. The first record is the header."""
    header: list[str] = []
    has_short_row = False
    for location, cells in records:
        if not header:
            header = tables.checked_header(location, cells)
            continue
        trimmed = tables.trim_cells(cells)
        if tables.is_blank_or_header(trimmed, header):
            continue

        if any(trimmed[len(header) :]):
            raise InputError(
                f"{location} has more cells than the header has names. Put quotes around a cell that holds "
                f"{delimiter!r}."
            )
        if len(cells) < len(header) and not has_short_row:
            has_short_row = True
            context.notify(
                f"{location} has fewer cells than the header has names, and is read as data. If it is a note, or the "
                "file is cut off there, correct the file."
            )
        tables.notify_decimal_commas(name, trimmed, context, has_thousands_commas=delimiter != ";")
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            context.notify(
                f"{name} has a quoted cell with tabs and line ends. If those are rows, a quote is left open."
            )

        if is_padded:
            cells = [cell.rstrip() for cell in cells]
        yield location, tables.name_cells(header, cells)


def _open_fence(lines: list[str]) -> str | None:
    """Return the Markdown code fence that is still open after these lines, if any."""
    matches = [_MARKDOWN_FENCE.match(line.strip()) for line in lines]
    fences = [match[0] for match in matches if match]
    return fences[-1] if len(fences) % 2 else None


def _until_fence(
    records: Iterator[_Record], fence: str, unread_lines: Iterator[str], context: ReadContext
) -> Iterator[_Record]:
    """Yield the records before the closing fence. A fence inside a quoted cell is part of that cell."""
    for location, cells in records:
        if "".join(cells).strip() == fence:
            num_later_lines = sum(1 for line in unread_lines if line.strip())
            context.version_1_differences[f"{location} now ends the table, as a Markdown fence"] = 1 + num_later_lines
            if num_later_lines:
                context.notify(f"{location} closes a Markdown code block. The text after it is not read.")
            return
        yield location, cells


def _parse_lines(
    name: str, lines: Iterator[str], num_skipped_lines: int, delimiter: str, is_padded: bool
) -> Iterator[_Record]:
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


def _find_header(name: str, lines: list[str], is_prompt_column: Callable[[str], bool]) -> tables.HeaderCandidate:
    likely_delimiter = "\t" if ".tsv" in name.lower() else ","
    candidates = []
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        for delimiter in dict.fromkeys(likely_delimiter + _DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append(tables.HeaderCandidate(index, cells, delimiter))
    if not candidates:
        raise InputError(f"{name} is empty.")
    return tables.choose_header(candidates, is_prompt_column)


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
