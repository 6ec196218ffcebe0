"""Telling a dead or frozen worker from a busy one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rollgrove.errors import WorkerLost

T = TypeVar("T")

_TICK_SECONDS = 0.5
# One that waits for a frozen peer makes no progress either, so it gets longer, and the peer is the one blamed.
_STALL_FACTOR = 1.5


class HeartbeatMonitor:
    """Takes a worker's pulse: a count of its progress while it has work, else None. It raises WorkerLost if dead."""

    def __init__(self, name: str, heartbeat: Callable[[], Awaitable[float | None]], timeout: float) -> None:
        self._name, self._heartbeat, self._timeout = name, heartbeat, timeout
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._task: asyncio.Task[None] | None = None

    @property
    def lost(self) -> str | None:
        return self._lost.result() if self._lost.done() else None

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep_watch())

    def mark_lost(self, how: str) -> WorkerLost:
        if not self._lost.done():
            self._lost.set_result(f"{self._name} {how}")
        if self._task is not None:
            self._task.cancel()
        return WorkerLost(self.lost)

    async def guard(self, work: Awaitable[T]) -> T:
        """Await `work`, unless the worker is lost first."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait(set[asyncio.Future[Any]]([task, self._lost]), return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise WorkerLost(self.lost)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _keep_watch(self) -> None:
        # Time is counted in ticks, so that none passes while this process is itself suspended.
        silent = stalled = 0.0
        last, asking = None, asyncio.ensure_future(self._heartbeat())
        try:
            while silent < self._timeout and stalled < _STALL_FACTOR * self._timeout:
                await asyncio.sleep(_TICK_SECONDS)
                if not asking.done():
                    silent += _TICK_SECONDS
                elif asking.exception():
                    self.mark_lost(f"can't be reached ({asking.exception()})")
                    return
                else:
                    stuck = asking.result() is not None and asking.result() == last
                    silent, stalled, last = 0.0, stalled + silent + _TICK_SECONDS if stuck else 0.0, asking.result()
                    asking = asyncio.ensure_future(self._heartbeat())
            sign = "no answer" if silent >= self._timeout else "no progress"
            self.mark_lost(f"is frozen: {sign} for {self._timeout:g} s (cluster.timeout_s)")
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)
