"""An MCP server as the episodes see it: calling its tools, telling its failures from the model's, and reconnecting."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator
from typing import Any, Self

from mcp import MCPError, types

from rollgrove.config.mcp import McpServerConfig
from rollgrove.episodes.mcp.messages import ToolError, result_text, tool_schema
from rollgrove.episodes.mcp.session import Session, describe_error
from rollgrove.episodes.mcp.transports import CommandTransport, HttpTransport
from rollgrove.episodes.tools import ConnectionLost, ServerFailure
from rollgrove.errors import InputError
from rollgrove.utils.text import did_you_mean

logger = logging.getLogger(__name__)

# A server can die or drop its session during the learner's step. After this long, it is checked before the next call.
_MAX_IDLE_SECONDS = 2.0
_RECONNECT_PAUSE_SECONDS = 1.0


class McpServer:
    """A `ToolServer` that speaks MCP. It can be opened again on another event loop, and must keep the same tools."""

    def __init__(self, config: McpServerConfig, call_timeout_s: float) -> None:
        self.name = f"the MCP server {config.label}"
        self.schemas: dict[str, dict[str, Any]] = {}
        """The schema of each tool that the model may call, by name. It is filled when the server is first opened."""
        self._config = config
        self._call_timeout_s = call_timeout_s
        self._transport = HttpTransport(config) if config.url else CommandTransport(config)
        self._session: Session | None = None
        self._last_answer_time = -math.inf
        self._repair: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._connect(self._config.start_timeout_s)
        except ServerFailure as error:
            raise InputError(str(error)) from None
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._repair:
            self._repair.cancel()
            await asyncio.gather(self._repair, return_exceptions=True)
            self._repair = None
        await self._disconnect()

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator[object]:
        is_repairing = self._repair is not None and not self._repair.done()
        if is_repairing or time.monotonic() - self._last_answer_time > _MAX_IDLE_SECONDS:
            await self._check_and_repair()
        session = self._session
        try:
            yield session
        except TimeoutError:
            # One slow call is an error for the model to read, but only if the server still answers others.
            await self._check_and_repair()
            if self._session is not session:
                raise ConnectionLost(
                    f"{self.name} answered nothing for {self._call_timeout_s:g} s (episode.timeout_s)."
                ) from None
            raise

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Return the result as text. Raise `ToolError` for the model to read, or else `ServerFailure`.

        A call is never sent twice, since the server may have acted on it before it failed.
        """
        try:
            if self._session is None:
                raise ConnectionError("the connection is closed")
            client = await self._session.client()
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                raise ToolError(error.message) from None
            self._last_answer_time = -math.inf
            raise ConnectionLost(self._describe(f"failed in a call of {name}: {describe_error(error)}.")) from None
        self._last_answer_time = time.monotonic()
        if result.is_error:
            raise ToolError(result_text(result))
        return result_text(result)

    async def _check_and_repair(self) -> None:
        """Reconnect unless the server answers. All episodes that wait share one attempt, and its failure."""
        if self._repair is None or self._repair.done():
            self._repair = asyncio.create_task(self._reconnect_if_silent())
        await asyncio.shield(self._repair)

    async def _reconnect_if_silent(self) -> None:
        if await self._is_answering():
            self._last_answer_time = time.monotonic()
            return None
        logger.warning("%s does not answer, so the run reconnects.%s", self.name, self._transport.details())
        await self._disconnect()
        deadline = time.monotonic() + self._config.start_timeout_s
        while True:
            try:
                return await self._connect(deadline - time.monotonic())
            except ServerFailure:
                if time.monotonic() + 2 * _RECONNECT_PAUSE_SECONDS > deadline:
                    raise
            await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)

    async def _is_answering(self) -> bool:
        if self._session is None:
            return False
        try:
            await asyncio.wait_for(self._session.list_tools(), self._call_timeout_s)
        except Exception as error:
            logger.info("%s has failed a check: %s", self.name, describe_error(error))
            return False
        return True

    async def _connect(self, timeout_s: float) -> None:
        session = Session(self._transport)
        try:
            self._set_schemas(await self._first_answer(session, timeout_s))
        except BaseException:
            await session.close()
            raise
        self._session = session
        self._last_answer_time = time.monotonic()

    async def _first_answer(self, session: Session, timeout_s: float) -> list[types.Tool]:
        try:
            return await asyncio.wait_for(session.list_tools(), timeout_s)
        except TimeoutError:
            problem = f"no answer within {self._config.start_timeout_s:g} s. If it needs longer, raise start_timeout_s"
        except Exception as error:
            problem = describe_error(error)
        raise ServerFailure(self._describe(f"did not list its tools: {problem}. {self._transport.advice}"))

    async def _disconnect(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
        self._last_answer_time = -math.inf

    def _set_schemas(self, tools: list[types.Tool]) -> None:
        """Keep the schemas of the chosen tools, or check that they are still those that the prompts describe."""
        offered = {tool.name: tool_schema(tool) for tool in tools}
        if self.schemas:
            changed = [name for name, schema in self.schemas.items() if offered.get(name) != schema]
            if changed:
                raise ServerFailure(
                    f"{self.name} has changed or removed tools that the prompts describe: {', '.join(changed)}. It "
                    "must offer the same tools each time that it starts."
                )
            return

        if not offered:
            raise ServerFailure(f"{self.name} has no tools. Remove it from episode.mcp_servers.")
        # The prompts must not depend on the order in which a server happens to list its tools.
        names = self._config.tools or sorted(offered)
        for name in names:
            if name not in offered:
                raise ServerFailure(
                    f"episode.mcp_servers has {name} in tools, but {self.name} has no such tool."
                    f"{did_you_mean(name, list(offered))} Its tools are {', '.join(sorted(offered))}."
                )
        self.schemas = {name: offered[name] for name in names}

    def _describe(self, problem: str) -> str:
        return f"{self.name} {problem}{self._transport.details()}"
