"""One connection to an MCP server, from the handshake until it is closed."""

import asyncio
import logging

import anyio
from mcp import Client, types

from rollgrove.episodes.mcp.transports import CommandTransport, HttpTransport
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


class Session:
    """A connection that lives in a task of its own.

    The `mcp` client must be opened and closed by the same task, but any episode may find that it must be replaced.
    """

    def __init__(self, transport: CommandTransport | HttpTransport) -> None:
        self._client: Client | None = None
        self._problem = "the connection is closed"
        self._has_tried = asyncio.Event()
        # Unlike `Task.cancel`, this scope can't interrupt the client while it stops the server's process.
        self._scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._hold_open(transport))

    async def client(self) -> Client:
        """Wait for the handshake. Raise `ConnectionError` if it has failed, or if the connection has closed since."""
        await self._has_tried.wait()
        if self._client is None:
            raise ConnectionError(self._problem)
        return self._client

    async def list_tools(self) -> list[types.Tool]:
        client = await self.client()
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    async def close(self) -> None:
        """Wait until the connection has closed, even if cancelled: the event loop must outlive the server's process."""
        self._scope.cancel()
        cancellation = None
        while not self._task.done():
            try:
                await asyncio.wait([self._task])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    async def _hold_open(self, transport: CommandTransport | HttpTransport) -> None:
        try:
            with self._scope:
                # Without the cache, a list of tools shows that the server is alive. Only a result's text is used.
                async with Client(transport.open(), cache=None, validate_tool_results=False) as self._client:
                    self._has_tried.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._problem = describe_error(error)
            logger.info("a connection to an MCP server has failed: %s", self._problem)
        finally:
            self._client = None
            self._has_tried.set()


def describe_error(error: BaseException) -> str:
    """Return one line for an error of the `mcp` client, which may be wrapped in exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (str(error).strip().partition("\n")[0] or error_summary(error)).removesuffix(".")
