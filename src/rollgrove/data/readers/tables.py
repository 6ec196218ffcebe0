"""Turning the cells of a CSV file or a worksheet into rows: finding the header, and leaving out what is not data."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.records import RowLocation
from rollgrove.errors import InputError
from rollgrove.utils.text import excerpt

HEADER_SEARCH_LINES = 30

TableRow = tuple[RowLocation, dict[str, str]]

_NUMBER = re.compile(r"\s*[$€£¥]?([-+]?(?:\d[\d,.]{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?)\s?[%$€£¥]?\s*")
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+(?:[. \u00a0\u202f]\d{3})*,\d+")
_TOTAL_LABEL = re.compile(
    r"(?i)\s*((grand |sub-? ?)?totals?|total[ei]|totaal|sum|summe|suma|soma|gesamt|razem|итого|всего"
    r"|合计|总计|合計|総計|합계)\s*:?\s*"
)
# A displayed total can be rounded, and so can the numbers above it.
_TOTAL_TOLERANCE = 1e-3
_UNIT = re.compile(r"[^\d\s][^\s]{0,11}|[(\[][^()\[\]]{1,20}[)\]]")
# What a row of units has in a column of text: nothing, a dash, its own label, or a word in brackets.
_NO_UNIT = re.compile(r"(?i)[-\u2013\u2014]*|units?:?|[(\[](-|[^\W\d]{2,})[)\]]")


class HeaderCandidate(NamedTuple):
    """One line of a table. In a CSV file, there is a candidate for each possible delimiter."""

    line_index: int
    cells: list[str]
    delimiter: str = ""

    @property
    def has_several_cells(self) -> bool:
        return sum(1 for cell in self.cells if cell) > 1


def choose_header(candidates: Sequence[HeaderCandidate], is_prompt_column: Callable[[str], bool]) -> HeaderCandidate:
    """Return the first line that names a prompt column, or else the first line that has several cells."""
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
    return min(best, key=lambda line: (line.line_index, -len(line.cells)))


def trim_cells(cells: Sequence[str]) -> list[str]:
    # Joined files keep their byte order marks, and DOS tools leave a Ctrl-Z at the end.
    return [cell.strip("\ufeff\x1a \t") for cell in cells]


def checked_header(location: RowLocation, cells: Sequence[str]) -> list[str]:
    """Return the column names, without the empty ones at the end. Raise if a name is repeated."""
    header = trim_cells(cells)
    for column in header:
        if column and header.count(column) > 1:
            raise InputError(f"{location} names the column {excerpt(column)} twice. Rename one of them.")
    width = max(number for number, column in enumerate(header, 1) if column or number == 1)
    return header[:width]


def is_blank_or_header(trimmed_cells: list[str], header: list[str]) -> bool:
    return not any(trimmed_cells) or trimmed_cells[: len(header)] == header


def name_cells(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Return a row by column name. Columns without a name, such as the index that pandas writes, are left out."""
    return {column: cell for column, cell in itertools.zip_longest(header, cells, fillvalue="") if column}


def notify_decimal_commas(name: str, cells: Sequence[str], context: ReadContext, *, has_thousands_commas: bool) -> None:
    """Give a notice for a cell such as 1,5. With `has_thousands_commas`, 1,500 is not such a cell."""
    for cell in filter(_DECIMAL_COMMA.fullmatch, cells):
        if not (has_thousands_commas and _THOUSANDS_COMMAS.fullmatch(cell)):
            context.notify(f"{name} has cells like 1,5, which are read as they are. If they are decimals, write 1.5.")


def without_units_and_totals(rows: Iterator[TableRow], context: ReadContext) -> Iterator[TableRow]:
    """Yield the rows, except a row of units below the header and rows of totals. Each of those gets a notice.

    A question can look like either. So a row that has a prompt is left out only if it is the last one, its prompt is a
    word such as "Total", and it has the sum of a column.
    """
    return _without_totals(_without_units(rows, context), context)


def _without_units(rows: Iterator[TableRow], context: ReadContext) -> Iterator[TableRow]:
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 2 and _is_units_row(first_rows[0][1], first_rows[1][1], context):
        location, row = first_rows[0]
        if _has_blank_prompt(row, context):
            _leave_out(first_rows.pop(0), "units", context)
        else:
            _notify_kept(location, "units", context)
    yield from first_rows
    yield from rows


def _without_totals(rows: Iterator[TableRow], context: ReadContext) -> Iterator[TableRow]:
    sums: defaultdict[str, float] = defaultdict(float)
    for num_rows_above, (table_row, next_row) in enumerate(itertools.pairwise(itertools.chain(rows, [None]))):
        assert table_row is not None
        location, row = table_row
        if _has_total_label(row):
            prompt_is_label = any(map(_TOTAL_LABEL.fullmatch, _prompt_cells(row, context)))
            is_final_sum = next_row is None and num_rows_above >= 2 and _has_column_sum(row, sums)
            if _has_blank_prompt(row, context) or (prompt_is_label and is_final_sum):
                _leave_out(table_row, "totals", context)
                continue
            if prompt_is_label or is_final_sum:
                _notify_kept(location, "totals", context)
        else:
            for column, cell in row.items():
                sums[column] += _parse_number(cell) or 0.0
        yield table_row


def _prompt_cells(row: dict[str, str], context: ReadContext) -> list[str]:
    return [cell.strip() for column, cell in row.items() if context.is_prompt_column(column)]


def _has_blank_prompt(row: dict[str, str], context: ReadContext) -> bool:
    """Return whether the row's prompt is blank. False without a prompt column, where a template makes the prompts."""
    return set(_prompt_cells(row, context)) == {""}


def _notify_kept(location: RowLocation, content: str, context: ReadContext) -> None:
    context.notify(f"{location} is read as data, but looks like a row of {content}. If it is one, remove it.")


def _leave_out(table_row: TableRow, content: str, context: ReadContext) -> None:
    location, row = table_row
    context.notify(
        f"{location} is left out as a row of {content}: {excerpt(list(row.values()), 80)}. If it is data, give the "
        "file as JSONL."
    )
    context.version_1_differences[f"{location} is now left out as a row of {content}"] = 1


def _is_units_row(row: dict[str, str], next_row: dict[str, str], context: ReadContext) -> bool:
    """Return whether a row has nothing but units, each of them above a number."""
    has_unit = False
    for column, cell in row.items():
        is_above_number = _NUMBER.fullmatch(next_row[column]) and not context.is_prompt_column(column)
        if is_above_number and _UNIT.fullmatch(cell.strip()) and not _NUMBER.fullmatch(cell):
            has_unit = True
        elif not _NO_UNIT.fullmatch(cell.strip()):
            return False
    return has_unit


def _has_total_label(row: dict[str, str]) -> bool:
    """Return whether a row has a word such as "Total", and no other text."""
    if not any(map(_TOTAL_LABEL.fullmatch, row.values())):
        return False
    texts = [cell for cell in row.values() if cell.strip(" -") and not _NUMBER.fullmatch(cell)]
    return len(texts) == 1


def _parse_number(cell: str) -> float | None:
    match = _NUMBER.fullmatch(cell)
    if not match:
        return None
    comma = "" if _THOUSANDS_COMMAS.fullmatch(match[1]) else "."
    try:
        return float(match[1].replace(",", comma))
    except ValueError:
        return None


def _has_column_sum(row: dict[str, str], sums: Mapping[str, float]) -> bool:
    """Return whether the row has the sum of some column. Other columns may hold a count or a mean."""
    numbers = {column: _parse_number(cell) for column, cell in row.items()}
    return any(
        number and math.isclose(number, sums[column], rel_tol=_TOTAL_TOLERANCE) for column, number in numbers.items()
    )
