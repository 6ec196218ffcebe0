"""Make one call of a reward function. The same code runs in a reward worker and in the trainer's process."""

import asyncio
from collections.abc import Callable
from typing import Any

from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome, ResultParser, parse_result


def call(function: Callable[..., Any], arguments: Arguments, parser: ResultParser) -> Outcome:
    """Call a sync function and return its scores, or a `CallFailure`. The caller enforces the timeout."""
    try:
        result = function(**arguments.values)
        if asyncio.iscoroutine(result):  # a lambda or a decorator can hide that a function is async
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                result = runner.run(result)
        return parse_result(result, arguments, parser)
    except BaseException as error:  # even sys.exit() must fail only this call
        return CallFailure.from_exception(error)


async def call_async(
    function: Callable[..., Any], arguments: Arguments, parser: ResultParser, timeout: float
) -> Outcome:
    """Call an async function and return its scores, or a `CallFailure`. Cancel the call after `timeout` seconds."""
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            return parse_result(await function(**arguments.values), arguments, parser)
    except (Exception, SystemExit) as error:
        if deadline.expired():
            return CallFailure.timeout(timeout)
        return CallFailure.from_exception(error)
