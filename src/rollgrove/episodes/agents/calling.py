"""Calling the user's agent away from the run's event loop, which has to answer the agent's requests.

A sync agent gets a thread of its own. Async agents share one event loop on another thread, as they would in the user's
own program: they often share a client or a semaphore, and such an object works on only one loop.
"""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from rollgrove.utils.runtime import WorkQueue

_START_INTERVAL_SECONDS = 0.001


class AgentOutcome(NamedTuple):
    """What an agent has returned or raised. A `SystemExit` is carried like any other error."""

    result: Any = None
    error: BaseException | None = None


class _AgentLoop:
    """The event loop of all async agents. It lives as long as the process, like the clients that modules hold."""

    current: "_AgentLoop | None" = None

    def __init__(self) -> None:
        self._loop = asyncio.SelectorEventLoop()
        threading.Thread(target=self._loop.run_forever, name="rollgrove-agents", daemon=True).start()

    async def run(self, start: Callable[[], Awaitable[Any]]) -> AgentOutcome:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_await_outcome(start), self._loop))


class AgentCaller:
    def __init__(self, function: Callable[..., Any], timeout: float, on_blocked_loop: Callable[[], None]) -> None:
        self._function = function
        self._timeout = timeout
        self._on_blocked_loop = on_blocked_loop
        self._start_lock = asyncio.Lock()

    async def __call__(self, arguments: dict[str, Any], on_start: Callable[[], None]) -> AgentOutcome:
        """Run the agent to its end. Cancelling this cancels an async agent, but a sync one can only be abandoned."""
        job = partial(self._function, **arguments)
        if inspect.iscoroutinefunction(self._function):
            loop = await self._responsive_loop()
            on_start()
            return await loop.run(job)

        with contextlib.closing(await self._new_thread()) as thread:
            on_start()
            outcome = await thread.run(partial(_call_outcome, job))
        if inspect.isawaitable(outcome.result):  # a callable object, or a lambda around an async function
            loop = await self._responsive_loop()
            return await loop.run(lambda: outcome.result)
        return outcome

    async def _new_thread(self) -> WorkQueue:
        """Start one thread at a time, and let the run's loop answer the waiting requests between two starts.

        Agents often begin with CPU work: a new OpenAI client takes 30 ms to load its certificates. If a step's agents
        all began at once, each would wait for the work of all, and that time would count toward its timeout.
        """
        async with self._start_lock:
            await asyncio.sleep(_START_INTERVAL_SECONDS)
            return WorkQueue.on_new_thread("agent")

    async def _responsive_loop(self) -> _AgentLoop:
        """Return the agents' loop once it is free. If an agent blocks it for good, later ones get a new loop."""
        async with self._start_lock:
            loop = _AgentLoop.current or _AgentLoop()
            try:
                await asyncio.wait_for(loop.run(partial(asyncio.sleep, 0)), self._timeout)
            except TimeoutError:
                self._on_blocked_loop()
                loop = _AgentLoop()
            _AgentLoop.current = loop
            return loop


def _call_outcome(job: Callable[[], Any]) -> AgentOutcome:
    try:
        return AgentOutcome(job())
    except BaseException as error:
        return AgentOutcome(error=error)


async def _await_outcome(start: Callable[[], Awaitable[Any]]) -> AgentOutcome:
    try:
        return AgentOutcome(await start())
    except BaseException as error:
        return AgentOutcome(error=error)
