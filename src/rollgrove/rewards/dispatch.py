"""Decide where each reward function runs, so that it works as it does in the user's own program.

A function runs in a reward worker if it can. But a worker has only a copy of a function that was passed as a Python
object, and not everything can be copied: a lock, a client, a generator, or the script's other functions, which
`multiprocessing` looks up by name. Such a function moves to a thread in the trainer's process. From there, a function
that works only on the program's own thread, because it uses signals or an SQLite connection, moves to that thread.

A move is tried by repeating a failed call. So that an ordinary failure is not repeated, and does not cost a function
its isolation, that needs an error which points to the place as its cause.
"""

import asyncio
import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

import cloudpickle

from rollgrove.config.reward import RewardConfig
from rollgrove.errors import InputError
from rollgrove.rewards.calls import call
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.rewards.workers.inline_pool import InlinePool
from rollgrove.rewards.workers.process_pool import WorkerPool
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import error_summary, print_text

CallFn = Callable[[Arguments], Awaitable[Outcome]]

# The errors of a function that looks for something which the script has set up, and which the worker's copy lacks.
_MISSING_STATE_ERRORS = ("PicklingError", "NameError", "KeyError", "AttributeError", "ModuleNotFoundError")
# The words of signal, sqlite3, asyncio and math-verify when they are used on another thread.
_WRONG_THREAD = re.compile("in main thread|that same thread|event loop in thread|threaded environment")


class Dispatcher:
    """A pool for all of a run's functions, made of the reward workers and the trainer's own process."""

    def __init__(self, functions: Sequence[LoadedFunction], config: RewardConfig) -> None:
        self._functions = functions
        self._config = config
        self._in_process = set() if config.workers else set(functions)
        self._on_callers_thread: set[LoadedFunction] = set()
        self._inline = InlinePool(list(self._in_process), config.timeout_s)
        self._workers: WorkerPool | None = None

        self._worker_calls: dict[LoadedFunction, set[asyncio.Task[Outcome]]] = defaultdict(set)
        """The calls that are in a worker now, or are waiting for one."""
        self._works_in_worker: set[LoadedFunction] = set()
        self._failed_moves: set[tuple[LoadedFunction, str]] = set()
        """The types of error that a function has raised in both places, so that moving it does not help."""
        self._move_lock = asyncio.Lock()
        self._thread_lock = asyncio.Lock()

    async def start(self) -> None:
        await self._inline.start()
        for function in self._movable():
            try:
                cloudpickle.dumps(function.function)
            except Exception as error:  # the type of the error depends on what the function holds
                self._move_in_process(function, f"it can't be copied to a worker ({error_summary(error)})")
        try:
            await self._start_workers()
        except InputError as error:
            suspects = self._movable()
            if not suspects:
                raise
            self._close_workers()
            for function in suspects:
                self._move_in_process(function, str(error).partition("\n")[0])
            await self._start_workers()

    async def call(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        if function in self._in_process:
            return await self._call_in_process(function, arguments)

        task = asyncio.create_task(self._call_in_worker(function, arguments))
        self._worker_calls[function].add(task)
        task.add_done_callback(self._worker_calls[function].discard)
        outcome = await task
        if isinstance(outcome, CallFailure) and await self._may_lack_script(function, outcome):
            return await self._try_in_process(function, arguments, outcome)
        return outcome

    @contextlib.asynccontextmanager
    async def copy_of(self, function: LoadedFunction) -> AsyncIterator[CallFn]:
        """Yield a caller of a copy in a new worker, whose calls leave the function's state alone.

        If no copy can be made, it calls the function itself.
        """
        with contextlib.ExitStack() as stack:
            call_copy = partial(self.call, function)
            if "environment" not in function.parameters.inputs:
                with contextlib.suppress(InputError):
                    pool = WorkerPool([function], 1, self._config.timeout_s, self._config.max_memory_gb)
                    stack.callback(pool.close)
                    await pool.start()
                    call_copy = partial(pool.call, function)
            yield call_copy

    def close(self) -> None:
        self._close_workers()
        self._inline.close()

    async def _call_in_worker(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        assert self._workers is not None
        outcome = await self._workers.call(function, arguments)
        if not isinstance(outcome, CallFailure):
            self._works_in_worker.add(function)
        return outcome

    async def _may_lack_script(self, function: LoadedFunction, failure: CallFailure) -> bool:
        """Return whether the call may have failed only because the worker lacks a part of the user's script."""
        if not function.is_python_object or failure.error_type not in _MISSING_STATE_ERRORS:
            return False
        if "__main__" in _message(failure):
            return True
        # These errors are also what an unexpected completion causes. Then the function works for other completions.
        if function not in self._works_in_worker and self._worker_calls[function]:
            await asyncio.wait(self._worker_calls[function])
        return function not in self._works_in_worker

    async def _try_in_process(self, function: LoadedFunction, arguments: Arguments, failure: CallFailure) -> Outcome:
        """Repeat a call that has failed in a worker. If it works in this process, the function stays here."""
        async with self._move_lock:
            if (function, failure.error_type) in self._failed_moves:
                return failure
            if function not in self._in_process:
                outcome = await self._call_in_process(function, arguments)
                if isinstance(outcome, CallFailure):
                    self._failed_moves.add((function, failure.error_type))
                else:
                    self._move_in_process(function, f"it works there, but raised {failure.error_type} in a worker")
                return outcome
        return await self._call_in_process(function, arguments)

    async def _call_in_process(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        if function.is_async:
            return await self._inline.call(function, arguments)

        async with self._thread_lock:  # the calls that are waiting learn from this one which thread to use
            if function in self._on_callers_thread:
                return await _call_on_callers_thread(function, arguments)
            outcome = await self._inline.call(function, arguments)
            if not isinstance(outcome, CallFailure) or not _WRONG_THREAD.search(_message(outcome)):
                return outcome
            if (function, outcome.error_type) in self._failed_moves:
                return outcome
            outcome = await _call_on_callers_thread(function, arguments)
            if isinstance(outcome, CallFailure) and _WRONG_THREAD.search(_message(outcome)):
                self._failed_moves.add((function, outcome.error_type))
            else:
                self._on_callers_thread.add(function)
                _notice(
                    f"the reward {function.name} works only on your program's own thread, so it runs there. Training "
                    "waits for each call, and reward.timeout_s can't end one."
                )
            return outcome

    def _movable(self) -> list[LoadedFunction]:
        return [
            function for function in self._functions if function.is_python_object and function not in self._in_process
        ]

    def _move_in_process(self, function: LoadedFunction, reason: str) -> None:
        if function not in self._in_process:
            self._in_process.add(function)
            _notice(
                f"the reward {function.name} runs in the trainer's process, as with reward.workers=0: {reason}. There "
                "it has no memory cap, and a call that times out keeps running."
            )

    async def _start_workers(self) -> None:
        functions = [function for function in self._functions if function not in self._in_process]
        if functions:
            self._workers = WorkerPool(
                functions, self._config.workers, self._config.timeout_s, self._config.max_memory_gb
            )
            await self._workers.start()

    def _close_workers(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None


async def _call_on_callers_thread(function: LoadedFunction, arguments: Arguments) -> Outcome:
    # The function gets a copy, so that it can't modify the samples that will be trained on.
    not_copied = {id(environment): environment for environment in arguments.environments}
    return await on_callers_thread(call, function.function, copy.deepcopy(arguments, not_copied), function.parser)


def _message(failure: CallFailure) -> str:
    """Return the last line of the traceback."""
    return failure.error.rpartition("\n")[2]


def _notice(text: str) -> None:
    print_text(f"notice: {text}", error=True)
