"""Calling a user's tool or environment, with a deadline."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from rollgrove.utils.runtime import WorkQueue


class ToolCaller:
    """Plain functions run on one thread of its own, since an object may be bound to the thread that made it.

    One that passes its deadline can't be ended, only left behind.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._work: WorkQueue | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._work:
            self._work.close()

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work, deadline = partial(function, *args, **kwargs), asyncio.timeout(self._timeout)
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
        self._work = self._work or WorkQueue.on_new_thread("episode")
        return await self._work.do(work)
