"""The peak resident memory of a process, in the same unit on Linux and macOS."""

import resource
import sys


def peak_resident_bytes(usage: resource.struct_rusage | None = None) -> int:
    """Return the peak resident memory in `usage`, as `os.wait4` reports it for a child. The default is this process."""
    if usage is None:
        usage = resource.getrusage(resource.RUSAGE_SELF)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * bytes_per_unit
