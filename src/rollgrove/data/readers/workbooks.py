"""Reading one sheet of an Excel workbook (.xlsx). Every cell becomes text, as in a CSV file."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import openpyxl

from rollgrove.data.readers import tables
from rollgrove.data.readers.context import ReadContext
from rollgrove.data.records import RowLocation, SourceRow
from rollgrove.errors import InputError
from rollgrove.utils.text import error_summary, excerpt, format_bytes

_MAX_UNPACKED_BYTES = 2 * 10**9
# Excel shows at most this many digits of a number, so 0.1 + 0.2 is 0.3.
_SIGNIFICANT_DIGITS = 15
# The parts of a number format that are printed as they are.
_LITERAL_IN_FORMAT = re.compile(r'"[^"]*"|\\.')
# A workbook stores a carriage return as _x000D_.
_LINE_END = re.compile(r"(?:_x000D_|\r)\n?")


def read_workbook(path: Path, sheet_name: str | None, context: ReadContext) -> Iterator[SourceRow]:
    """Yield the rows of the sheet `sheet_name`, or by default of the one visible sheet that has prompts."""
    name, lines = _load_sheet(path, sheet_name, context)
    header = _find_header(lines[: tables.HEADER_SEARCH_LINES], context)
    if header is None:
        raise InputError(f"{name} has nothing in its first {tables.HEADER_SEARCH_LINES} rows.")
    for location, row in tables.without_units_and_totals(_named_rows(name, lines, header, context), context):
        yield SourceRow(location, row, location.number / len(lines))


def _named_rows(
    name: str, lines: list[list[str]], header: tables.HeaderCandidate, context: ReadContext
) -> Iterator[tables.TableRow]:
    header_number = header.line_index + 1
    columns = tables.checked_header(RowLocation(name, "row", header_number), header.cells)
    for number, cells in enumerate(lines[header_number:], header_number + 1):
        trimmed = tables.trim_cells(cells)
        tables.notify_decimal_commas(name, trimmed, context, has_thousands_commas=True)
        if any(trimmed[len(columns) :]):
            context.notify(f"{name} has cells to the right of its last named column. They are not read.")
        if not tables.is_blank_or_header(trimmed[: len(columns)], columns):
            yield RowLocation(name, "row", number), tables.name_cells(columns, cells)


def _find_header(lines: list[list[str]], context: ReadContext) -> tables.HeaderCandidate | None:
    if not any(map(any, lines)):
        return None
    width = max(map(len, lines))
    candidates = [
        tables.HeaderCandidate(index, cells + [""] * (width - len(cells))) for index, cells in enumerate(lines)
    ]
    return tables.choose_header([line for line in candidates if any(line.cells)], context.is_prompt_column)


def _load_sheet(path: Path, sheet_name: str | None, context: ReadContext) -> tuple[str, list[list[str]]]:
    """Return the sheet's name for messages, and the text of its cells by row."""
    try:
        # openpyxl warns about features that it could not save again, and refuses a path with another suffix.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            _check_size(path, file)
            # One view of a workbook has the formulas, and the other has their stored results.
            with _open(file, data_only=True) as results, _open(file, data_only=False) as formulas:
                title = _choose_sheet(path, results, sheet_name, context)
                name = f"{path}:{title}"
                return name, _read_cells(name, results[title], formulas[title], context)
    except InputError:
        raise
    except Exception as error:  # the zip and XML parsers and openpyxl each raise their own exception types
        raise InputError(
            f"{path} is a zip archive, but not an .xlsx workbook that can be read. Unpack it, or save it again as "
            f".xlsx or CSV. ({error_summary(error)})"
        ) from None


def _check_size(path: Path, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > _MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {format_bytes(size)}, and the limit for a workbook is "
            f"{format_bytes(_MAX_UNPACKED_BYTES)}. Give the rows as JSONL, Parquet or CSV."
        )


@contextlib.contextmanager
def _open(file: IO[bytes], *, data_only: bool) -> Iterator[Any]:
    workbook: Any = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
    with contextlib.closing(workbook):
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs store a wrong size, and openpyxl would stop reading there
        yield workbook


def _choose_sheet(path: Path, workbook: Any, sheet_name: str | None, context: ReadContext) -> str:
    titles: list[str] = [sheet.title for sheet in workbook.worksheets]
    if sheet_name is not None:
        for title in titles:
            if title.casefold() == sheet_name.casefold():
                return title
        raise InputError(f"{path} has no sheet {excerpt(sheet_name)}. Its sheets are {', '.join(titles)}.")

    headers = {}
    for sheet in workbook.worksheets:
        first_rows = itertools.islice(sheet.iter_rows(), tables.HEADER_SEARCH_LINES)
        header = _find_header([[_cell_text(cell) for cell in cells] for cells in first_rows], context)
        if header and sheet.sheet_state == "visible":
            headers[str(sheet.title)] = header
    with_prompt = [title for title, header in headers.items() if any(map(context.is_prompt_column, header.cells))]
    with_several_cells = [title for title, header in headers.items() if header.has_several_cells]

    chosen = with_prompt or with_several_cells or list(headers) or titles[:1]
    if len(chosen) > 1:  # they may be the training set and the test set
        raise InputError(
            f"{path} has the sheets {', '.join(chosen)}, and each could be the data. Name one, as in "
            f"{path}:{chosen[0]}, or give a list of several."
        )
    if len(headers) > 1:
        context.notify(f"of the sheets in {path}, only {chosen[0]} is read. To read another, write {path}:SHEET.")
    return chosen[0]


def _read_cells(name: str, results: Any, formulas: Any, context: ReadContext) -> list[list[str]]:
    """Return the text of a sheet's cells by row. `results` and `formulas` are the two views of that sheet."""
    lines = []
    formula_results = set()
    first_date = None
    for cells, formula_cells in zip(results.iter_rows(), formulas.iter_rows(), strict=True):
        for cell, formula_cell in zip(cells, formula_cells, strict=True):
            if cell.data_type == "e":
                raise InputError(f"{name}, cell {cell.coordinate} has the error {cell.value}. Correct or clear it.")
            if formula_cell.data_type == "f":
                if cell.value is None and cell.data_type != "str":  # "str" means that the result is an empty text
                    raise InputError(
                        f"{name}, cell {cell.coordinate} has a formula whose result is not stored in the file. Open "
                        "the workbook in Excel or LibreOffice, and save it again."
                    )
                formula_results.add(_cell_text(cell))
            if first_date is None and isinstance(cell.value, datetime.date):
                first_date = cell
        lines.append([_cell_text(cell) for cell in cells])

    if formula_results == {"0"}:
        context.notify(
            f"every formula in {name} has the stored result 0. Some programs write that without calculating. If it is "
            "wrong, recalculate the workbook in Excel or LibreOffice, and save it again."
        )
    if first_date is not None:
        context.notify(
            f"{name} has dates, such as {_cell_text(first_date)} in cell {first_date.coordinate}. If you typed a "
            "fraction such as 1/2 there, format the column as text and type it again."
        )
    return lines


def _cell_text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool() as truth:
            return str(truth).upper()
        case int() | float() as number:
            return _number_text(number, cell.number_format)
        case datetime.datetime() as moment:
            return moment.isoformat(" ").removesuffix(" 00:00:00")
        case datetime.timedelta() as duration:
            minutes, seconds = divmod(round(abs(duration.total_seconds())), 60)
            sign = "-" if duration.days < 0 else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case value:
            return _LINE_END.sub("\n", str(value))


def _number_text(number: float, number_format: str) -> str:
    """Return a number in plain digits. Of its format, only a percent sign and leading zeros are applied."""
    digits = Decimal(number if isinstance(number, int) else f"{number:.{_SIGNIFICANT_DIGITS}g}")
    if "%" in _LITERAL_IN_FORMAT.sub("", number_format):
        return f"{digits.scaleb(2):f}%"
    if set(number_format) == {"0"} and number >= 0:
        return f"{digits:f}".zfill(len(number_format))
    return f"{digits:f}"
