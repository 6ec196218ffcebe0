"""Child programs, such as Ray and vLLM, that can't outlive the run, even if the run is killed with SIGKILL.

Each program runs under a supervisor process, which is this file run as a script:

    python supervisor.py PARENT_PID SCRATCH_FOLDER COMMAND...

The supervisor starts the command. It waits until the program exits, the parent exits, or the parent writes to or closes
the pipe between them. Then it kills all its descendants. If the parent is gone, it also removes the scratch folder.

With `--stdio` before the other arguments, the program gets the supervisor's stdin. The parent then stops it by closing
that pipe, or by a signal to the process group.
"""

import contextlib
import ctypes
import logging
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

logger = logging.getLogger(__name__)

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

# The time that a program gets between SIGTERM and SIGKILL.
_GRACE_SECONDS = 2
_STOP_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.2
# The Linux `prctl` option that makes orphaned descendants children of this process, so that it can still find them.
_PR_SET_CHILD_SUBREAPER = 36


class ManagedProcess:
    """A program that runs under a supervisor. Its output is appended to `log`, and `scratch` is removed at the end."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path, scratch: Path | None = None) -> None:
        self.log = log
        self._scratch = scratch
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(os.getpid()), str(scratch or ""), *command],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C must reach only the run's main process, which saves a checkpoint.
            )
        # The arguments are not logged, because they may contain an API key.
        logger.info("started %s under supervisor process %d, with output in %s", command[0], self._process.pid, log)

    @property
    def exit_status(self) -> int | None:
        """The program's exit status, or None while it is running."""
        return self._process.poll()

    def log_tail(self, lines: int = 12) -> str:
        """Return the last lines of the program's output, or an empty string if the log can't be read."""
        with contextlib.suppress(OSError):
            return "\n".join(line[:300] for line in self.log.read_text(errors="replace").splitlines()[-lines:])
        return ""

    def stop(self) -> None:
        """Stop the program and all its descendants, and remove the scratch folder."""
        assert self._process.stdin is not None
        logger.info("stopping supervisor process %d", self._process.pid)
        with contextlib.suppress(OSError, ValueError):
            # Closing the pipe is not enough, because a fork of this process may keep it open.
            os.write(self._process.stdin.fileno(), b".")
            self._process.stdin.close()
        try:
            status = self._process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:  # A process that is stuck in a device driver can't be killed.
            logger.info("supervisor process %d is still running after %d s", self._process.pid, _STOP_TIMEOUT_SECONDS)
        else:
            logger.info("supervisor process %d exited with status %d", self._process.pid, status)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def supervised_stdio_command(command: Sequence[str]) -> list[str]:
    """Return a command that runs a program under a supervisor, for a caller that talks to it over stdin and stdout."""
    return [sys.executable, "-P", __file__, "--stdio", str(os.getpid()), "", *command]


def supervise(parent_pid: int, scratch: str, command: list[str], *, passes_stdin: bool = False) -> int:
    """Run `command` as the module's docstring describes, and return its exit status."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A job scheduler may signal every process of the job. The supervisor must survive that, to clean up.
    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)

    program = subprocess.Popen(command, stdin=None if passes_stdin else subprocess.DEVNULL)
    while program.poll() is None and os.getppid() == parent_pid:
        stop_requested, _, _ = select.select([] if passes_stdin else [sys.stdin], [], [], _POLL_SECONDS)
        if stop_requested:
            break
    _kill_descendants(program)

    if scratch and os.getppid() != parent_pid:  # A living parent may still read the folder, and removes it itself.
        shutil.rmtree(scratch, ignore_errors=True)
    if program.returncode < 0:  # The program was killed by a signal. Report that as a shell does.
        return 128 - program.returncode
    return program.returncode


def _kill_descendants(program: subprocess.Popen[bytes]) -> None:
    """Ask `program` to exit, and then kill every descendant of this process until none is left."""
    # The descendants are listed first: without a subreaper, they can't be found after the program has exited.
    known_descendants = psutil.Process().children(recursive=True)
    program.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(_GRACE_SECONDS)

    while True:
        descendants = {*known_descendants, *psutil.Process().children(recursive=True)}
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        program.wait()
        _, known_descendants = psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    is_stdio = sys.argv[1] == "--stdio"
    arguments = sys.argv[2:] if is_stdio else sys.argv[1:]
    sys.exit(supervise(int(arguments[0]), scratch=arguments[1], command=arguments[2:], passes_stdin=is_stdio))
