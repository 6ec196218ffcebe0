"""Python runs this file at its start. If the program is one that imports torch, the warm server runs it instead.

This process then only passes signals on to the server's fork, and ends in the same way as the fork.
"""

import os
import sys

MODULES = ("rollgrove", "support.fsdp_rank", "vllm.entrypoints.openai.api_server")
SCRIPTS = ("/ray/_private/workers/default_worker.py", "/support/copy_at_writes.py")


def program_arguments():
    """The interpreter's arguments from `-m` or the script on, or None if the program should start cold."""
    arguments = sys.orig_argv[1:]
    while arguments and arguments[0] in ("-u", "-P"):
        arguments = arguments[1:]
    if len(arguments) > 1 and arguments[0] == "-m" and arguments[1] in MODULES:
        return arguments
    if arguments and arguments[0].endswith(SCRIPTS):
        return arguments
    return None


def open_descriptors():
    """The file descriptors that this process inherited."""
    listed = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    return [number for number in listed if os.path.exists(f"/proc/self/fd/{number}")]  # noqa: PTH110


def run_on_server(folder, arguments):
    import contextlib
    import json
    import signal
    import socket

    descriptors = open_descriptors()
    request = {
        "arguments": arguments,
        "descriptors": descriptors,
        "environment": dict(os.environ),
        "directory": os.getcwd(),  # noqa: PTH109
        "path": sys.path,
        "safe_path": sys.flags.safe_path,
        "proxy": os.getpid(),
    }
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{folder}/socket")
    socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
    fork = int(connection.recv(32))

    def forward(signum, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, signum)

    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(signum, forward)
    status = int(connection.recv(32))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if "WARM_START_FOLDER" in os.environ and program_arguments():
    run_on_server(os.environ["WARM_START_FOLDER"], program_arguments())
