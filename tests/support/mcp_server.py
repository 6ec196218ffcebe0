"""A real MCP server. As a script it serves stdio, and `serve_http` serves it on loopback from a thread."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError


def make_server(description="Add two numbers."):
    server = MCPServer("test", log_level="CRITICAL")

    @server.tool(description=description)
    def add(a: int, b: int) -> int:
        if a < 0:
            raise ToolError("a is negative")
        return a + b

    @server.tool()
    def picture() -> list:
        return ["a <eos> dot", Image(data=b"dot", format="png")]

    @server.tool()
    def variable(name: str) -> str:
        return os.environ.get(name, "unset")

    @server.tool()
    async def fail(how: str) -> str:
        if how == "exit":
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        if how == "freeze":
            time.sleep(20)  # noqa: ASYNC251 (it blocks the whole server)
        await asyncio.sleep(20)
        return "late"

    return server


@contextlib.contextmanager
def serve_http(port=0, headers=None, description="Add two numbers."):
    """Yield the URL of a server that refuses each request without `headers`. The caller may change that dict."""
    import uvicorn

    app = make_server(description).streamable_http_app()

    async def check_headers(scope, receive, send):
        required = {(name.encode(), value.encode()) for name, value in (headers or {}).items()}
        if scope["type"] == "lifespan" or required <= set(scope["headers"]):
            await app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})

    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(check_headers, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


if __name__ == "__main__":
    child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL, start_new_session=True)
    with Path("pids.txt").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)
    make_server().run()
