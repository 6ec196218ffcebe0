"""Call a user's tool or environment, with a timeout."""

import asyncio
import contextvars
import copy
import inspect
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes.tools import ConnectionLost, Tool, ToolCall, ToolServer, result_text
from rollgrove.rewards.functions import function_name
from rollgrove.types import Row
from rollgrove.utils.runtime import WorkQueue
from rollgrove.utils.text import excerpt

logger = logging.getLogger(__name__)


class ToolCaller:
    """A context manager that calls sync or async functions, each call with a timeout.

    All sync calls of one caller run on the same thread, since an object may work only on the thread that created it.
    A thread can't be killed, so a sync call that times out is abandoned and keeps running.

    The model reads the errors that are raised here as a tool's result, so a change to their text changes training.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._work_queue: WorkQueue | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._work_queue:
            self._work_queue.close()

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        job = partial(function, *args, **kwargs)
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                if inspect.iscoroutinefunction(function):
                    result = job()
                else:
                    result = await self._run_on_thread(job)
                if inspect.isawaitable(result):
                    result = await result
                return result
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():  # the run is stopping, which is not the function's fault
                raise
            raise RuntimeError("something that it awaited was cancelled") from error
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        except TimeoutError:
            if not deadline.expired():  # the function raised this error itself
                raise
            logger.info("the tool or environment call %s timed out after %g s", function_name(function), self._timeout)
            raise TimeoutError(f"no result within {self._timeout:g} s (episode.timeout_s)") from None

    async def _run_on_thread(self, job: Callable[[], Any]) -> Any:
        if self._work_queue is None:
            self._work_queue = WorkQueue.on_new_thread("episode")
        # A sync function reads and sets the episode's context variables, as an async one does.
        context = contextvars.copy_context()
        result = await self._work_queue.run(partial(context.run, job))
        for variable, value in context.items():
            variable.set(value)
        return result


class EpisodeTools:
    """The tools as one episode calls them: with its row, and with one connection to each server."""

    def __init__(self, config: EpisodeConfig, tools: Sequence[Tool], row: Row) -> None:
        self.by_name = {tool.name: tool for tool in tools}
        self._config = config
        self._row = row
        self._connections: dict[ToolServer, object] = {}

    async def call(self, call: ToolCall) -> str:
        """Return the tool's result as text. Any exception but `ServerFailure` is for the model to read."""
        tool = self.by_name.get(call.name)
        if call.problem or tool is None:
            names = ", ".join(self.by_name)
            raise ValueError(call.problem or f"there is no tool {excerpt(call.name, 60)}. The tools are {names}")
        arguments = tool.validate_arguments(call)
        if tool.takes_row:
            arguments["row"] = copy.deepcopy(self._row)
        if tool.server is None:
            return await self._call_function(tool, arguments)

        async with tool.server.calling() as connection:
            if self._connections.setdefault(tool.server, connection) is not connection:
                raise ConnectionLost(f"{tool.server.name} was lost during the episode, with its state.")
            return await self._call_function(tool, arguments)

    async def _call_function(self, tool: Tool, arguments: dict[str, Any]) -> str:
        with ToolCaller(self._config.timeout_s) as caller:
            result = await caller(tool.function, **arguments)
            # Each item has at least one token, so any further ones would be truncated.
            max_items = self._config.max_observation_tokens
            if isinstance(result, Iterator):
                result = await caller(list, itertools.islice(result, max_items))
            elif isinstance(result, AsyncIterator):
                result = await caller(_first_items, result, max_items)
        return result_text(result)


async def _first_items(items: AsyncIterator[Any], limit: int) -> list[Any]:
    collected = []
    async for item in items:
        collected.append(item)
        if len(collected) == limit:
            break
    return collected
