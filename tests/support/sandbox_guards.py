"""Checks of the sandbox's guards. They are plain functions, so that a test can also run them as another user.

Each program is harmless without its guard: it ends by itself, and touches only what the check has made.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from rollgrove.sandbox import SandboxConfig, run_python


def run(source, **settings):
    return run_python(source, config=SandboxConfig(**settings))


def attempts(*statements):
    """Return the name of the error that each statement raises in the sandbox, or "done"."""
    result = run(
        f"import ctypes, mmap, os, socket\nfor statement in {statements!r}:\n"
        "    try: exec(statement); print('done')\n"
        "    except Exception as error: print(type(error).__name__)"
    )
    assert result.ok, result
    return result.stdout.split()


def files_are_hidden():
    with tempfile.TemporaryDirectory() as folder:
        secret = Path(folder, "secret")
        secret.write_text("mine")
        secret.chmod(0o666)
        Path(folder).chmod(0o777)
        statements = [f"open('{secret}').read()", f"open('{secret}', 'w')", f"open({__file__!r})"]
        assert attempts(*statements) == ["FileNotFoundError"] * 3
        assert attempts(f"os.makedirs('{folder}'); open('{folder}/new', 'w')", "open('own', 'w')")[1] == "done"
        assert [path.name for path in Path(folder).iterdir()] == ["secret"] and secret.read_text() == "mine"

        shown = run(f"print(open('{secret}').read()); open('{secret}', 'w')", read_only=(folder,))
        assert shown.stdout == "mine\n" and "Read-only file system" in shown.stderr
    assert attempts("open('own')") == ["FileNotFoundError"]
    read_only = "assert all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ('/', '/usr/bin', os.__file__))"
    assert attempts(read_only) == ["done"]


def the_environment_is_hidden():
    os.environ["GUARD_SECRET"] = "mine"
    try:
        result = run("import os; print(dict(os.environ))")
    finally:
        del os.environ["GUARD_SECRET"]
    assert "HOME" in result.stdout and "GUARD_SECRET" not in result.stdout


def servers_are_out_of_reach():
    name = f"\0rollgrove-test-{uuid.uuid4()}"  # an abstract socket is hidden only by the network namespace
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(name, family=socket.AF_UNIX):
        statements = [
            f"socket.create_connection({tcp.getsockname()}, 1)",
            f"socket.socket(socket.AF_UNIX).connect({name!r})",
        ]
        assert attempts(*statements) == ["PermissionError", "ConnectionRefusedError"]
        assert run("import socket\n" + "\n".join(statements), unsafe=True).ok


def time_is_limited():
    loop = "import time\nend = time.time() + 20\nwhile time.time() < end: pass"
    assert run(loop, timeout_s=0.2).limit == "time"
    result = run("import time; print('before', flush=True); time.sleep(20)", timeout_s=0.3)
    assert (result.limit, result.stdout, result.exit_status) == ("time", "before\n", None)


def memory_is_limited():
    def run_with(*lines):
        return run("\n".join(["import os, time", *lines]), max_memory_mb=64)

    hold = "data = b'x' * (35 << 20)"
    write = "for name in range(35): open(str(name), 'wb').write(bytes(1 << 20))"
    assert "MemoryError" in run_with("data = b'x' * (100 << 20)").stderr
    assert run_with("os.fork()", hold, "time.sleep(3)").limit == "memory"
    assert run_with(write, hold, "time.sleep(3)").limit == "memory"
    assert run_with(hold, "os.fork()", "time.sleep(0.2)").ok  # shared pages count once
    assert not run_with(write.replace("35", "100"), "time.sleep(3)").ok

    new_user_namespace = "assert ctypes.CDLL(None).unshare(0x10000000) == 0"
    uncounted = attempts("os.memfd_create('x')", "mmap.mmap(-1, 4096)", new_user_namespace)
    assert uncounted == ["PermissionError", "PermissionError", "AssertionError"]


def processes_are_limited():
    source = "import os, time\nfor count in range(1, 20):\n    if not os.fork(): time.sleep(3); os._exit(0)\n"
    result = run(source + "    print(count, flush=True)", max_processes=4)
    assert result.stdout.split() == ["1", "2", "3"] and "BlockingIOError" in result.stderr
    assert run(source + "time.sleep(3)", max_processes=4, unsafe=True).limit == "processes"


def output_is_limited():
    result = run("import time\nfor _ in range(1000): print('x' * 999, flush=True)\ntime.sleep(3)", max_output_kb=8)
    assert (result.limit, len(result.stdout)) == ("output", 8192)


def _sleepers(marker):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline() == ["sleep", marker]:
                found.append(process)
    return found


def _leave_sleeper(marker):
    return (
        f"import subprocess, time; subprocess.Popen(['sleep', '{marker}'], process_group=0); print('yes', flush=True)"
    )


def no_process_is_left():
    marker = f"20.{uuid.uuid4().int}"
    for ending, settings in [("", {}), ("; time.sleep(20)", {"timeout_s": 0.3})]:
        assert run(_leave_sleeper(marker) + ending, **settings).stdout == "yes\n"
        assert not _sleepers(marker)


def no_process_outlives_a_killed_caller():
    marker = f"20.{uuid.uuid4().int}"
    source = _leave_sleeper(marker) + "; time.sleep(20)"
    script = f"from rollgrove.sandbox import *; run_python({source!r}, config=SandboxConfig(timeout_s=20))"
    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        while not _sleepers(marker):
            assert caller.poll() is None
            time.sleep(0.2)
        processes = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    deadline = time.monotonic() + 10
    while any(map(_is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


GUARDS = [
    files_are_hidden,
    the_environment_is_hidden,
    servers_are_out_of_reach,
    time_is_limited,
    memory_is_limited,
    processes_are_limited,
    output_is_limited,
    no_process_is_left,
    no_process_outlives_a_killed_caller,
]
