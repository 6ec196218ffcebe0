"""Reading and writing a run's files. Writes are atomic: a kill at any moment leaves the old state or the new one."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollgrove.errors import InputError, RunError

_TEMPORARY_SUFFIX = ".scrap"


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
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it, or move {path.parent} away.") from None
    if newer:
        raise InputError(f"{path} has format {content['format']}, from a newer rollgrove. Upgrade to open it.")
    return content


def read_object(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if the file is missing or empty."""
    objects = _read_objects(path, split=lambda text: [text])
    return objects[0] if objects else None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Return the objects in a JSONL file. An unfinished last line, which a kill can leave behind, is ignored."""
    return _read_objects(path, split=lambda text: text.split("\n")[:-1])


def _read_objects(path: Path, split: Callable[[str], list[str]]) -> list[dict[str, Any]]:
    try:
        objects = [json.loads(part) for part in split(path.read_text("utf-8-sig")) if part.strip()]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} can't be read as JSON ({error}). Remove the damaged line.") from None
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{path} has a line that is not a JSON object. Remove that line.")
    return objects


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Replace a file atomically, with a string or with the concatenation of several."""
    temporary = temporary_path(path)
    with _reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        _fsync(temporary)
        temporary.replace(path)


def write_lines(path: Path, records: Iterable[Any]) -> None:
    """Replace a JSONL file atomically."""
    write_text(path, map(to_json, records))


def append_line(path: Path, record: Any) -> None:
    """Append one record to a JSONL file, and flush it to disk."""
    with _reporting_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(record))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to write into. It is renamed to `path` once all of its content is on disk."""
    temporary = temporary_path(path, "new")
    with _reporting_write_errors(path):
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
        shutil.rmtree(path.rename(temporary_path(path)))
    else:
        path.unlink(missing_ok=True)


def is_temporary(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(_TEMPORARY_SUFFIX)


def remove_temporaries(folder: Path) -> None:
    """Remove the temporary files that a killed run left in a folder and its direct subfolders."""
    for path in filter(is_temporary, [*folder.glob(".*"), *folder.glob("*/.*")]):
        if path.is_dir():
            shutil.rmtree(path)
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
def _reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a RunError that tells the user how to continue."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path} can't be written: {error}. Earlier checkpoints are intact: make room, and run the same command "
            "to resume."
        ) from error
