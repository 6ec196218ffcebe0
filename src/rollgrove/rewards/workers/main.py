"""The program of a reward worker: `python -m rollgrove.rewards.workers.main SOCKET PARENT`.

It is started afresh, not through multiprocessing, so the user's script needs no main guard.
"""

import asyncio
import ctypes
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
from rollgrove.rewards.loading import FunctionRef
from rollgrove.rewards.outcomes import Arguments, Reader
from rollgrove.utils.text import error_summary

_HEADER = 8


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER))))


def _receive_blocking(channel: socket.socket) -> Any:
    def exactly(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := channel.recv(size - len(data))):
                raise EOFError
            data += chunk
        return data

    return pickle.loads(exactly(int.from_bytes(exactly(_HEADER))))


def _serve(channel: socket.socket, functions: dict[int, Callable[..., Any]]) -> None:
    """On the main thread, where a function may use signals. The parent keeps the time."""
    while True:
        ticket, index, arguments, read, _ = _receive_blocking(channel)
        channel.sendall(frame((ticket, call(functions[index], arguments, read))))


async def _serve_async(channel: socket.socket, functions: dict[int, Callable[..., Any]]) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def answer(ticket: int, index: int, arguments: Arguments, read: Reader, timeout: float) -> None:
        writer.write(frame((ticket, await call_async(functions[index], arguments, read, timeout))))

    running = set()
    while True:
        task = asyncio.create_task(answer(*await receive(reader)))
        running.add(task)
        task.add_done_callback(running.discard)


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # works even while C code holds the interpreter lock
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(descriptor: int, parent: int) -> None:
    _die_with(parent)
    for signum in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals the whole job; the parent ends us
        signal.signal(signum, lambda *_: None)
    channel = socket.socket(fileno=descriptor)
    sys.path[:], sources, concurrent = _receive_blocking(channel)
    functions = {}
    try:
        for index, source in sources.items():
            function, warm_up = pickle.loads(source)
            functions[index] = function() if isinstance(function, FunctionRef) else function
            if warm_up:
                warm_up()
    except Exception as error:
        channel.sendall(frame(str(error) if isinstance(error, InputError) else error_summary(error)))
        return
    channel.sendall(frame(None))
    try:
        asyncio.run(_serve_async(channel, functions)) if concurrent else _serve(channel, functions)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
