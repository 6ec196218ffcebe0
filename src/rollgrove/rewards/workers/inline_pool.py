"""Run reward functions in the trainer's process (`reward.workers=0`), where they can keep state and be debugged."""

import asyncio
import copy
import logging
import time
from collections.abc import Sequence
from functools import partial

from rollgrove.errors import InputError
from rollgrove.rewards.calls import call, call_async
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.rewards.workers.deadline import start_deadline
from rollgrove.utils.runtime import WorkQueue
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


class InlinePool:
    """A pool without processes. Sync functions run on one thread, one call at a time, and async ones on the event loop.

    A thread can't be killed. After a timeout it is abandoned, and later calls run on a new thread.
    """

    def __init__(self, functions: Sequence[LoadedFunction], timeout: float) -> None:
        self._functions = functions
        self._timeout = timeout
        self._thread_lock = asyncio.Lock()
        self._work_queue = WorkQueue()

    async def start(self) -> None:
        for function in self._functions:
            _warm_up(function)
        self._work_queue = WorkQueue.on_new_thread("rewards")

    async def call(self, reward: LoadedFunction, arguments: Arguments) -> Outcome:
        # The function gets a copy, so that it can't modify the samples that will be trained on.
        not_copied = {id(environment): environment for environment in arguments.environments}
        arguments = copy.deepcopy(arguments, memo=not_copied)
        if reward.is_async:
            start_deadline(self._timeout)
            return await call_async(reward.function, arguments, reward.parser, self._timeout)

        async with self._thread_lock:  # the wait for the thread doesn't count toward the timeout
            job = partial(call, reward.function, arguments, reward.parser)
            try:
                return await asyncio.wait_for(self._work_queue.run(job), self._timeout)
            except TimeoutError:
                logger.info("the reward %s timed out after %g s; starting a new thread", reward.name, self._timeout)
                self.close()
                self._work_queue = WorkQueue.on_new_thread("rewards")
                return CallFailure.timeout(self._timeout)

    def close(self) -> None:
        self._work_queue.close()


def _warm_up(function: LoadedFunction) -> None:
    """Do the function's slow preparation, such as loading a reward model, if it has any."""
    if not function.builtin_info.warm_up:
        return
    logger.info("loading the reward %s", function.name)
    start = time.monotonic()
    try:
        function.builtin_info.warm_up()
    except Exception as error:
        raise InputError(f"the reward {function.name} can't be loaded: {error_summary(error)}") from error
    logger.info("loaded the reward %s in %.1f s", function.name, time.monotonic() - start)
