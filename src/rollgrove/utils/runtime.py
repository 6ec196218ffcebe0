"""Threads and signals.

The training loop is a coroutine, on an event loop and a thread of our own, so the caller's loop and loop policy
don't matter. Meanwhile the caller's thread does the tensor work: it already has the OpenMP pool, and a second pool
would fight it for the cores.
"""

import asyncio
import contextlib
import os
import queue
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, Protocol, Self, TypeVar

from rollgrove.errors import Interrupted

P = ParamSpec("P")
T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequested(Exception):
    """Work was given up because a signal asked the run to stop."""


class ComputeFn(Protocol):
    async def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Do blocking work on the thread that does all the tensor work, one piece at a time."""


class WorkQueue:
    """Blocking work that one thread does, a piece at a time. Unlike an executor's, it can be left behind at exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    @classmethod
    def on_new_thread(cls, name: str) -> Self:
        threading.Thread(target=(work := cls()).serve, name=f"rollgrove-{name}", daemon=True).start()
        return work

    async def do(self, work: Callable[[], T]) -> T:
        self._queue.put((future := Future[T](), work))
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        while job := self._queue.get():
            future, work = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except (SystemExit, StopIteration) as error:  # neither can be passed on by a future
                    future.set_exception(RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__))
                except Exception as error:
                    future.set_exception(error)
            del job, future, work  # they may hold a whole batch

    def close(self) -> None:
        self._queue.put(None)


class Runtime:
    def __init__(self) -> None:
        self._work = WorkQueue()
        self._signal: int | None = None
        self._defers = False

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` to its end, doing what it passes to `compute`. Raises Interrupted after a signal."""
        outcome: Future[T] = Future()
        loop = asyncio.SelectorEventLoop()

        def drive() -> None:
            _running.set(self)
            try:
                with asyncio.Runner(loop_factory=lambda: loop) as runner:
                    outcome.set_result(runner.run(main))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                self._work.close()

        thread = threading.Thread(target=drive, name="rollgrove-loop", daemon=True)
        with self._catching_signals():
            thread.start()
            try:
                self._work.serve()
            except BaseException:  # a signal that can't wait: save nothing, but let the workers be ended
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
                raise
            finally:
                thread.join(timeout=10)
        if isinstance(outcome.exception(), StopRequested | None) and self._signal is not None:
            raise Interrupted(self._signal)
        return outcome.result()

    async def compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Do blocking work on the caller's thread, one piece at a time."""
        return await self._work.do(partial(work, *args, **kwargs))

    def defer_signals(self) -> None:
        """From now on there is work to save, so a signal only asks to stop. Ctrl-C after that still ends it at once."""
        self._defers = True

    def check_stop(self) -> None:
        """Call this wherever work can be given up with nothing half done."""
        if self._signal is not None:
            raise StopRequested

    async def unless_stopped(self, work: Awaitable[T], patience: float = 0.0) -> T:
        """Await `work`, but cancel it and raise Stopped on a signal, or `patience` seconds after one."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if patience <= 0:
                    self.check_stop()
                patience -= 0.1 * (self._signal is not None)
                await asyncio.wait([task], timeout=0.1)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(signum: int, _frame: object) -> None:
            if not self._defers or (self._signal and signum == signal.SIGINT):
                raise Interrupted(signum)
            if self._signal is None:
                self._signal = signum
                with contextlib.suppress(OSError):  # print() can't be entered twice
                    os.write(2, b"\nStopping, once the last finished step is saved. Ctrl-C now exits without that.\n")

        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {signum: signal.signal(signum, note) for signum in STOP_SIGNALS if on_main_thread}
        try:
            yield
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)


_running: ContextVar[Runtime] = ContextVar("runtime")


async def on_callers_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """For the code of a program that counts on its own thread, as code that uses signals does."""
    return await _running.get().compute(work, *args, **kwargs)


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like asyncio.gather, except that the first failure cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except BaseExceptionGroup as errors:
        failure = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise failure
