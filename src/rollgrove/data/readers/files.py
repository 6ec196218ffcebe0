"""Reading one data file. Its format, compression and encoding are detected from its content and its name."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from rollgrove.data.readers.csv_files import read_csv
from rollgrove.data.readers.json_files import read_json_array, read_json_lines
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.text import detect_encoding, error_summary

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz")
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"
_PREVIEW_CHARACTERS = 1 << 16
# Formats that are recognized by their first bytes only to give a clear error.
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


def read_file(
    path: Path, is_prompt_column: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[SourceRow]:
    """Yield the rows of a JSONL, JSON, Parquet, CSV or TSV file. See `read_csv` for the two callbacks."""
    try:
        with path.open("rb") as raw:
            first_bytes = raw.peek(32)
            size = max(1, path.stat().st_size)
            for magic, description in _UNSUPPORTED_FORMATS.items():
                if first_bytes.startswith(magic):
                    raise InputError(f"{path} is {description}. Give the rows as JSONL, JSON, Parquet, CSV or TSV.")
            if first_bytes.startswith(_PARQUET_MAGIC):
                yield from _read_parquet(path)
                return

            with _open_text(raw, is_gzip=first_bytes.startswith(_GZIP_MAGIC)) as file:
                for location, row in _read_text_rows(path, file, is_prompt_column, notify):
                    yield checked_row(location, row, raw.tell() / size)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} can't be read, or is damaged or incomplete. ({error_summary(error)})") from None


def _open_text(raw: IO[bytes], is_gzip: bool) -> IO[str]:
    """Return the decompressed and decoded content of a binary file."""

    def decompressed() -> IO[bytes]:
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_gzip else raw

    encoding = detect_encoding(decompressed())
    raw.seek(0)
    # An invalid byte becomes a surrogate character, which the row validation later reports with its line number.
    return io.TextIOWrapper(decompressed(), encoding, errors="surrogateescape")


def _read_text_rows(
    path: Path, file: IO[str], is_prompt_column: Callable[[str], bool], notify: Callable[[str], None]
) -> Iterator[tuple[RowLocation, Any]]:
    """Choose the reader for a text file, from its suffixes and its first character."""
    first_character = file.read(_PREVIEW_CHARACTERS).lstrip()[:1]
    file.seek(0)
    if ".parquet" in path.suffixes:
        raise InputError(f"{path} is not a Parquet file. If it is one in an archive, unpack it.")

    suffixes = [suffix.lower() for suffix in path.suffixes]
    looks_like_json = first_character in ("{", "[") or any("json" in suffix for suffix in suffixes)
    if ".csv" in suffixes or ".tsv" in suffixes or not looks_like_json:
        return read_csv(str(path), file, is_prompt_column, notify)
    if first_character == "[":
        return read_json_array(str(path), file)
    return read_json_lines(str(path), file)


def _read_parquet(path: Path) -> Iterator[SourceRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            total = file.metadata.num_rows
            rows = (row for batch in file.iter_batches(batch_size=256) for row in _batch_to_rows(batch))
            for number, row in enumerate(rows, 1):
                yield checked_row(RowLocation(str(path), "row", number), row, number / total)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged or incomplete. ({error_summary(error)})") from None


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
