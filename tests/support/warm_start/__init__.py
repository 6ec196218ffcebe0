"""Start Python programs by forking a server that has already imported torch and transformers.

A cold start spends about seven seconds on those imports and on building the C kernels. A test that asks for the
`warm_start` fixture starts its programs as usual, but each new interpreter only acts as a proxy (hook/sitecustomize.py)
for a fork of the server (server.py). The fork is a real process that runs the real program, with the proxy's arguments,
environment, working directory and standard streams.

Don't use it for a test of imports, or of a variable that a library reads when it is imported.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

HOOK_FOLDER = Path(__file__).with_name("hook")


@dataclass
class WarmServer:
    """A running server. `folder` holds its socket, and a file for each proxy with the process id of its fork."""

    folder: Path | None
    """None outside Linux, where there is no server and every program starts cold."""

    def enable(self, monkeypatch):
        """Make the programs that are started from now on use this server."""
        if self.folder is None:
            return
        monkeypatch.setenv("WARM_START_FOLDER", str(self.folder))
        monkeypatch.setenv("PYTHONPATH", str(HOOK_FOLDER), prepend=os.pathsep)
        monkeypatch.syspath_prepend(HOOK_FOLDER)  # Ray's processes get their PYTHONPATH from sys.path

    def program_of(self, proxy):
        """The process that runs the program which was started as the `Popen` object `proxy`."""
        if self.folder is None:
            return psutil.Process(proxy.pid)
        return psutil.Process(int((self.folder / str(proxy.pid)).read_text()))

    def process_tree(self, process):
        """Return `process` and all its descendants, including the fork behind each proxy and the fork's descendants."""
        tree = [process, *process.children(recursive=True)]
        for candidate in list(tree):
            pid_file = self.folder and self.folder / str(candidate.pid)
            if pid_file and pid_file.exists():
                tree += self.process_tree(psutil.Process(int(pid_file.read_text())))
        return tree


@contextlib.contextmanager
def running_server():
    """Yield a WarmServer. It ends, with all its forks, when its standard input closes."""
    if sys.platform != "linux":
        yield WarmServer(None)
        return
    with tempfile.TemporaryDirectory(prefix="warm", dir="/tmp") as folder:  # a socket's path must be short
        command = [sys.executable, "-P", Path(__file__).with_name("server.py"), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            try:
                yield WarmServer(Path(folder))
            finally:
                os.write(server.stdin.fileno(), b".")  # a fork of this process may hold the pipe open
