"""The built-in `python` tool, which runs the model's code in the sandbox."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from typing import Any

from rollgrove.episodes.tools import ServerFailure, Tool
from rollgrove.rewards.functions import without_partials
from rollgrove.sandbox import SandboxConfig, SandboxError, run_python
from rollgrove.sandbox.result import describe_limit
from rollgrove.utils.cores import count_usable_cores
from rollgrove.utils.text import tail

SANDBOX_NAME = "the sandbox"
"""The start of the message of each `ServerFailure` that the tool raises."""
_CONCURRENCY_WITH_URL = 32
_MAX_TRACEBACK_CHARACTERS = 400


class ProgramError(Exception):
    """A failure of the model's program."""


# The model reads the docstring and the results, so a change to their text changes training.
def python(code: str, *, sandbox: SandboxConfig | None = None) -> str:
    """Run a Python program and return what it prints. Each call starts fresh, and has no network.

    Args:
        code: The whole program. Use print to see a value.
    """
    sandbox = sandbox or SandboxConfig()
    result = run_python(code, config=sandbox)
    if result.ok:
        return (result.stdout + result.stderr).rstrip() or "The program printed nothing."

    if result.limit:
        error = describe_limit(result.limit, sandbox)
    else:
        error = tail(result.stderr.strip(), _MAX_TRACEBACK_CHARACTERS) or f"exit status {result.exit_status}"
    # The error comes first, since a long result loses its end.
    raise ProgramError(f"{error}\nOutput before that:\n{result.stdout}" if result.stdout else error)


def make_tool(function: Callable[..., Any], sandbox: SandboxConfig) -> Tool:
    """Return the tool for an entry of `episode.tools`. The `python` tool gets the run's settings."""
    if without_partials(function) is not python:
        return Tool(function)
    sandbox = getattr(function, "keywords", {}).get("sandbox", sandbox)
    return Tool(partial(function, sandbox=sandbox), server=_slots_for(sandbox))


class _SandboxSlots:
    """The `ToolServer` of the tool. It limits how many programs run at once, and the wait is not part of a call."""

    name = SANDBOX_NAME

    def __init__(self, count: int) -> None:
        self._count = count
        self._free_slots = asyncio.Semaphore(count)
        self._num_users = 0

    async def __aenter__(self) -> None:
        if not self._num_users:
            self._free_slots = asyncio.Semaphore(self._count)  # a semaphore belongs to one event loop
        self._num_users += 1

    async def __aexit__(self, *_: object) -> None:
        self._num_users -= 1

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator[object]:
        async with self._free_slots:
            try:
                yield self
            except SandboxError as error:
                raise ServerFailure(f"{self.name} failed: {error}") from error
            except TimeoutError as error:  # a slow program would have reached the sandbox's own limit first
                raise ServerFailure(f"{self.name} is too busy: {error}") from error


@cache
def _slots_for(sandbox: SandboxConfig) -> _SandboxSlots:
    """Return the slots that all tasks of a run share."""
    return _SandboxSlots(sandbox.concurrency or (_CONCURRENCY_WITH_URL if sandbox.url else count_usable_cores()))
