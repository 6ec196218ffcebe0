"""Writing a folder that the user has named: it appears whole or not at all, and it never replaces anything."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollgrove.errors import InputError
from rollgrove.runs import files
from rollgrove.runs.folder import writable_folder
from rollgrove.runs.lock import locked


def check_new_output(output: str | os.PathLike[str]) -> Path:
    """Return `output` as an absolute path. Raise InputError unless it is a new or an empty folder."""
    if not os.fspath(output):
        raise InputError("the output has an empty name. Name a new folder.")
    if os.path.isfile(os.path.expanduser(output)):  # noqa: PTH111, PTH113 (os.path never raises)
        raise InputError(f"{os.fspath(output)} already exists, and is never overwritten. Name a new folder.")
    path = writable_folder(os.fspath(output)).resolve()
    if path.exists() and any(path.iterdir()):
        raise InputError(f"{path} already exists, and is never overwritten. Name a new folder.")
    if path.exists() and (path == Path.cwd() or path.is_mount()):
        raise InputError(f"{path} is in use, so the finished folder can't take its place. Name a new folder inside it.")
    writable_folder(path.parent)
    return path


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to write into. It is renamed to `path` once all of its content is on disk.

    A process that is killed leaves the hidden folder behind. The next call with the same `path` removes it.
    """
    staging = files.temporary_path(path, "new")
    content = staging / "content"
    with files.reporting_write_errors(path), ExitStack() as stack:
        staging.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(locked(staging))
        except InputError:
            raise InputError(f"another process is writing {path}. Wait for it, or name another folder.") from None
        try:
            shutil.rmtree(content, ignore_errors=True)
            content.mkdir()
            yield content
            files.sync_all(content)
            check_new_output(path)
            content.rename(path)  # This replaces only an empty folder, whatever has happened since the check.
        finally:
            shutil.rmtree(content, ignore_errors=True)
            stack.close()  # NFS keeps a folder while a file in it is open.
            shutil.rmtree(staging, ignore_errors=True)
