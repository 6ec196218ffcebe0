"""glibc's heap, while tensors on a CPU live in it."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import psutil
import torch

_MAX_FAST, _TRIM_THRESHOLD, _MMAP_MAX = 1, -1, -4
_SPARE = 0.02
"""The share of the process's memory that may be holes before they are given back."""


class _Heap:
    def __init__(self) -> None:
        self.libc, self._process, self._needed = ctypes.CDLL(None), psutil.Process(), 0

    def shed(self) -> None:
        if self._process.memory_info().rss > self._needed * (1 + _SPARE):
            self.libc.malloc_trim(0)
            self._needed = max(self._needed, self._process.memory_info().rss)


_kept: list[_Heap] = []


@contextlib.contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Have glibc reuse the memory of large tensors. It would map, fault in and unmap every one of them."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    _kept.append(heap := _Heap())
    libc = heap.libc
    libc.mallopt(_MAX_FAST, 0)  # small free blocks must merge, or they keep the large ones apart
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _kept.remove(heap)
        if not _kept:  # a callback may evaluate in the middle of a run
            libc.mallopt(_MAX_FAST, 128)
            libc.mallopt(_MMAP_MAX, 65536)
            libc.mallopt(_TRIM_THRESHOLD, 128 * 1024)
            libc.malloc_trim(0)


def shed_holes() -> None:
    """Give freed memory back, but only where it would raise the peak: having it again costs page faults.

    Holes grow because glibc can't fit an aligned block into the place that one of the same size has left.
    """
    for heap in _kept[:1]:
        heap.shed()
