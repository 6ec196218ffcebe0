"""The number of CPU cores that this process may use."""

import os
import sys


def count_usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
