"""Reading one data file. Its format, compression and encoding are detected from its content and its name."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from rollgrove.data.readers.context import ReadContext
from rollgrove.data.readers.csv_files import read_csv
from rollgrove.data.readers.json_files import read_json_array, read_json_lines
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.encoding import find_encoding
from rollgrove.utils.text import error_summary

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz", *WORKBOOK_SUFFIXES)
_FORMAT_HINT = "Give the rows as JSONL, JSON, Parquet, CSV, TSV or .xlsx."
_ZIP_MAGIC = b"PK\x03\x04"
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_PREVIEW_CHARACTERS = 1 << 16
_PARQUET_BUFFER_BYTES = 1 << 20
_PARQUET_BATCH_BYTES = 8 << 20
_PARQUET_BATCH_ROWS = 256
# The first release read every file without a byte order mark as one of these.
_VERSION_1_CODECS = ("utf-8", "utf-16", "cp1252")
# Formats that are recognized by their first bytes only to give a clear error.
_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old .xls format, or one with a password",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


def read_file(path: Path, context: ReadContext, sheet: str | None = None) -> Iterator[SourceRow]:
    """Yield the rows of a JSONL, JSON, Parquet, CSV or TSV file, or of one sheet of a workbook."""
    try:
        with path.open("rb") as raw:
            first_bytes = raw.peek(32)
            for magic, description in _UNSUPPORTED_FORMATS.items():
                if first_bytes.startswith(magic):
                    raise InputError(f"{path} is {description}. {_FORMAT_HINT}")

            if first_bytes.startswith(_ZIP_MAGIC):
                from rollgrove.data.readers.workbooks import read_workbook  # openpyxl is slow to import

                context.notify_encoding_unused()
                yield from read_workbook(path, sheet, context)
            elif sheet is not None:
                raise InputError(f"{path} is not a workbook, so it has no sheet {sheet}.")
            elif first_bytes.startswith(_PARQUET_MAGIC):
                context.notify_encoding_unused()
                yield from _read_parquet(path)
            else:
                yield from _read_text_file(path, raw, first_bytes.startswith(_GZIP_MAGIC), context)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} can't be read, or is damaged or incomplete. ({error_summary(error)})") from None


def _read_text_file(path: Path, raw: IO[bytes], is_gzip: bool, context: ReadContext) -> Iterator[SourceRow]:
    if ".parquet" in path.suffixes:
        raise InputError(f"{path} is not a Parquet file. If it is one in an archive, unpack it.")
    size = max(1, path.stat().st_size)
    content = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_gzip else raw
    codec = _choose_codec(path, content, context)
    content.seek(0)
    is_declared = codec == context.encoding
    # With surrogateescape, the row validation later reports an invalid byte with its line number.
    errors = "strict" if is_declared else "surrogateescape"
    try:
        with io.TextIOWrapper(content, codec, errors) as file:
            for location, row in _read_text_rows(path, file, context):
                yield checked_row(location, row, raw.tell() / size)
    except UnicodeError as error:
        problem = str(error)
        if isinstance(error, UnicodeDecodeError):
            problem = f"{error.reason} near {error.object[max(0, error.start - 20) : error.end + 10]!r}"
        if is_declared:
            raise InputError(
                f"data.encoding is {codec}, but {path} is not valid in that encoding ({problem}). Set it to the "
                "file's encoding, or leave it out."
            ) from None
        raise InputError(f"{path} is damaged or incomplete, or is not in the encoding {codec} ({problem}).") from None


def _choose_codec(path: Path, content: IO[bytes], context: ReadContext) -> str:
    """Return the codec to read a text file with. `rollgrove plan` shows the notices, which name a legacy encoding."""
    encoding = find_encoding(content, context.encoding)
    if encoding is None:
        raise InputError(
            f"{path} is not UTF-8, and its encoding can't be detected. If it is text, set data.encoding, or save it "
            f"as UTF-8. {_FORMAT_HINT}"
        )

    family = _codec_family(encoding.codec)
    if encoding.is_guess:
        context.notify(
            f"{path} is not UTF-8, and is read as {encoding.codec}. This is a guess: if "
            f"{encoding.example!r} looks wrong, set data.encoding."
        )
    elif context.encoding and family != _codec_family(context.encoding):
        context.notify(f"data.encoding: no effect on {path}, which is {family.upper()}.")
    elif context.encoding and family != "utf-8":
        context.notify(f"{path} is read as {context.encoding}, from data.encoding.")
    if family not in _VERSION_1_CODECS and (encoding.is_guess or encoding.codec == context.encoding):
        context.version_1_differences[f"{path} is not UTF-8, and is now read as {encoding.codec}"] = 0
    return encoding.codec


def _codec_family(codec: str) -> str:
    """Return a codec's standard name, without the byte order and the byte order mark."""
    return codecs.lookup(codec).name.removesuffix("-sig").removesuffix("-le").removesuffix("-be")


def _read_text_rows(path: Path, file: IO[str], context: ReadContext) -> Iterator[tuple[RowLocation, Any]]:
    """Choose the reader for a text file, from its suffixes and its first character."""
    first_character = file.read(_PREVIEW_CHARACTERS).lstrip()[:1]
    file.seek(0)

    suffixes = [suffix.lower() for suffix in path.suffixes]
    looks_like_json = first_character in ("{", "[") or any("json" in suffix for suffix in suffixes)
    if ".csv" in suffixes or ".tsv" in suffixes or not looks_like_json:
        return read_csv(str(path), file, context)
    if first_character == "[":
        return read_json_array(str(path), file, context)
    return read_json_lines(str(path), file, context)


def _read_parquet(path: Path) -> Iterator[SourceRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            total = file.metadata.num_rows
            rows = (row for batch in _parquet_batches(file) for row in _batch_to_rows(batch))
            for number, row in enumerate(rows, 1):
                yield checked_row(RowLocation(str(path), "row", number), row, number / total)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged or incomplete. ({error_summary(error)})") from None


def _parquet_batches(file: Any) -> Iterator[Any]:
    """Yield the rows in batches of bounded size. One row group with images can take many GB."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting_rows = _PARQUET_BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        yield from file.iter_batches(max(1, min(_PARQUET_BATCH_ROWS, fitting_rows)), row_groups=[index])


def _batch_to_rows(batch: Any) -> list[dict[str, Any]]:
    """Convert a pyarrow RecordBatch to one dict per row."""
    import pyarrow

    columns = []
    for column in batch.columns:
        if column.type == pyarrow.float32():
            # Convert through text. Otherwise the float32 value 0.1 would become 0.10000000149.
            column = column.cast("string").cast("float64")
        columns.append(column)
    rows: list[dict[str, Any]] = pyarrow.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
    return rows
