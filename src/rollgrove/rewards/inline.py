"""Reward functions in the trainer's own process, where they can keep state and be debugged."""

import asyncio
import copy
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from rollgrove.rewards.calls import Outcome, call, call_async
from rollgrove.rewards.functions import RewardFunction
from rollgrove.rewards.outcomes import Failure
from rollgrove.runtime import fulfil

_Calls = queue.SimpleQueue[tuple[Future[Outcome], Callable[[], Outcome]] | None]


class InlinePool:
    """Plain functions run one call at a time on a thread. One that times out can't be ended, only left behind."""

    def __init__(self, functions: Sequence[RewardFunction], timeout: float) -> None:
        self._functions, self._timeout = functions, timeout
        self._turn = asyncio.Lock()
        self._calls: _Calls = queue.SimpleQueue()

    async def start(self) -> None:
        def serve(calls: _Calls) -> None:
            while job := calls.get():
                fulfil(*job)

        self._calls = queue.SimpleQueue()
        threading.Thread(target=serve, args=[self._calls], name="rollgrove-rewards", daemon=True).start()

    async def call(self, index: int, arguments: dict[str, Any]) -> Outcome:
        reward, arguments = self._functions[index], copy.deepcopy(arguments)  # it must not change what is trained
        if reward.is_async:
            return await call_async(reward.function, arguments, self._timeout)
        async with self._turn:
            result: Future[Outcome] = Future()
            self._calls.put((result, partial(call, reward.function, arguments)))
            try:
                return await asyncio.wait_for(asyncio.wrap_future(result), self._timeout)
            except TimeoutError:
                self.close()
                await self.start()
                return Failure.timeout(self._timeout)

    def close(self) -> None:
        self._calls.put(None)
