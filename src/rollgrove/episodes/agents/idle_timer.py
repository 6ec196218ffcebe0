"""The timeout of an agent. Waiting for the model can take any time, so only the time between requests is counted."""

import asyncio
import contextlib
from collections.abc import Iterator


class IdleTimer:
    """A timer that stands still until `restart` is first called, and while any request is open."""

    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.expired: asyncio.Future[None] = self._loop.create_future()
        self._seconds = seconds
        self._seconds_left = seconds
        self._num_open_requests = 0
        self._handle: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        """Give the agent its full time. A refused request doesn't, or an agent could repeat it for ever."""
        self.stop()
        self._seconds_left = self._seconds
        self._resume()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        self._num_open_requests += 1
        try:
            yield
        finally:
            self._num_open_requests -= 1
            self._resume()

    def stop(self) -> None:
        if self._handle:
            self._seconds_left = self._handle.when() - self._loop.time()
            self._handle.cancel()
            self._handle = None

    def _resume(self) -> None:
        if not self._num_open_requests:
            self._handle = self._loop.call_later(self._seconds_left, self._expire)

    def _expire(self) -> None:
        if not self.expired.done():
            self.expired.set_result(None)
