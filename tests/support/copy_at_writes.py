"""Train config.yaml into `watched`, and copy that folder just before each change to the disk.

The copies are `killed-1`, `killed-2` and so on. Each is what a SIGKILL at that moment would have left: it has all that
the kernel was given, and nothing that was still in the process's buffers.
"""

import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

from rollgrove import api

numbers = itertools.count(1)
# The other threads must wait during a copy, or it would mix two moments.
lock = threading.RLock()
is_copying = False


def copy_before_change(event, arguments):
    global is_copying
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    changes = event in ("os.mkdir", "os.rename") or writes
    if event in ("os.remove", "os.rmdir") or (changes and "watched" in str(arguments[0])):
        with lock:
            if not is_copying and Path("watched").is_dir():
                is_copying = True
                shutil.copytree("watched", f"killed-{next(numbers)}")
                is_copying = False


sys.addaudithook(copy_before_change)
api.train("config.yaml", ["output=watched"])
