"""Run a program on this machine: in bubblewrap, or with `sandbox.unsafe` as an ordinary process."""

import contextlib
import marshal
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox import bubblewrap, interpreter
from rollgrove.sandbox.meter import INTERVAL_SECONDS, Meter, session_members
from rollgrove.sandbox.result import Limit, Result, SandboxError
from rollgrove.utils.text import tail

_CHUNK_BYTES = 65536
_MAX_OPEN_FILES = 128
_SPARE_ADDRESS_BYTES = 8 << 30  # libraries reserve many more addresses than they use
_STARTED = b"started\n"


def run_locally(source: str, stdin: str, config: SandboxConfig) -> Result:
    try:
        with contextlib.ExitStack() as stack:
            return _Run(config, stack).run(source, stdin)
    except OSError as error:
        raise SandboxError(f"the sandbox can't be run: {error}") from error


class _Run:
    """One run of a program. Closing `stack` ends all of its processes."""

    def __init__(self, config: SandboxConfig, stack: contextlib.ExitStack) -> None:
        self._config = config
        self._stack = stack
        self._control, self._launcher_end = map(stack.enter_context, socket.socketpair())
        self._launcher: int | None = None
        self._messages = bytearray()
        self._stdout = bytearray()
        self._stderr = bytearray()

    def run(self, source: str, stdin: str) -> Result:
        data = _launcher_settings(source, self._launcher_end.fileno(), self._config) + stdin.encode(errors="replace")
        command = interpreter.command(_launcher_script())
        if self._config.unsafe:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = self._spawn(command, (), folder)
            self._launcher = process.pid
        else:
            process, self._launcher = bubblewrap.start(self._spawn, command, self._config)
        self._launcher_end.close()

        limit = self._communicate(process, memoryview(data))
        stdout = self._stdout[: self._config.max_output_bytes].decode(errors="replace")
        stderr = self._stderr[: self._config.max_output_bytes].decode(errors="replace")
        if limit:
            return Result(stdout, stderr, None, limit)
        if not self._messages.startswith(_STARTED):
            raise SandboxError(tail(stderr.strip(), 500) or "the sandbox ended before it had started the program")
        if self._messages == _STARTED:
            raise SandboxError("the sandbox was killed from outside")
        return Result(stdout, stderr, int(self._messages.removeprefix(_STARTED)))

    def _spawn(
        self, command: Sequence[str], descriptors: Sequence[int], home: str = bubblewrap.WORK_FOLDER
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self._launcher_end.fileno(), *descriptors],
            cwd=home,
            env=interpreter.environment(home),
            start_new_session=True,  # the program has no terminal, and the meter can find its processes
        )
        self._stack.enter_context(process)
        self._stack.callback(self._kill, process)
        return process

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        """Kill all processes. bubblewrap is left to end by itself, which it does when the last of them is gone."""
        spared = process.pid if self._launcher not in (None, process.pid) else None
        for pid in session_members(process.pid):
            if pid != spared:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def _communicate(self, process: subprocess.Popen[bytes], data: memoryview) -> Limit | None:
        """Write the input and read the output, until the launcher ends or a limit is reached."""
        assert process.stdin and process.stdout and process.stderr
        deadline = time.monotonic() + self._config.max_wall_seconds
        meter = None
        selector = self._stack.enter_context(selectors.DefaultSelector())
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin, selectors.EVENT_WRITE)
        selector.register(process.stdout, selectors.EVENT_READ, self._stdout)
        selector.register(process.stderr, selectors.EVENT_READ, self._stderr)
        selector.register(self._control, selectors.EVENT_READ, self._messages)

        while True:
            is_running = self._control.fileno() in selector.get_map()
            events = selector.select(INTERVAL_SECONDS if is_running else 0)
            if not events and not is_running:
                return None
            for key, _ in events:
                if key.fileobj is process.stdin:
                    data = _write_some(key.fd, data)
                    if not data:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                    continue
                chunk = os.read(key.fd, _CHUNK_BYTES)
                key.data.extend(chunk)
                if not chunk:
                    selector.unregister(key.fileobj)

            if len(self._stdout) + len(self._stderr) > self._config.max_output_bytes:
                return "output"
            if self._messages == _STARTED and self._launcher and is_running:
                tmpfs = None if self._config.unsafe else bubblewrap.WORK_FOLDER
                meter = meter or Meter(self._config, process.pid, self._launcher, tmpfs)
                limit = meter.exceeded_limit()
                if limit:
                    return limit
            if not events and time.monotonic() > deadline:
                raise SandboxError(
                    f"the program got too little CPU time in {self._config.max_wall_seconds:g} s: the machine is busy"
                )


def _write_some(descriptor: int, data: memoryview) -> memoryview:
    """Write what fits into the pipe, and return the rest."""
    try:
        return data[os.write(descriptor, data[:_CHUNK_BYTES]) :]
    except BrokenPipeError:
        return data[:0]


@cache
def _launcher_script() -> str:
    """Return the launcher as bytecode, so that it is not compiled for each program."""
    code = compile(Path(__file__).with_name("launcher.py").read_bytes(), "launcher", "exec", optimize=2)
    return f"import marshal; exec(marshal.loads({marshal.dumps(code)!r}))"


def _launcher_settings(source: str, control: int, config: SandboxConfig) -> bytes:
    settings = {
        "source": source.encode(errors="replace"),
        "package_folders": interpreter.package_folders(),
        "control": control,
        "user": None if config.unsafe else bubblewrap.unprivileged_user(),
        "limits": _resource_limits(config),
    }
    body = marshal.dumps(settings)
    return len(body).to_bytes(8) + body


def _resource_limits(config: SandboxConfig) -> dict[str, int]:
    """Return the kernel's limits for each process. They also hold between two readings of the meter."""
    limits = {
        "RLIMIT_CPU": math.ceil(2 * config.timeout_s) + 1,
        "RLIMIT_FSIZE": config.max_memory_bytes,
        "RLIMIT_NOFILE": _MAX_OPEN_FILES,
        "RLIMIT_CORE": 0,
    }
    if sys.platform == "linux":
        limits["RLIMIT_DATA"] = config.max_memory_bytes
        limits["RLIMIT_AS"] = config.max_memory_bytes + _SPARE_ADDRESS_BYTES
    if not config.unsafe and bubblewrap.counts_processes_per_sandbox():
        limits["RLIMIT_NPROC"] = config.max_processes + 1  # the launcher is one more
    return limits
