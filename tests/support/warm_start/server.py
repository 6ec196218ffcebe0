"""The warm server: `python server.py FOLDER`. It imports the slow libraries once, and forks for each request."""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path

# Not Ray: it reads its settings, such as those that keep it on loopback, when it is imported.
PRELOADED = ("rollgrove.api", "peft", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama")
MAX_REQUEST_BYTES = 2**18
MAX_DESCRIPTORS = 200


def preload():
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    from rollgrove.model.cpu import kernels

    kernels.library()
    assert "ray" not in sys.modules
    gc.freeze()
    gc.enable()


def reap_children(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve(folder):
    """Fork for each request. This returns only in a fork, with the request and the descriptors that came with it."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(folder / "socket"))
    listener.listen()
    print("ready", flush=True)
    while True:
        readable, _, _ = select.select([sys.stdin, listener], [], [])
        if sys.stdin in readable:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return start_program(folder, connection)
        connection.close()


def start_program(folder, connection):
    """Fork the program, in which this returns. The present process stays as its parent, to report how it ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, MAX_DESCRIPTORS)
    if not message:  # the proxy was killed at its start
        os._exit(0)
    request = json.loads(message)
    program = os.fork()
    if program == 0:
        connection.close()
        os.setsid()  # Ray ends a worker's whole process group
        return request, descriptors
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        (folder / str(request["proxy"])).write_text(str(program))
        connection.send(str(program).encode())
        # Wait until the program ends, the proxy is killed, or the tests end.
        select.select([os.pidfd_open(program), connection, sys.stdin], [], [])
    finally:
        os.kill(program, signal.SIGKILL)  # this does not change the status of a program that has ended
        status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
        try:
            connection.send(str(status).encode())
        finally:
            os._exit(0)


def become(request, descriptors):
    """Take over the proxy's descriptors, environment and directory, and run its program."""
    wanted = request["descriptors"]
    # Move them out of the way first, since one may have arrived under the number that another needs.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(wanted) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, wanted, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["directory"])
    sys.path[:] = request["path"]
    importlib.invalidate_caches()
    arguments = request["arguments"]
    if arguments[0] == "-m":
        if not request["safe_path"]:
            sys.path.insert(0, request["directory"])
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        if not request["safe_path"]:
            sys.path.insert(0, str(Path(arguments[0]).parent))
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    preload()
    signal.signal(signal.SIGCHLD, reap_children)
    become(*serve(Path(sys.argv[1])))
