"""The two threads of a run, and its handling of signals.

The training loop is a coroutine. It runs on a new thread with its own event loop, so it does not matter whether the
caller already has a running event loop (as in a notebook) or another loop policy (such as uvloop).

The caller's thread, which called `rollgrove.train`, does all tensor work for the loop. That thread already has an
OpenMP thread pool. Tensor work on another thread would create a second pool, which would compete for the same cores.
The loop passes such work to the caller's thread with `Runtime.compute`.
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
from rollgrove.utils.forks import set_handler_for_this_process

P = ParamSpec("P")
T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_SIGNAL_POLL_SECONDS = 0.1
_THREAD_JOIN_SECONDS = 10
_STOPPING_MESSAGE = b"\nStopping after the last finished step is saved. Press Ctrl-C to exit now, without saving.\n"


class StopRequested(Exception):
    """The exception that abandons the current work after a signal. `Runtime.run` turns it into `Interrupted`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum


class ComputeFn(Protocol):
    """The type of `Runtime.compute`."""

    async def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a blocking function on the thread that does all tensor work. Calls run one at a time, in order."""


class WorkQueue:
    """A queue of blocking functions, which one thread runs in order.

    Unlike a `ThreadPoolExecutor`, it can use an existing thread, and a hanging function does not block Python's exit.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    @classmethod
    def on_new_thread(cls, name: str) -> Self:
        """Return a queue that a new daemon thread serves."""
        work_queue = cls()
        threading.Thread(target=work_queue.serve, name=f"rollgrove-{name}", daemon=True).start()
        return work_queue

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` on the queue's thread, and return its result."""
        future: Future[T] = Future()
        self._queue.put((future, work))
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        """Run the queued functions on the current thread, until `close` is called."""
        while True:
            item = self._queue.get()
            if item is None:
                return
            future, work = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except (SystemExit, StopIteration) as error:  # An asyncio future can't pass on either of these.
                    future.set_exception(RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__))
                except Exception as error:
                    future.set_exception(error)
            del item, future, work  # They may hold a whole batch, which must be freed before the next wait.

    def close(self) -> None:
        self._queue.put(None)


class Runtime:
    """The owner of a run's event loop thread, of the work queue for the caller's thread, and of the signal handlers."""

    def __init__(self) -> None:
        self._work_queue = WorkQueue()
        self._received_signal: int | None = None
        self._signals_are_deferred = False

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` on a new thread and return its result. Meanwhile this thread runs what is passed to `compute`.

        Raises Interrupted if a stop signal arrives.
        """
        outcome: Future[T] = Future()
        loop = asyncio.SelectorEventLoop()

        def run_event_loop() -> None:
            _current_runtime.set(self)
            try:
                with asyncio.Runner(loop_factory=lambda: loop) as runner:
                    outcome.set_result(runner.run(main))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                self._work_queue.close()

        def cancel_all_tasks() -> None:
            for task in asyncio.all_tasks(loop):
                task.cancel()

        thread = threading.Thread(target=run_event_loop, name="rollgrove-loop", daemon=True)
        with self._handle_signals():
            thread.start()
            try:
                self._work_queue.serve()
            except BaseException:
                # A signal asks for an immediate exit. Nothing is saved, but the cancelled tasks stop their workers.
                with contextlib.suppress(RuntimeError):  # The loop may be closed already.
                    loop.call_soon_threadsafe(cancel_all_tasks)
                raise
            finally:
                thread.join(timeout=_THREAD_JOIN_SECONDS)

        # If the run has failed for another reason, that error is more important than the signal.
        error = outcome.exception()
        if self._received_signal is not None and (error is None or isinstance(error, StopRequested)):
            raise Interrupted(self._received_signal)
        return outcome.result()

    async def compute(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a blocking function on the caller's thread. Calls run one at a time, in order."""
        return await self._work_queue.run(partial(work, *args, **kwargs))

    def defer_signals(self) -> None:
        """Make a signal request a graceful stop instead of an immediate exit, because there is now progress to save.

        A Ctrl-C after the first signal still exits immediately.
        """
        self._signals_are_deferred = True

    def check_stop(self) -> None:
        """Raise StopRequested if a signal has arrived. Call this only where stopping leaves nothing half done."""
        if self._received_signal is not None:
            raise StopRequested(self._received_signal)

    async def unless_stopped(self, work: Awaitable[T], grace_seconds: float = 0.0) -> T:
        """Await `work`. If a signal arrives, wait at most `grace_seconds` more, then cancel and raise StopRequested."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if grace_seconds <= 0:
                    self.check_stop()
                if self._received_signal is not None:
                    grace_seconds -= _SIGNAL_POLL_SECONDS
                await asyncio.wait([task], timeout=_SIGNAL_POLL_SECONDS)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    @contextlib.contextmanager
    def _handle_signals(self) -> Iterator[None]:
        """Install our signal handlers for the block. Python allows that only on the main thread."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for signum in STOP_SIGNALS:
                previous_handlers[signum] = set_handler_for_this_process(signum, self._on_signal)
        try:
            yield
        finally:
            for signum, handler in previous_handlers.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, signum: int, _frame: object) -> None:
        is_ctrl_c_while_stopping = self._received_signal is not None and signum == signal.SIGINT
        if not self._signals_are_deferred or is_ctrl_c_while_stopping:
            raise Interrupted(signum)
        if self._received_signal is None:
            self._received_signal = signum
            # The signal may have interrupted a call of `print`, which is not reentrant.
            with contextlib.suppress(OSError):
                os.write(2, _STOPPING_MESSAGE)


_current_runtime: ContextVar[Runtime] = ContextVar("runtime")


async def on_callers_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a function on the thread that started the run. User code may depend on that, for example to use signals."""
    return await _current_runtime.get().compute(work, *args, **kwargs)


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, like `asyncio.gather`, except that the first failure cancels the others."""
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                tasks.append(group.create_task(coroutine))
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_error  # Raised outside the `except` block, so that the traceback does not include the whole group.
