"""Heartbeat monitoring, which tells a dead or frozen worker from one that is only busy."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rollgrove.errors import WorkerLost
from rollgrove.utils.redaction import without_url_credentials

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 0.5
# A worker that answers but makes no progress gets this many times the timeout. It may only be waiting for a frozen
# peer, and the longer limit makes sure that the frozen worker is reported, not the waiting one.
_NO_PROGRESS_TIMEOUT_FACTOR = 1.5


class HeartbeatMonitor:
    """A background task that polls one worker, and marks it as lost if it is dead or frozen.

    `heartbeat` asks the worker for its progress counter. It returns None if the worker has no work, and raises if the
    worker is dead. The worker is frozen if it does not answer for `timeout` seconds, or if it has work and its counter
    stays the same for 1.5 times as long.
    """

    def __init__(self, name: str, heartbeat: Callable[[], Awaitable[float | None]], timeout: float) -> None:
        self._name = name
        self._heartbeat = heartbeat
        self._timeout = timeout
        self._lost_message: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._poll_task: asyncio.Task[None] | None = None

    @property
    def lost(self) -> str | None:
        """The message that says how the worker was lost, or None while it is alive."""
        return self._lost_message.result() if self._lost_message.done() else None

    def start(self) -> None:
        self._poll_task = asyncio.create_task(self._poll())

    def mark_lost(self, reason: str) -> WorkerLost:
        """Stop polling, and return the exception to raise. Only the first `reason`, such as "died", is kept."""
        if not self._lost_message.done():
            message = f"{self._name} {reason}"
            logger.info("%s", without_url_credentials(message))  # The name of a server contains its URL.
            self._lost_message.set_result(message)
        if self._poll_task is not None:
            self._poll_task.cancel()
        return WorkerLost(self.lost)

    async def guard(self, work: Awaitable[T]) -> T:
        """Await `work`. If the worker is lost first, cancel it and raise WorkerLost."""
        task = asyncio.ensure_future(work)
        try:
            futures: set[asyncio.Future[Any]] = {task, self._lost_message}
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise WorkerLost(self.lost)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _poll(self) -> None:
        # Time is counted in ticks, not read from a clock, so that none passes while this process is itself suspended.
        seconds_without_answer = 0.0
        seconds_without_progress = 0.0
        no_progress_timeout = _NO_PROGRESS_TIMEOUT_FACTOR * self._timeout
        last_progress = None
        request = asyncio.ensure_future(self._heartbeat())
        try:
            while seconds_without_answer < self._timeout and seconds_without_progress < no_progress_timeout:
                await asyncio.sleep(_TICK_SECONDS)
                if not request.done():
                    seconds_without_answer += _TICK_SECONDS
                    continue
                if request.exception():
                    self.mark_lost(f"can't be reached ({request.exception()})")
                    return

                progress = request.result()
                if progress is not None and progress == last_progress:
                    seconds_without_progress += seconds_without_answer + _TICK_SECONDS
                else:
                    seconds_without_progress = 0.0
                seconds_without_answer = 0.0
                last_progress = progress
                request = asyncio.ensure_future(self._heartbeat())

            symptom = "no answer" if seconds_without_answer >= self._timeout else "no progress"
            self.mark_lost(f"is frozen: {symptom} for {self._timeout:g} s (cluster.timeout_s)")
        finally:
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)
