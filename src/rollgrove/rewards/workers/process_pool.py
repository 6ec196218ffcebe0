"""Reward functions in worker processes, which are replaced when they hang or die."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import cloudpickle

from rollgrove.errors import InputError
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome, Reader
from rollgrove.rewards.workers import main
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import error_summary

_START_SECONDS = 600
# An async worker times its own calls. If it is this late to say so, something blocks its loop.
_GRACE_SECONDS = 2


class _Process:
    """One worker's life. When it ends, its open calls fail."""

    def __init__(self, threads: int | None) -> None:
        limits = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", main.__name__, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be holding JSON
                start_new_session=True,  # Ctrl-C is for the trainer
                env={**limits, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._open: dict[int, asyncio.Future[Outcome]] = {}
        self._tickets = itertools.count()
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self.ended = False

    async def load(self, sources: dict[int, bytes], concurrent: bool) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        self._writer.write(main.frame((sys.path, sources, concurrent)))
        try:
            problem = await asyncio.wait_for(main.receive(reader), _START_SECONDS)
        except TimeoutError:
            problem = f"importing them takes more than {_START_SECONDS} s"
        except (EOFError, ConnectionError):
            problem = "it exits while importing them"
        if problem is not None:
            raise InputError(
                f"a worker process can't load the reward functions: {problem}\n"
                "With reward.workers=0 they run in the trainer's process."
            )
        self._listener = asyncio.create_task(self._listen(reader))

    async def call(self, index: int, arguments: Arguments, read: Reader, timeout: float, grace: float) -> Outcome:
        assert self._writer is not None
        ticket = next(self._tickets)
        self._writer.write(main.frame((ticket, index, arguments, read, timeout)))
        result = self._open[ticket] = asyncio.Future[Outcome]()
        try:
            return await asyncio.wait_for(result, timeout + grace)
        except TimeoutError:
            self.end(CallFailure.timeout(timeout))
            return CallFailure.timeout(timeout)
        finally:
            del self._open[ticket]

    def end(self, failure: CallFailure | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the function has started
        status = self._process.wait()
        if self._listener is not None:
            self._listener.cancel()
        (self._writer or self._channel).close()
        for result in self._open.values():
            if not result.done():
                result.set_result(failure or CallFailure(f"its worker process died, with exit status {status}"))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ticket, outcome = await main.receive(reader)
                if ticket in self._open and not self._open[ticket].done():
                    self._open[ticket].set_result(outcome)
        self.end()


class _Worker:
    """A place in the pool, filled by one process after another."""

    def __init__(self, sources: dict[int, bytes], concurrent: bool, threads: int | None) -> None:
        self._sources, self._concurrent, self._threads = sources, concurrent, threads
        self._process: _Process | None = None
        self._starting = asyncio.Lock()

    async def ready(self) -> _Process:
        async with self._starting:
            if self._process is None or self._process.ended:
                self._process = _Process(self._threads)
                try:
                    await self._process.load(self._sources, self._concurrent)
                except BaseException:
                    self._process.end()
                    raise
            return self._process

    def end(self) -> None:
        if self._process is not None:
            self._process.end()


class _Lane:
    """Workers that have the same functions. Plain ones take one call at a time."""

    def __init__(self, functions: Sequence[LoadedFunction], size: int) -> None:
        self.indices = {function: index for index, function in enumerate(functions)}
        sources, threads = dict(enumerate(map(_source, functions))), None if functions[0].traits.warm_up else 1
        self.workers = [_Worker(sources, functions[0].is_async, threads) for _ in range(size)]
        self.idle = list(self.workers)
        self.vacancy = asyncio.Semaphore(size)


class WorkerPool:
    """`size` workers share the plain functions. An async one, or one that loads a model, has a worker to itself."""

    def __init__(self, functions: Sequence[LoadedFunction], size: int, timeout: float) -> None:
        self._timeout = timeout
        apart = [function for function in functions if function.is_async or function.traits.warm_up]
        shared = [function for function in functions if function not in apart]
        lanes = [_Lane([function], 1) for function in apart] + ([_Lane(shared, size)] if shared else [])
        self._lanes = {function: lane for lane in lanes for function in lane.indices}
        self._workers = [each for lane in lanes for each in lane.workers]

    async def start(self) -> None:
        await gather(each.ready() for each in self._workers)

    async def call(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        lane = self._lanes[function]
        message = lane.indices[function], arguments, function.reader, self._timeout
        if function.is_async:
            return await (await lane.workers[0].ready()).call(*message, _GRACE_SECONDS)
        async with lane.vacancy:
            chosen = lane.idle.pop()
            try:
                return await (await chosen.ready()).call(*message, 0)
            except asyncio.CancelledError:
                chosen.end()  # it is still busy with a call that nobody wants
                raise
            finally:
                lane.idle.append(chosen)

    def close(self) -> None:
        for each in self._workers:
            each.end()


def _source(function: LoadedFunction) -> bytes:
    try:
        return bytes(cloudpickle.dumps((function.named or function.function, function.traits.warm_up)))
    except Exception as error:  # whatever its closure holds decides the kind
        raise InputError(
            f"the function {function.name} can't be sent to a worker process ({error_summary(error)}). "
            "Set reward.workers=0 to run it in the trainer's process."
        ) from None
