"""The memory cap of reward workers (`reward.max_memory_gb`).

The cap is on resident memory, and the trainer checks it from outside. A limit on the address space would be simpler,
but torch, CUDA and Java reserve far more addresses than they use, and would fail to start.
"""

import contextlib
import os
from collections.abc import Collection

import psutil

from rollgrove.model.hardware import free_host_memory

_MIN_DEFAULT_BYTES = 4e9


def cap_in_bytes(max_memory_gb: float | None) -> float:
    """Return the memory that a worker may take after it has loaded its functions. By default, half of what is free."""
    if max_memory_gb is None:
        return max(_MIN_DEFAULT_BYTES, free_host_memory() / 2)
    return max_memory_gb * 1e9


def largest_process_bytes(worker_pids: Collection[int]) -> dict[int, int]:
    """Return for each worker the memory of its largest process: the worker itself, or one that a reward has started.

    A sum would count the pages that forked processes share many times. Mapped files, such as weights, are left out,
    since the system can drop them.
    """
    largest = dict.fromkeys(worker_pids, 0)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):  # the process has ended meanwhile
            session = os.getsid(pid)  # each worker leads a session of its own
            if session in largest:
                memory = psutil.Process(pid).memory_info()
                largest[session] = max(largest[session], memory.rss - getattr(memory, "shared", 0))
    return largest
