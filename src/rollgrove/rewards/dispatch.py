"""Decide where each reward function runs, so that it works as it does in the user's own program.

A function runs in a reward worker if it can. But a worker has only a copy of a function that was passed as a Python
object, and not everything can be copied: a lock, a client, a generator, or the script's other functions, which
`multiprocessing` looks up by name. Such a function moves to a thread in the trainer's process. From there, a function
that works only on the program's own thread, because it uses signals or an SQLite connection, moves to that thread.
"""

import copy
from collections.abc import Sequence

import cloudpickle

from rollgrove.config.schema import RewardConfig
from rollgrove.errors import InputError
from rollgrove.rewards.calls import call
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome
from rollgrove.rewards.workers.inline_pool import InlinePool
from rollgrove.rewards.workers.process_pool import WorkerPool
from rollgrove.utils.runtime import on_callers_thread
from rollgrove.utils.text import error_summary, print_text

# The errors of a function that looks for a part of the script which the worker's copy lacks.
_MISSING_STATE_ERRORS = ("PicklingError", "NameError", "KeyError", "AttributeError", "ModuleNotFoundError")
# The errors of signal, sqlite3, asyncio and math-verify on another thread. All their messages have the word "thread".
_WRONG_THREAD_ERRORS = ("ValueError", "ProgrammingError", "RuntimeError")


class Dispatcher:
    """A pool for all of a run's functions, made of the reward workers and the trainer's own process."""

    def __init__(self, functions: Sequence[LoadedFunction], config: RewardConfig) -> None:
        self._functions = functions
        self._config = config
        self._in_process = set() if config.workers else set(functions)
        self._on_callers_thread: set[LoadedFunction] = set()
        self._real_errors: set[tuple[LoadedFunction, str]] = set()
        """The types of error that a function has raised in both places, so that moving it does not help."""
        self._inline = InlinePool(list(self._in_process), config.timeout_s)
        self._workers: WorkerPool | None = None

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

        assert self._workers is not None
        outcome = await self._workers.call(function, arguments)
        if not function.is_python_object or not self._may_work_elsewhere(function, outcome, _MISSING_STATE_ERRORS):
            return outcome
        assert isinstance(outcome, CallFailure)
        second_outcome = await self._call_in_process(function, arguments)
        if isinstance(second_outcome, CallFailure):
            self._real_errors.add((function, outcome.error_type))
        else:
            self._move_in_process(function, f"it works there, but raised {outcome.error_type} in a worker")
        return second_outcome

    def close(self) -> None:
        self._close_workers()
        self._inline.close()

    async def _call_in_process(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        if function in self._on_callers_thread:
            return await _call_on_callers_thread(function, arguments)

        outcome = await self._inline.call(function, arguments)
        if function.is_async or not self._may_work_elsewhere(function, outcome, _WRONG_THREAD_ERRORS):
            return outcome
        assert isinstance(outcome, CallFailure)
        if "thread" not in outcome.error.rpartition("\n")[2]:
            return outcome
        second_outcome = await _call_on_callers_thread(function, arguments)
        if isinstance(second_outcome, CallFailure):
            self._real_errors.add((function, outcome.error_type))
        elif function not in self._on_callers_thread:
            self._on_callers_thread.add(function)
            _notice(
                f"the reward {function.name} works only on your program's own thread, so it runs there. Training waits "
                "for each call, and reward.timeout_s can't end one."
            )
        return second_outcome

    def _may_work_elsewhere(self, function: LoadedFunction, outcome: Outcome, error_types: Sequence[str]) -> bool:
        if not isinstance(outcome, CallFailure):
            return False
        return outcome.error_type in error_types and (function, outcome.error_type) not in self._real_errors

    def _movable(self) -> list[LoadedFunction]:
        return [
            function for function in self._functions if function.is_python_object and function not in self._in_process
        ]

    def _move_in_process(self, function: LoadedFunction, reason: str) -> None:
        if function not in self._in_process:
            self._in_process.add(function)
            _notice(f"the reward {function.name} runs in the trainer's process, as with reward.workers=0: {reason}.")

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


def _notice(text: str) -> None:
    print_text(f"notice: {text}", error=True)
