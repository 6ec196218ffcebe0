"""Listing the tools of a run's MCP servers. The prompts describe the tools, so this comes before the data is read."""

from typing import Any

from rollgrove.config.rollout import EpisodeConfig
from rollgrove.episodes.mcp.server import McpServer
from rollgrove.episodes.tools import Tool
from rollgrove.utils.runtime import Runtime, gather


def load_mcp_tools(config: EpisodeConfig) -> list[Tool]:
    """Connect to each server, list its tools, and disconnect. A run connects again, on its own event loop."""
    servers = [McpServer(entry, config.timeout_s) for entry in config.mcp_servers]
    Runtime().run(gather(map(_list_tools, servers)))
    return [tool for server in servers for tool in tools_of_server(server)]


def tools_of_server(server: McpServer) -> list[Tool]:
    """Return the tools of a server that has been opened."""
    return [_as_tool(server, name) for name in server.schemas]


async def _list_tools(server: McpServer) -> None:
    async with server:
        pass


def _as_tool(server: McpServer, name: str) -> Tool:
    async def call(**arguments: Any) -> str:
        return await server.call_tool(name, arguments)

    call.__name__ = name
    return Tool(call, schema=server.schemas[name], server=server)
