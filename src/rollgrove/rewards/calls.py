"""Make one call of a reward function. The same code runs in a reward worker and in the trainer's process."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, SupportsIndex

from rollgrove.errors import Interrupted
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome, ResultParser, TextUse, parse_result

_thread_state = threading.local()


class _WatchedText(str):
    """A string that records whether a function uses it like a list. `answer_pairing.py` says why."""

    def __init__(self, _text: str) -> None:
        self.use = TextUse()

    def __iter__(self) -> Iterator[str]:
        for position, letter in enumerate(super().__iter__(), 1):
            self.use.letters_read = max(self.use.letters_read, position)
            yield letter
        self.use.letters_read = max(self.use.letters_read, super().__len__() + 1)

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        if isinstance(key, SupportsIndex):
            self.use.letters_read = max(self.use.letters_read, key.__index__() + 1)
        return super().__getitem__(key)

    def __len__(self) -> int:
        self.use.length_read = True
        return super().__len__()

    def __bool__(self) -> bool:
        return super().__len__() > 0  # `if answer:` does not count as reading the length

    def __reduce_ex__(self, _protocol: SupportsIndex) -> tuple[Any, ...]:
        return str, (str(self),)  # a copy, or what another process receives, is a plain string


def call(function: Callable[..., Any], arguments: Arguments, parser: ResultParser) -> Outcome:
    """Call a sync function and return its scores, or a `CallFailure`. The caller enforces the timeout."""
    values = _values_to_pass(arguments)
    start_time = time.perf_counter()
    try:
        result = function(**values)
        if inspect.isawaitable(result):  # a lambda or a decorator can hide that a function is async
            result = _wait_for(result)
        outcome = parse_result(result, arguments, parser)
    except Interrupted:
        raise
    except BaseException as error:  # even sys.exit() must fail only this call
        outcome = CallFailure.from_exception(error)
    outcome = replace(outcome, seconds=time.perf_counter() - start_time)
    return _with_text_use(outcome, arguments, values)


async def call_async(
    function: Callable[..., Any], arguments: Arguments, parser: ResultParser, timeout: float
) -> Outcome:
    """Call an async function and return its scores, or a `CallFailure`. Cancel the call after `timeout` seconds."""
    values = _values_to_pass(arguments)
    start_time = time.perf_counter()
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            outcome = parse_result(await function(**values), arguments, parser)
    except BaseException as error:
        task = asyncio.current_task()
        # The function can also raise CancelledError itself, by awaiting a task that it has cancelled.
        if isinstance(error, GeneratorExit) or (task and task.cancelling()):
            raise
        outcome = CallFailure.timeout(timeout) if deadline.expired() else CallFailure.from_exception(error)
    outcome = replace(outcome, seconds=time.perf_counter() - start_time)
    return _with_text_use(outcome, arguments, values)


def _wait_for(result: Awaitable[Any]) -> Any:
    """Await on this thread's own event loop. It lasts, since an async client is tied to the first loop that uses it."""
    if not hasattr(_thread_state, "loop"):
        _thread_state.loop = asyncio.SelectorEventLoop()
    return _thread_state.loop.run_until_complete(result)


def _values_to_pass(arguments: Arguments) -> dict[str, Any]:
    if arguments.watched is None:
        return arguments.values
    return arguments.values | {arguments.watched: _WatchedText(arguments.values[arguments.watched])}


def _with_text_use(outcome: Outcome, arguments: Arguments, values: dict[str, Any]) -> Outcome:
    if arguments.watched is None:
        return outcome
    return replace(outcome, text_use=values[arguments.watched].use)
