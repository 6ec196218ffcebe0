"""Calling a user's tool or environment, with a deadline."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from rollgrove.runtime import fulfil


class Caller:
    """Plain functions run on one thread of its own, since an object may be bound to the thread that made it.

    One that passes its deadline can't be ended, only left behind.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work, deadline = partial(_without_exit, function, *args, **kwargs), asyncio.timeout(self._timeout)
        try:
            async with deadline:
                result = work() if inspect.iscoroutinefunction(function) else await self._on_thread(work)
                return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that it awaited was cancelled") from error
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimeoutError(f"no result within {self._timeout:g} s (episode.timeout_s)") from None

    async def _on_thread(self, work: Callable[[], Any]) -> Any:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="rollgrove-episode", daemon=True)
            self._thread.start()
        self._jobs.put((result := Future[Any](), work))
        return await asyncio.wrap_future(result)

    def _serve(self) -> None:
        while job := self._jobs.get():
            fulfil(*job)


def _without_exit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Neither of these can be passed on by a future."""
    try:
        return function(*args, **kwargs)
    except (SystemExit, StopIteration) as error:
        raise RuntimeError(f"it raised {error!r}") from error
