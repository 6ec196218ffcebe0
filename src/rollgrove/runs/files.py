"""Reading and writing a run's files. Writes are atomic: a kill at any moment leaves the old state or the new one."""

import errno
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollgrove.errors import InputError, RunError
from rollgrove.utils.text import error_summary

_TEMPORARY_SUFFIX = ".scrap"


class DamagedFile(InputError):
    """A stored file that is missing or can't be parsed."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} is damaged: it {problem}. Restore it from a copy, or move {path.parent} away.")
        self.problem = f"{path.name} {problem}"


def to_json(value: Any, indent: int | None = None) -> str:
    """Return standard JSON with a final newline. NaN and infinity become null, also in nested dicts."""

    def replace_non_finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: replace_non_finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(replace_non_finite(value), indent=indent, allow_nan=False) + "\n"


def read_json(path: Path, supported_format: int) -> dict[str, Any]:
    """Read a JSON file that has a `format` version. Raise if it is damaged or comes from a newer release."""
    try:
        content: dict[str, Any] = json.loads(path.read_text("utf-8"))
        newer = content["format"] > supported_format
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(path, f"can't be read ({error_summary(error)})") from None
    if newer:
        raise InputError(f"{path} has format {content['format']}, from a newer rollgrove. Upgrade to open it.")
    return content


def read_object(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file is missing or empty."""
    content = _read_bytes(path)
    if not content.strip():
        return None
    record = _parse_object(content)
    if record is None:
        raise InputError(f"{path} is damaged: it can't be read as JSON. Restore it from a copy, or remove it.")
    return record


def read_lines(path: Path, *, skip_damaged: bool = False) -> list[dict[str, Any]]:
    """Return the objects in a JSONL file. An unfinished last line, which a kill can leave behind, is ignored."""
    records = []
    for number, line in enumerate(_read_bytes(path).split(b"\n")[:-1], 1):
        record = _parse_object(line)
        if record is not None:
            records.append(record)
        elif line.strip() and not skip_damaged:
            raise InputError(f"{path} is damaged: line {number} can't be read as JSON. Remove that line.")
    return records


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InputError(
            f"{path} can't be read ({error.strerror}). Check that it is a file which you may read."
        ) from None


def _parse_object(content: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Replace a file atomically, with a string or with the concatenation of several."""
    temporary = temporary_path(path)
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines([text] if isinstance(text, str) else text)
            _fsync(temporary)
            temporary.replace(path)
        finally:
            with suppress(OSError):  # on a full disk, half a file would take the room that is left
                temporary.unlink()


def write_lines(path: Path, records: Iterable[Any]) -> None:
    """Replace a JSONL file atomically."""
    write_text(path, map(to_json, records))


def append_line(path: Path, record: Any) -> None:
    """Append one record to a JSONL file, and flush it to disk."""
    with reporting_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(record))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to write into. It is renamed to `path` once all of its content is on disk."""
    temporary = temporary_path(path, "new")
    with reporting_write_errors(path):
        try:
            temporary.mkdir(parents=True)
            yield temporary
            sync_all(temporary)
            remove(path)
            temporary.rename(path)
            _fsync(path.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def sync_all(folder: Path) -> None:
    """Flush a folder and everything in it to disk."""
    for path in (*folder.rglob("*"), folder):
        _fsync(path)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it exists."""
    if path.is_dir():
        # Rename it first, so that a half-deleted folder never has the real name.
        _remove_temporary_folder(path.rename(temporary_path(path)))
    else:
        path.unlink(missing_ok=True)


def _remove_temporary_folder(path: Path) -> None:
    try:
        shutil.rmtree(path)
    except OSError as error:
        # NFS keeps a file while it is open, for example in `rollgrove export`. That must not end the run.
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):
            raise
        shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path) -> Path:
    """Rename a damaged file or folder, so that it is neither used, overwritten nor removed. Return its new path."""
    target = unused_damaged_name(path)
    with reporting_write_errors(target):
        return path.rename(target)


def unused_damaged_name(path: Path) -> Path:
    prefixes = itertools.chain(["damaged"], (f"damaged-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(f"{prefix}-{path.name}") for prefix in prefixes)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def is_temporary(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(_TEMPORARY_SUFFIX)


def remove_temporaries(folder: Path) -> None:
    """Remove the temporary files that a killed run left in a folder and its direct subfolders."""
    for path in filter(is_temporary, [*folder.glob(".*"), *folder.glob("*/.*")]):
        if path.is_dir():
            _remove_temporary_folder(path)
        else:
            path.unlink()


def temporary_path(path: Path, kind: str = "") -> Path:
    """Return a hidden path next to `path`. `kind` distinguishes several temporaries for the same path."""
    name = f"{path.name}.{kind}" if kind else path.name
    return path.with_name(f".{name}{_TEMPORARY_SUFFIX}")


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a RunError that tells the user how to continue."""
    try:
        yield
    except OSError as error:
        # safetensors reports the system's error only as text.
        is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        cure = (
            "Make room on that disk, or use a larger one"
            if is_full
            else "Check the folder, its disk and its permissions"
        )
        raise RunError(f"{path} can't be written: {error}. {cure}. What was saved earlier is intact.") from error
