"""Writing so that a kill at any moment leaves either the old state or the new."""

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
    """Strict JSON, in which a number that isn't finite becomes null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent, allow_nan=False) + "\n"


def read_json(path: Path, supported_format: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text("utf-8"))
        newer = content["format"] > supported_format
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it, or move {path.parent} away.") from None
    if newer:
        raise InputError(f"{path} has format {content['format']}, from a newer rollgrove. Upgrade to open it.")
    return content


def read_object(path: Path) -> dict[str, Any] | None:
    """Of a JSON file that may not be there."""
    return next(iter(_objects(path, lambda text: [text])), None)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a JSONL file, since a kill can leave the last one cut short."""
    return _objects(path, lambda text: text.split("\n")[:-1])


def _objects(path: Path, split: Callable[[str], list[str]]) -> list[dict[str, Any]]:
    try:
        lines = [json.loads(line) for line in split(path.read_text("utf-8-sig")) if line.strip()]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} can't be read as JSON ({error}). Remove the damaged line.") from None
    if not all(isinstance(line, dict) for line in lines):
        raise InputError(f"{path} has a line that is not a JSON object. Remove that line.")
    return lines


def write_text(path: Path, text: str | Iterable[str]) -> None:
    temporary = temporary_path(path)
    with _reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        _sync(temporary)
        temporary.replace(path)


def write_lines(path: Path, lines: Iterable[Any]) -> None:
    write_text(path, map(to_json, lines))


def append_line(path: Path, line: Any) -> None:
    with _reporting(path), path.open("a", encoding="utf-8") as file:
        file.write(to_json(line))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` once all of it is on disk."""
    temporary = temporary_path(path, "new")
    with _reporting(path):
        try:
            temporary.mkdir(parents=True)
            yield temporary
            sync_all(temporary)
            remove(path)
            temporary.rename(path)
            _sync(path.parent)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path.rename(temporary_path(path)))  # renamed first, so that half a folder never has the real name
    else:
        path.unlink(missing_ok=True)


def is_temporary(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(_TEMPORARY_SUFFIX)


def remove_temporaries(folder: Path) -> None:
    for path in filter(is_temporary, [*folder.glob(".*"), *folder.glob("*/.*")]):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def temporary_path(path: Path, kind: str = "") -> Path:
    return path.with_name(f".{path.name}{kind and '.'}{kind}{_TEMPORARY_SUFFIX}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path} can't be written: {error}. Earlier checkpoints are intact: make room, and run the same command "
            "to resume."
        ) from error
