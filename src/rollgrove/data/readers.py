"""Rows from wherever the config points."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollgrove.config import FROM_PYTHON
from rollgrove.data.arithmetic import arithmetic
from rollgrove.errors import InputError
from rollgrove.text import detect_encoding, excerpt

_BUILT_IN = {"builtin:arithmetic/train": "train", "builtin:arithmetic/test": "test"}


class Record(NamedTuple):
    where: str
    """File and line, for messages."""
    row: Mapping[str, Any]


def read_rows(key: str, source: str) -> Iterator[Record]:
    if source in _BUILT_IN:
        return given_rows(source, arithmetic(_BUILT_IN[source]))
    if source == FROM_PYTHON:
        raise InputError(f"this run's {key} was a Python object. Pass it again, or set {key} to a file.")
    if not Path(source).is_file():
        raise InputError(f"{key} is {source}, but there is no such file (looked from {Path.cwd()}).")
    return _json_lines(Path(source))


def given_rows(name: str, rows: Iterable[Any]) -> Iterator[Record]:
    for index, row in enumerate(rows):
        yield _record(f"{name}[{index}]", row)


def _json_lines(path: Path) -> Iterator[Record]:
    try:
        with path.open(encoding=detect_encoding(lambda: path.open("rb"))) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _record(f"{path}, line {number}", json.loads(line))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {number} is not JSON: {error.msg}. Write one object on each line.") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} can't be read: {error}. Save it as UTF-8.") from None


def _record(where: str, row: object) -> Record:
    if not isinstance(row, Mapping):
        raise InputError(
            f'{where} is {excerpt(row, 80)}, but a row is an object like {{"prompt": ..., "answer": ...}}.'
        )
    return Record(where, row)
