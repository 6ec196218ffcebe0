"""Programs that can't outlive the run, even if the run gets SIGKILL.

Each runs under a warden, `python warden.py PARENT SCRATCH COMMAND...`, which waits for its parent to end or
to close the pipe between them, then ends every process below it and removes the scratch folder.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_GRACE_SECONDS = 2
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class ManagedProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path, scratch: Path | None = None) -> None:
        self.log, self._scratch = log, scratch
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(os.getpid()), str(scratch or ""), *command],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the driver, which has a step to save
            )

    @property
    def exit_status(self) -> int | None:
        """The program's exit status, once it has ended."""
        return self._process.poll()

    def log_tail(self, lines: int = 12) -> str:
        with contextlib.suppress(OSError):
            return "\n".join(line[:300] for line in self.log.read_text(errors="replace").splitlines()[-lines:])
        return ""

    def stop(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # a byte, since a fork of ours may hold the pipe open
            os.write(self._process.stdin.fileno(), b".")
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver can't be hurried
            self._process.wait(60)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def main(parent: int, scratch: str, command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: orphans stay below us
    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while program.poll() is None and os.getppid() == parent and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    known = psutil.Process().children(recursive=True)
    program.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(_GRACE_SECONDS)
    while below := {*known, *psutil.Process().children(recursive=True)}:
        for process in below:
            with contextlib.suppress(psutil.Error):
                process.kill()
        program.wait()
        known = psutil.wait_procs(below, timeout=1)[1]
    if scratch and os.getppid() != parent:  # a living parent may want to read the log
        shutil.rmtree(scratch, ignore_errors=True)
    return program.returncode if program.returncode >= 0 else 128 - program.returncode


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
