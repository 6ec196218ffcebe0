"""Recording the calls of tools, for `rollgrove try`. In training, only the model sees a tool's error."""

import contextlib
import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from rollgrove.episodes.setup import EpisodeSetup
from rollgrove.episodes.tools import ServerFailure, Tool


@dataclass
class RecordedToolCall:
    """A call that has reached the tool's function. A malformed call never does."""

    tool: Tool
    arguments: dict[str, Any]
    error: BaseException | None = None

    @contextlib.contextmanager
    def recording_error(self) -> Iterator[None]:
        try:
            yield
        except ServerFailure:  # it is reported as the episode's error
            raise
        except (Exception, SystemExit) as error:
            self.error = error
            raise


def with_recorded_tools(setup: EpisodeSetup, calls: list[RecordedToolCall]) -> EpisodeSetup:
    """Return a setup whose tools give the same results and errors, and append each call to `calls`."""
    return replace(setup, tools=[_recorded(tool, calls) for tool in setup.tools])


def _recorded(tool: Tool, calls: list[RecordedToolCall]) -> Tool:
    @wraps(tool.function, updated=())
    def call_and_record(**arguments: Any) -> Any:
        from_model = {name: value for name, value in arguments.items() if not (tool.takes_row and name == "row")}
        call = RecordedToolCall(tool, from_model)
        calls.append(call)
        with call.recording_error():
            return _watch(tool.function(**arguments), call)

    recorded = copy.copy(tool)
    recorded.function = call_and_record
    return recorded


def _watch(result: Any, call: RecordedToolCall) -> Any:
    """Return a stand-in for a result that runs the tool's code later: a coroutine, or a sync or async generator."""

    async def awaited(coroutine: Awaitable[Any]) -> Any:
        with call.recording_error():
            return _watch(await coroutine, call)

    def items() -> Iterator[Any]:
        with call.recording_error():
            yield from result

    async def async_items() -> AsyncIterator[Any]:
        with call.recording_error():
            async for item in result:
                yield item

    if inspect.isawaitable(result):
        return awaited(result)
    if isinstance(result, Iterator):
        return items()
    return async_items() if isinstance(result, AsyncIterator) else result
