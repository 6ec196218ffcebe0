"""One live run to a folder.

The kernel drops a file lock when its holder dies, so a dead run is no obstacle. Some cluster file systems keep such
locks to one host, have none, or keep them past a crash, so the holder also leaves a heartbeat in the file.
"""

import contextlib
import fcntl
import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rollgrove.errors import InputError

LOCK_NAME = ".lock"
_BEAT_SECONDS = 1.0
_MISSED_BEATS = 6


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path, host = folder / LOCK_NAME, socket.gethostname()
    with contextlib.ExitStack() as files:
        descriptor, refused = _try_lock(path, files)
        holder = path.read_text()
        kernel_knows = refused is not None and (not holder or holder.startswith(f"{host},"))
        live = refused if kernel_knows else bool(holder) and _beats(path, holder)
        if refused and not live:  # NFS keeps a crashed host's lock, but only on the old file
            path.unlink()
            descriptor, live = _try_lock(path, files)
        if live:
            raise InputError(
                f"output is {folder}, which a live run is using ({holder.rpartition(',')[0] or 'just starting'}). "
                "Stop that run, or choose another output."
            )
        with _heartbeat(descriptor, f"{host}, process {os.getpid()}"):
            yield


def _try_lock(path: Path, files: contextlib.ExitStack) -> tuple[int, bool | None]:
    """The open file, and whether another holds its lock. That is None on a file system without locks."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    files.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return descriptor, True if isinstance(error, BlockingIOError) else None
    return descriptor, False


def _beats(path: Path, seen: str) -> bool:
    for _ in range(_MISSED_BEATS):
        time.sleep(_BEAT_SECONDS)
        if (now := path.read_text()) != seen:
            return bool(now)
    return False


@contextlib.contextmanager
def _heartbeat(descriptor: int, holder: str) -> Iterator[None]:
    released, numbers = threading.Event(), itertools.count()

    def beat() -> None:
        with contextlib.suppress(OSError):  # a full disk is for the next real write to report
            os.pwrite(descriptor, f"{holder}, {next(numbers):012}".encode(), 0)
            os.fsync(descriptor)

    def keep_beating() -> None:
        while not released.wait(_BEAT_SECONDS):
            beat()

    os.ftruncate(descriptor, 0)
    beat()
    thread = threading.Thread(target=keep_beating, name="rollgrove-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        os.ftruncate(descriptor, 0)
