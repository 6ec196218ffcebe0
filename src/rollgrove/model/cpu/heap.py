"""Tuning glibc's malloc, which holds the tensors of a run on a CPU."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import psutil

# The parameters of mallopt(3), and glibc's default values for them.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_DEFAULTS = {_M_MXFAST: 128, _M_MMAP_MAX: 65536, _M_TRIM_THRESHOLD: 128 * 1024}

# The process may grow by this fraction of its memory before free blocks are given back to the system.
_ALLOWED_GROWTH = 0.02


class _Heap:
    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None)
        self._process = psutil.Process()
        self._peak_after_trim = 0

    def trim_if_grown(self) -> None:
        if self._process.memory_info().rss > self._peak_after_trim * (1 + _ALLOWED_GROWTH):
            self.libc.malloc_trim(0)
            self._peak_after_trim = max(self._peak_after_trim, self._process.memory_info().rss)


# One entry for each active `keeping_freed_memory`. They nest when a callback evaluates in the middle of a run.
_active: list[_Heap] = []


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc reuse the memory of large tensors. By default it would map, page in and unmap each one."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    heap = _Heap()
    _active.append(heap)
    heap.libc.mallopt(_M_MXFAST, 0)  # small free blocks must merge, or they would keep the large ones apart
    heap.libc.mallopt(_M_MMAP_MAX, 0)
    heap.libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _active.remove(heap)
        if not _active:
            for parameter, default in _DEFAULTS.items():
                heap.libc.mallopt(parameter, default)
            heap.libc.malloc_trim(0)


def trim_if_fragmented() -> None:
    """Give free blocks back to the system, but only if keeping them would raise the process's peak memory.

    Giving them back has a cost: using that memory again causes page faults. The heap fragments because glibc can't fit
    an aligned block into the gap that one of the same size has left.
    """
    if _active:
        _active[0].trim_if_grown()
