"""One file of rows, in whichever format its content shows."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from rollgrove.data.readers.csv_files import table_rows
from rollgrove.data.readers.json_files import json_array, json_lines
from rollgrove.data.records import RowLocation, SourceRow, checked_row
from rollgrove.errors import InputError
from rollgrove.utils.text import detect_encoding, error_summary

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


def read_file(path: Path, names_prompt: Callable[[str], bool], notify: Callable[[str], None]) -> Iterator[SourceRow]:
    try:
        with path.open("rb") as raw:
            head, size = raw.peek(32), max(1, path.stat().st_size)
            for magic, kind in _OTHER_FORMATS.items():
                if head.startswith(magic):
                    raise InputError(f"{path} is {kind}. Give the rows as JSONL, JSON, Parquet, CSV or TSV.")
            if head.startswith(b"PAR1"):
                yield from _parquet(path)
                return

            def opened(stream: IO[bytes]) -> IO[bytes]:
                return cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if head.startswith(b"\x1f\x8b") else stream

            encoding = detect_encoding(opened(raw))
            raw.seek(0)
            # A stray byte becomes a surrogate, which the row's check reports with its line.
            with io.TextIOWrapper(opened(raw), encoding, errors="surrogateescape") as file:
                opening = file.read(1 << 16).lstrip()[:1]
                file.seek(0)
                if ".parquet" in path.suffixes:
                    raise InputError(f"{path} is not a Parquet file. If it is one in an archive, unpack it.")
                if {".csv", ".tsv"} & set(map(str.lower, path.suffixes)) or not _is_json(path, opening):
                    rows = table_rows(str(path), file, names_prompt, notify)
                else:
                    rows = (json_array if opening == "[" else json_lines)(str(path), file)
                for place, row in rows:
                    yield checked_row(place, row, raw.tell() / size)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} can't be read, or is damaged or incomplete. ({error_summary(error)})") from None


def _is_json(path: Path, opening: str) -> bool:
    return opening in ("{", "[") or any("json" in suffix.lower() for suffix in path.suffixes)


def _parquet(path: Path) -> Iterator[SourceRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            total = file.metadata.num_rows
            rows = (row for batch in file.iter_batches(batch_size=256) for row in _as_rows(batch))
            for number, row in enumerate(rows, 1):
                yield checked_row(RowLocation(str(path), "row", number), row, number / total)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is damaged or incomplete. ({error_summary(error)})") from None


def _as_rows(batch: Any) -> list[dict[str, Any]]:
    import pyarrow

    # By way of text, or a float32 0.1 would become 0.10000000149.
    columns = [c.cast("string").cast("float64") if c.type == pyarrow.float32() else c for c in batch.columns]
    rows: list[dict[str, Any]] = pyarrow.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
    return rows
