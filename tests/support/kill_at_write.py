"""For each N on standard input, train config.yaml into `killed-N`, and SIGKILL it at its Nth disk event.

Each victim is forked from this process, so torch is imported only once. Prints whether the run was killed.
"""

import contextlib
import gc
import os
import signal
import sys

from rollgrove import api


def victim(output, fatal):
    events = 0

    def count(event, arguments):
        nonlocal events
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.mkdir", "os.rename") or writes
        if event in ("os.remove", "os.rmdir") or (changes and output in str(arguments[0])):
            events += 1
            if events == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    os.dup2(2, 1)
    sys.addaudithook(count)
    api.train("config.yaml", [f"output={output}"])


# One whole run does the work that each process does only once, such as compiling the C kernels.
with contextlib.redirect_stdout(sys.stderr):
    api.train("config.yaml", ["output=warm-up"])
gc.freeze()
for line in sys.stdin:
    if not (child := os.fork()):
        victim(f"killed-{int(line)}", int(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
