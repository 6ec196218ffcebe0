"""The lock that keeps two active runs from using the same folder.

The kernel releases a file lock (flock) when its holder dies, so a dead run never blocks a new one. But on some cluster
file systems, locks work only within one host, are not supported, or outlive a crash. So the holder also writes a
heartbeat into the lock file, in the form `host, process PID, counter`.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

import psutil

from rollgrove.errors import InputError
from rollgrove.runs.files import reporting_write_errors

logger = logging.getLogger(__name__)

LOCK_NAME = ".lock"
_HEARTBEAT_SECONDS = 1.0
_MAX_MISSED_HEARTBEATS = 6
# The clocks of two hosts that share a file system differ by less than this.
_MAX_CLOCK_DIFFERENCE_SECONDS = 600


class _LockResult(Enum):
    ACQUIRED = auto()
    HELD_BY_OTHER = auto()
    UNSUPPORTED = auto()
    """The file system has no locks."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. Raise InputError if an active run already holds it."""
    path = folder / LOCK_NAME
    host = socket.gethostname()
    with contextlib.ExitStack() as open_files:
        descriptor, result = _try_lock(path, open_files)
        holder = path.read_text(errors="replace")

        holder_is_remote = bool(holder) and not holder.startswith(f"{host},")
        outlives_holder = result is _LockResult.HELD_BY_OTHER and _has_exited(holder)
        if result is _LockResult.UNSUPPORTED or holder_is_remote or outlives_holder:
            # The result of flock can't be trusted here, so watch the heartbeat.
            in_use = bool(holder) and _has_heartbeat(path, holder)
        else:
            in_use = result is _LockResult.HELD_BY_OTHER

        if result is _LockResult.HELD_BY_OTHER and not in_use:
            # NFS keeps the lock of a crashed host. That lock belongs to the old file, so a new file is free of it.
            logger.info("replacing the stale lock file %s", path)
            path.unlink()
            descriptor, result = _try_lock(path, open_files)
            in_use = result is _LockResult.HELD_BY_OTHER

        if in_use:
            raise InputError(
                f"output is {folder}, which a live run is using ({holder.rpartition(',')[0] or 'just starting'}). "
                "Stop that run, or choose another output."
            )
        with _heartbeat(descriptor, f"{host}, process {os.getpid()}"):
            yield


def _has_exited(holder: str) -> bool:
    """Return whether the holder's process is gone. A process that its reward has forked may still keep the lock."""
    match = re.search(r", process (\d{1,9}),", holder)
    return match is not None and not psutil.pid_exists(int(match[1]))


def is_in_use(folder: Path) -> bool:
    """Return whether an active run holds the folder. This only reads, and may watch the lock for a few seconds."""
    path = folder / LOCK_NAME
    try:
        holder = path.read_text()
        is_recent = time.time() - path.stat().st_mtime < _MAX_CLOCK_DIFFERENCE_SECONDS
        return bool(holder) and is_recent and _has_heartbeat(path, holder)
    except (OSError, UnicodeError):
        return False


def _try_lock(path: Path, open_files: contextlib.ExitStack) -> tuple[int, _LockResult]:
    """Open the lock file and try to lock it without waiting. Return its file descriptor and the result."""
    with reporting_write_errors(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    open_files.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return descriptor, _LockResult.HELD_BY_OTHER
    except OSError:
        return descriptor, _LockResult.UNSUPPORTED
    # Closing the file is not enough, since a process that a reward has forked may have it open too.
    open_files.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    return descriptor, _LockResult.ACQUIRED


def _has_heartbeat(path: Path, initial_content: str) -> bool:
    """Watch the lock file for a few seconds, and return whether its holder is still writing to it."""
    holder = initial_content.rpartition(",")[0]
    timeout = _MAX_MISSED_HEARTBEATS * _HEARTBEAT_SECONDS
    logger.info("waiting up to %.0f s for a heartbeat in %s from %s", timeout, path, holder)
    is_alive = False
    for _ in range(_MAX_MISSED_HEARTBEATS):
        time.sleep(_HEARTBEAT_SECONDS)
        content = path.read_text(errors="replace")
        if content != initial_content:
            is_alive = bool(content)  # an empty file means that the holder has released the lock
            break
    logger.info("the run on %s is %s", holder, "still active" if is_alive else "no longer active")
    return is_alive


@contextlib.contextmanager
def _heartbeat(descriptor: int, holder: str) -> Iterator[None]:
    """Write a heartbeat to the lock file from a background thread, and empty the file on exit."""
    released = threading.Event()
    counter = itertools.count()

    def write_heartbeat() -> None:
        with contextlib.suppress(OSError):  # if the disk is full, the next real write reports it
            os.pwrite(descriptor, f"{holder}, {next(counter):012}".encode(), 0)
            os.fsync(descriptor)

    def write_until_released() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            write_heartbeat()

    os.ftruncate(descriptor, 0)
    write_heartbeat()
    thread = threading.Thread(target=write_until_released, name="rollgrove-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        os.ftruncate(descriptor, 0)
