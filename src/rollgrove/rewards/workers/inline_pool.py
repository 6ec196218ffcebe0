"""Reward functions in the trainer's own process, where they can keep state and be debugged."""

import asyncio
import copy
from collections.abc import Sequence
from functools import partial

from rollgrove.errors import InputError
from rollgrove.rewards.calls import call, call_async
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.utils.runtime import WorkQueue
from rollgrove.utils.text import error_summary


class InlinePool:
    """Plain functions run one call at a time on a thread. One that times out can't be ended, only left behind."""

    def __init__(self, functions: Sequence[LoadedFunction], timeout: float) -> None:
        self._functions, self._timeout = functions, timeout
        self._turn = asyncio.Lock()
        self._work = WorkQueue()

    async def start(self) -> None:
        for function in self._functions:
            try:
                if function.traits.warm_up:
                    function.traits.warm_up()
            except Exception as error:
                raise InputError(f"the reward {function.name} can't be loaded: {error_summary(error)}") from error
        self._work = WorkQueue.on_new_thread("rewards")

    async def call(self, reward: LoadedFunction, arguments: Arguments) -> Outcome:
        # It must not change what is trained.
        arguments = copy.deepcopy(arguments, {id(each): each for each in arguments.environments})
        if reward.is_async:
            return await call_async(reward.function, arguments, reward.reader, self._timeout)
        async with self._turn:
            work = partial(call, reward.function, arguments, reward.reader)
            try:
                return await asyncio.wait_for(self._work.do(work), self._timeout)
            except TimeoutError:
                self.close()
                self._work = WorkQueue.on_new_thread("rewards")
                return CallFailure.timeout(self._timeout)

    def close(self) -> None:
        self._work.close()
