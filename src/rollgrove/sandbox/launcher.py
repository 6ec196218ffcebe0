"""The first process of a sandbox. It sets the limits, starts the program, and ends all processes after it.

This file runs as a script, and must import only the standard library. Standard input begins with the length of the
settings, and the settings themselves. The rest belongs to the program.

The launcher writes two lines to the control socket: `started`, and the program's exit status. If the other side closes
that socket, or dies, the launcher ends. In bubblewrap it has pid 1: the program can't kill it, and the kernel kills
all processes of the sandbox when it ends.
"""

import ctypes
import marshal
import os
import resource
import select
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_SCRIPT = "main.py"


def _read_exactly(size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data


def _drop_privileges(user: int | None) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_DUMPABLE, 0)  # no core dumps, and no process can inspect another
    if user is not None:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # setuid has cleared what bubblewrap had set


def _set_limits(limits: dict[str, int]) -> None:
    for name, value in limits.items():
        kind = getattr(resource, name)
        hard_limit = resource.getrlimit(kind)[1]
        if hard_limit != resource.RLIM_INFINITY:
            value = min(value, hard_limit)
        resource.setrlimit(kind, (value, value))


def _supervise(program: int, control: int) -> None:
    """Collect the processes that end, until the program is among them or the control socket is closed."""
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            os.write(control, b"%d\n" % (code if code >= 0 else 128 - code))
            return
        if pid == 0:
            if control in select.select([control, wakeup_reader], [], [])[0]:
                return
            os.read(wakeup_reader, 4096)


def _run_program(source: bytes, package_folders: list[str]) -> None:
    import site

    signal.signal(signal.SIGINT, signal.default_int_handler)
    site.setquit()
    sys.path += package_folders
    sys.argv = [_SCRIPT]
    module = type(sys)("__main__")
    module.__file__ = _SCRIPT
    sys.modules["__main__"] = module
    try:
        exec(compile(source, _SCRIPT, "exec"), vars(module))
    except Exception as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None  # the first frame is this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def main() -> None:
    settings = marshal.loads(_read_exactly(int.from_bytes(_read_exactly(8))))
    # A high number would be beyond the limit on open files. The other descriptors are left over from the start.
    control = 3
    os.dup2(settings["control"], control)
    os.closerange(control + 1, settings["control"] + 256)
    if os.getpid() == 1:
        os.setpgid(0, 0)  # a signal to the process group must not reach bubblewrap
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _drop_privileges(settings["user"])
    with open(_SCRIPT, "wb") as file:  # noqa: PTH123 (pathlib is slow to import)
        file.write(settings["source"])
    _set_limits(settings["limits"])

    program = os.fork()
    if program == 0:
        os.write(control, b"started\n")
        os.close(control)
        _run_program(settings["source"], settings["package_folders"])
        return
    try:
        _supervise(program, control)
    finally:
        os.killpg(0, signal.SIGKILL)
        os._exit(0)


if __name__ == "__main__":
    main()
