"""Call a user's tool or environment, with a timeout."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from rollgrove.rewards.functions import function_name
from rollgrove.utils.runtime import WorkQueue

logger = logging.getLogger(__name__)


class ToolCaller:
    """A context manager that calls sync or async functions, each call with a timeout.

    All sync calls of one caller run on the same thread, since an object may work only on the thread that created it.
    A thread can't be killed, so a sync call that times out is abandoned and keeps running.

    The model reads the errors that are raised here as a tool's result, so a change to their text changes training.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._work_queue: WorkQueue | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._work_queue:
            self._work_queue.close()

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = partial(function, *args, **kwargs)
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                if inspect.iscoroutinefunction(function):
                    result = job()
                else:
                    result = await self._run_on_thread(job)
                if inspect.isawaitable(result):
                    result = await result
                return result
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():  # the run is stopping, which is not the function's fault
                raise
            raise RuntimeError("something that it awaited was cancelled") from error
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        except TimeoutError:
            if not deadline.expired():  # the function raised this error itself
                raise
            logger.info("the tool or environment call %s timed out after %g s", function_name(function), self._timeout)
            raise TimeoutError(f"no result within {self._timeout:g} s (episode.timeout_s)") from None

    async def _run_on_thread(self, job: Callable[[], Any]) -> Any:
        if self._work_queue is None:
            self._work_queue = WorkQueue.on_new_thread("episode")
        # A sync function reads and sets the episode's context variables, as an async one does.
        context = contextvars.copy_context()
        result = await self._work_queue.run(partial(context.run, job))
        for variable, value in context.items():
            variable.set(value)
        return result
