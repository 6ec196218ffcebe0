"""The program of a reward worker: `python -m rollgrove.rewards.workers.main SOCKET_FD PARENT_PID`.

The worker is a new interpreter, not a `multiprocessing` child, so the user's script needs no main guard.

Each message on the socket is a pickle with its length in front:

1. The parent sends `(sys.path, pickled functions by index, is_async)`.
2. The worker loads the functions, and sends None, or the text of an error.
3. For each call, the parent sends `(call id, function index, arguments, result parser, timeout)`, and the worker sends
   `(call id, outcome)`.
"""

import asyncio
import ctypes
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rollgrove.errors import InputError
from rollgrove.rewards.calls import call, call_async
from rollgrove.rewards.loading import FunctionRef, ImportFailure
from rollgrove.rewards.outcomes import Arguments, ResultParser
from rollgrove.rewards.workers.deadline import start_deadline
from rollgrove.utils.forks import set_handler_for_this_process
from rollgrove.utils.text import error_summary

_LENGTH_BYTES = 8
_PR_SET_PDEATHSIG = 1  # the prctl option that signals a process when its parent dies


def encode_message(message: object, dumps: Callable[[object], bytes] = pickle.dumps) -> bytes:
    body = dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


async def receive_message(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))


def _receive_message_blocking(channel: socket.socket) -> Any:
    length = int.from_bytes(_read_exactly(channel, _LENGTH_BYTES))
    return pickle.loads(_read_exactly(channel, length))


def _read_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        chunk = channel.recv(size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data


def _serve_sync(channel: socket.socket, functions: dict[int, Callable[..., Any]]) -> None:
    """Run one call at a time on the main thread, where a function may use signals. The parent enforces the timeout."""
    while True:
        call_id, index, arguments, parser, _timeout = _receive_message_blocking(channel)
        outcome = call(functions[index], arguments, parser)
        channel.sendall(encode_message((call_id, outcome)))


async def _serve_async(channel: socket.socket, functions: dict[int, Callable[..., Any]]) -> None:
    """Run each call in a task of its own. The parent limits how many are open at once."""
    reader, writer = await asyncio.open_connection(sock=channel)

    async def handle(call_id: int, index: int, arguments: Arguments, parser: ResultParser, timeout: float) -> None:
        start_deadline(timeout)
        outcome = await call_async(functions[index], arguments, parser, timeout)
        writer.write(encode_message((call_id, outcome)))

    tasks = set()  # the event loop itself keeps only weak references to tasks
    while True:
        request = await receive_message(reader)
        task = asyncio.create_task(handle(*request))
        tasks.add(task)
        task.add_done_callback(tasks.discard)


def _exit_with_parent(parent_pid: int) -> None:
    """Make sure that this process ends when its parent does."""
    if sys.platform == "linux":  # unlike the thread below, this works while C code holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _load_functions(pickled_functions: dict[int, bytes]) -> dict[int, Callable[..., Any]]:
    functions = {}
    for index, pickled in pickled_functions.items():
        function, imports, warm_up = pickle.loads(pickled)
        for module in imports:
            importlib.import_module(module)
        if isinstance(function, FunctionRef):
            function = function()
        functions[index] = function
        if warm_up:
            warm_up()
    return functions


def main(socket_fd: int, parent_pid: int) -> None:
    _exit_with_parent(parent_pid)
    # A scheduler such as SLURM signals every process of the job. The worker ignores that, and the parent ends it.
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        set_handler_for_this_process(signum, lambda *_: None)

    channel = socket.socket(fileno=socket_fd)
    import_path, pickled_functions, is_async = _receive_message_blocking(channel)
    sys.path[:] = import_path
    try:
        functions = _load_functions(pickled_functions)
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else error_summary(error)
        if isinstance(error, ImportFailure):  # The trainer could import the file, so only this traceback shows why.
            message += f"\n{error.traceback}"
        channel.sendall(encode_message(message))
        return
    channel.sendall(encode_message(None))

    try:
        if is_async:
            asyncio.run(_serve_async(channel, functions))
        else:
            _serve_sync(channel, functions)
    except (EOFError, ConnectionError):  # the parent has closed the socket
        return


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
