"""Start a command in bubblewrap, with namespaces of its own and only the files that Python needs."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO

from rollgrove.config.sandbox import SandboxConfig
from rollgrove.sandbox import interpreter
from rollgrove.sandbox.result import SandboxError
from rollgrove.sandbox.seccomp import seccomp_filter

WORK_FOLDER = "/tmp"
"""The only folder to which a program can write. It is in memory."""

Spawn = Callable[[Sequence[str], Sequence[int]], subprocess.Popen[bytes]]
"""A function that starts a command, and passes file descriptors to it."""

_NOBODY = 65534
# This is not all of /usr, since containers often have the user's project in /usr/src.
_SYSTEM_PATHS = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"),
    *("/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
)
_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")


def start(spawn: Spawn, command: Sequence[str], config: SandboxConfig) -> tuple[subprocess.Popen[bytes], int | None]:
    """Return bubblewrap's process, and the pid of `command`, which is None if bubblewrap has failed before that."""
    arguments = [_find_program(), *_isolation_arguments(), *_file_arguments(config)]
    with contextlib.ExitStack() as own_ends:
        with contextlib.ExitStack() as passed_ends:
            filter_reader, filter_writer = _pipe(passed_ends, passed_ends)
            info_reader, info_writer = _pipe(own_ends, passed_ends)
            filter_writer.write(seccomp_filter())
            files = {"--seccomp": filter_reader, "--info-fd": info_writer}
            if unprivileged_user() is not None:
                files["--userns-block-fd"], go_on = _pipe(passed_ends, own_ends)
                arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            for option, file in files.items():
                arguments += [option, str(file.fileno())]
            process = spawn([*arguments, "--", *command], [file.fileno() for file in files.values()])

        pid = _read_child_pid(info_reader)
        if pid is not None and "--userns-block-fd" in files:
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{_NOBODY} {_NOBODY} 1\n")
            go_on.write(b"1")
        return process, pid


def unprivileged_user() -> int | None:
    """Return the user to which the sandbox must change, or None. The limit on processes does not apply to root.

    The root of a container that has no other users is an ordinary user to the kernel.
    """
    if sys.platform != "linux" or os.geteuid() != 0:
        return None
    for line in Path("/proc/self/uid_map").read_text().splitlines():
        first, _, count = map(int, line.split())
        if first <= _NOBODY < first + count:
            return _NOBODY
    return None


def counts_processes_per_sandbox() -> bool:
    """Return whether RLIMIT_NPROC is of use. Before Linux 5.14, it also counts all other processes of the user."""
    return [int(number) for number in re.findall(r"\d+", platform.release())[:2]] >= [5, 14]


def _find_program() -> str:
    if sys.platform != "linux":
        raise SandboxError("bubblewrap runs only on Linux")
    program = shutil.which("bwrap")
    if program is None:
        raise SandboxError("bubblewrap is not installed (on Debian or Ubuntu: apt install bubblewrap)")
    return program


def _isolation_arguments() -> list[str]:
    return [
        *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--as-pid-1", "--die-with-parent"),
    ]


def _file_arguments(config: SandboxConfig) -> list[str]:
    """Return the options that build the file system. It has no /proc, which many containers don't let us mount."""
    arguments = ["--size", str(config.max_memory_bytes)] if _can_limit_tmpfs(_find_program()) else []
    arguments += ["--perms", "1777", "--tmpfs", WORK_FOLDER, "--chdir", WORK_FOLDER]
    for path in _visible_paths(config):
        arguments += ["--perms", "0755", "--dir", str(path.parent)]
        if str(path) in _SYSTEM_PATHS and path.is_symlink():  # such as /bin. A mount takes longer than a link
            arguments += ["--symlink", str(path.resolve()), str(path)]
        else:
            arguments += ["--ro-bind", str(path), str(path)]
    arguments += ["--perms", "0755", "--dir", "/dev"]
    for device in _DEVICES:
        arguments += ["--dev-bind", device, device]
    arguments += ["--symlink", WORK_FOLDER, "/dev/shm", "--symlink", f"{WORK_FOLDER}/stdin", "/dev/stdin"]
    return [*arguments, "--remount-ro", "/"]


def _visible_paths(config: SandboxConfig) -> list[Path]:
    """Return the paths to mount. One with a symbolic link in it is mounted under both of its names."""
    for name in config.read_only:
        if not Path(name).exists():
            raise SandboxError(f"sandbox.read_only has {name}, which does not exist")
    names = [*_SYSTEM_PATHS, *interpreter.library_folders(), *interpreter.package_folders(), *config.read_only]
    paths = {path for path in (interpreter.executable(), *map(Path, names)) if path.exists()}
    paths |= {path.resolve() for path in paths}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


@cache
def _can_limit_tmpfs(program: str) -> bool:
    """Return whether bubblewrap has `--size`, which came in 0.7. The meter counts the files in any case."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True, check=False).stdout


def _pipe(reader_stack: contextlib.ExitStack, writer_stack: contextlib.ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return reader_stack.enter_context(os.fdopen(reader, "rb", 0)), writer_stack.enter_context(
        os.fdopen(writer, "wb", 0)
    )


def _read_child_pid(info: BinaryIO) -> int | None:
    """Read bubblewrap's JSON object. The pipe may stay open after it."""
    text = b""
    while b"}" not in text:
        chunk = info.read(4096)
        if not chunk:
            return None
        text += chunk
    return int(json.loads(text)["child-pid"])
