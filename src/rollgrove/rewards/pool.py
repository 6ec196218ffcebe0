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
from typing import Any

import cloudpickle

from rollgrove.errors import InputError
from rollgrove.rewards import worker
from rollgrove.rewards.calls import Outcome
from rollgrove.rewards.functions import RewardFunction
from rollgrove.rewards.outcomes import Failure
from rollgrove.runtime import gather
from rollgrove.text import first_line

_START_SECONDS = 600
# An async worker times its own calls. If it is this late to say so, something blocks its loop.
_GRACE_SECONDS = 2


class _Process:
    """One worker's life. When it ends, its open calls fail."""

    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", worker.__name__, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be holding JSON
                start_new_session=True,  # Ctrl-C is for the trainer
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._open: dict[int, asyncio.Future[Outcome]] = {}
        self._tickets = itertools.count()
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self.ended = False

    async def load(self, sources: dict[int, str | bytes], concurrent: bool) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        self._writer.write(worker.frame((sys.path, sources, concurrent)))
        try:
            problem = await asyncio.wait_for(worker.receive(reader), _START_SECONDS)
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

    async def call(self, index: int, arguments: dict[str, Any], timeout: float, grace: float) -> Outcome:
        assert self._writer is not None
        ticket = next(self._tickets)
        self._writer.write(worker.frame((ticket, index, arguments, timeout)))
        result = self._open[ticket] = asyncio.Future[Outcome]()
        try:
            return await asyncio.wait_for(result, timeout + grace)
        except TimeoutError:
            self.end(Failure.timeout(timeout))
            return Failure.timeout(timeout)
        finally:
            del self._open[ticket]

    def end(self, failure: Failure | None = None) -> None:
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
                result.set_result(failure or Failure(f"its worker process died, with exit status {status}"))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ticket, outcome = await worker.receive(reader)
                if ticket in self._open and not self._open[ticket].done():
                    self._open[ticket].set_result(outcome)
        self.end()


class _Worker:
    """A place in the pool, filled by one process after another."""

    def __init__(self, sources: dict[int, str | bytes], concurrent: bool) -> None:
        self._sources, self._concurrent = sources, concurrent
        self._process: _Process | None = None
        self._starting = asyncio.Lock()

    async def ready(self) -> _Process:
        async with self._starting:
            if self._process is None or self._process.ended:
                self._process = _Process()
                try:
                    await self._process.load(self._sources, self._concurrent)
                except BaseException:
                    self._process.end()
                    raise
            return self._process

    def end(self) -> None:
        if self._process is not None:
            self._process.end()


class WorkerPool:
    """`size` workers share the plain functions, one call at a time. Each async function has a worker to itself."""

    def __init__(self, functions: Sequence[RewardFunction], size: int, timeout: float) -> None:
        self._timeout = timeout
        sources = dict(enumerate(map(_source, functions)))
        self._async = {i: _Worker({i: sources[i]}, True) for i, function in enumerate(functions) if function.is_async}
        plain = {index: source for index, source in sources.items() if index not in self._async}
        self._plain = [_Worker(plain, False) for _ in range(size if plain else 0)]
        self._idle = list(self._plain)
        self._vacancy = asyncio.Semaphore(len(self._plain))

    async def start(self) -> None:
        await gather(each.ready() for each in (*self._plain, *self._async.values()))

    async def call(self, index: int, arguments: dict[str, Any]) -> Outcome:
        if index in self._async:
            return await (await self._async[index].ready()).call(index, arguments, self._timeout, _GRACE_SECONDS)
        async with self._vacancy:
            chosen = self._idle.pop()
            try:
                return await (await chosen.ready()).call(index, arguments, self._timeout, 0)
            except asyncio.CancelledError:
                chosen.end()  # it is still busy with a call that nobody wants
                raise
            finally:
                self._idle.append(chosen)

    def close(self) -> None:
        for each in (*self._plain, *self._async.values()):
            each.end()


def _source(reward: RewardFunction) -> str | bytes:
    if not reward.given:
        return reward.entry.function
    try:
        return bytes(cloudpickle.dumps(reward.function))
    except Exception as error:  # whatever its closure holds decides the kind
        raise InputError(
            f"the reward {reward.name} can't be sent to a worker process ({first_line(error)}). "
            "Set reward.workers=0 to run it in the trainer's process."
        ) from None
