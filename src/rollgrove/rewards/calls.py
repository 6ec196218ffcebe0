"""Calling a function, in whichever process."""

import asyncio
from collections.abc import Callable
from typing import Any

from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome, Reader, read_result


def call(function: Callable[..., Any], arguments: Arguments, reader: Reader) -> Outcome:
    try:
        result = function(**arguments.values)
        if asyncio.iscoroutine(result):  # a lambda or decorator can hide that a function is async
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                result = runner.run(result)
        return read_result(result, arguments, reader)
    except BaseException as error:  # sys.exit() too is only this call's failure
        return CallFailure.of(error)


async def call_async(function: Callable[..., Any], arguments: Arguments, reader: Reader, timeout: float) -> Outcome:
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            return read_result(await function(**arguments.values), arguments, reader)
    except (Exception, SystemExit) as error:
        return CallFailure.timeout(timeout) if deadline.expired() else CallFailure.of(error)
