"""Measure what all processes of a sandbox use together. The kernel's resource limits are each for one process.

Control groups could do this, but most users can't create them.
"""

import contextlib
import os
import sys
import time
from collections.abc import Sequence

import psutil

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox.result import Limit

INTERVAL_SECONDS = 0.05
_BYTES_PER_FILE = 1024  # about what the kernel needs for an empty file
_BUSY_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


class Meter:
    """The meter of one program.

    Its clock counts the program's CPU time, and the time in which all of its threads sleep. It stops while the program
    waits for a core or for the disk, so a busy machine does not make a right answer too slow.
    """

    def __init__(self, config: SandboxConfig, session: int, launcher: int, tmpfs: str | None) -> None:
        self._config = config
        self._session = session
        self._launcher = launcher
        self._tmpfs = tmpfs
        self._seconds = 0.0
        self._cpu_seconds = 0.0
        self._last_reading = time.monotonic()

    def exceeded_limit(self) -> Limit | None:
        """Return a limit that the program has exceeded. A reading is made only once per interval."""
        elapsed = time.monotonic() - self._last_reading
        if elapsed < INTERVAL_SECONDS:
            return None
        self._last_reading += elapsed

        processes = []
        cpu_seconds = 0.0
        num_threads = 0
        is_busy = False
        for pid in session_members(self._session):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                times = process.cpu_times()
                cpu_seconds += times.children_user + times.children_system
                is_busy = is_busy or _is_busy(process)
                if pid not in (self._session, self._launcher):
                    cpu_seconds += times.user + times.system
                    num_threads += process.num_threads()
                    processes.append(process)

        # After a long gap, as when the job was suspended, nothing is known about most of that time.
        sleep_seconds = 0.0 if is_busy else min(elapsed, 4 * INTERVAL_SECONDS)
        self._seconds += max(cpu_seconds - self._cpu_seconds, sleep_seconds)
        self._cpu_seconds = max(cpu_seconds, self._cpu_seconds)
        if self._seconds > self._config.timeout_s:
            return "time"
        if num_threads > self._config.max_processes:
            return "processes"
        if _uses_more_memory(processes, self._config.max_memory_bytes - self._file_bytes()):
            return "memory"
        return None

    def _file_bytes(self) -> int:
        if self._tmpfs is None:
            return 0
        try:
            usage = os.statvfs(f"/proc/{self._launcher}/root{self._tmpfs}")
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # each is possible while the launcher ends
            return 0
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * _BYTES_PER_FILE


def session_members(session: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):  # the process has ended meanwhile
            if os.getsid(pid) == session:
                members.append(pid)
    return members


def _is_busy(process: psutil.Process) -> bool:
    if sys.platform != "linux" or process.num_threads() == 1:
        return process.status() in _BUSY_STATES
    for thread in process.threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(thread.id).status() in _BUSY_STATES:
                return True
    return False


def _uses_more_memory(processes: Sequence[psutil.Process], limit: int) -> bool:
    """The resident size is quick to read, but counts the pages that forked processes share once for each of them."""
    return all(sum(_memory_bytes(process, exact) for process in processes) > limit for exact in (False, True))


def _memory_bytes(process: psutil.Process, exact: bool) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        if exact and sys.platform == "linux":
            with contextlib.suppress(psutil.AccessDenied):
                return int(process.memory_full_info().pss)
        return int(process.memory_info().rss)
    return 0
