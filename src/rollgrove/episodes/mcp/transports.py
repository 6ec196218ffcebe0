"""The two ways to reach an MCP server. Each keeps the details that explain a failure to the user."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any, TextIO

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from rollgrove.config.mcp import McpServerConfig
from rollgrove.errors import InputError
from rollgrove.utils.supervisor import supervised_stdio_command

_MAX_STDERR_BYTES = 1500
_PIPE_BYTES = 2**16


class CommandTransport:
    """A server process that talks over its stdin and stdout. Under its supervisor, it can't outlive the run."""

    advice = "Check that the command works in a shell, and that it writes nothing but MCP messages to stdout."

    def __init__(self, config: McpServerConfig) -> None:
        program, *arguments = config.command
        self._env = {name: _read_variable("pass_env", name) for name in config.pass_env} | config.env
        if program == "python":
            program = sys.executable
            if "PYTHONPATH" in os.environ:
                self._env.setdefault("PYTHONPATH", os.environ["PYTHONPATH"])
        if not shutil.which(program, path=self._env.get("PATH")):
            raise InputError(
                f"episode.mcp_servers has the command {config.label}, but there is no program {program} to run. "
                "Install it, or give its full path. For a script, name its interpreter first, as in python server.py. "
                "Each entry of episode.mcp_servers is one whole command."
            )
        self._command = [program, *arguments]
        self._stderr_tail = b""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        program, *arguments = supervised_stdio_command(self._command)
        parameters = StdioServerParameters(command=program, args=arguments, env=self._env)
        self._stderr_tail = b""
        with self._capture_stderr() as stderr:
            async with stdio_client(parameters, errlog=stderr) as streams:
                yield streams

    def details(self) -> str:
        text = self._stderr_tail.decode(errors="replace").strip()
        return f"\nThe end of its stderr:\n{text}" if text else ""

    @contextlib.contextmanager
    def _capture_stderr(self) -> Iterator[TextIO]:
        """Yield a pipe of which only the end is kept. A file would grow with each call that the server logs."""
        loop = asyncio.get_running_loop()
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                self._stderr_tail = (self._stderr_tail + os.read(read_end, _PIPE_BYTES))[-_MAX_STDERR_BYTES:]

        with os.fdopen(write_end, "w") as stderr:
            loop.add_reader(read_end, read)
            try:
                yield stderr
            finally:
                loop.remove_reader(read_end)
                read()
                os.close(read_end)


class HttpTransport:
    """A running server that speaks Streamable HTTP."""

    advice = "Check that the server is running, that the url has its path (usually /mcp), and the key in api_key_env."

    def __init__(self, config: McpServerConfig) -> None:
        assert config.url is not None
        self._url = config.url
        self._headers = dict(config.headers)
        if config.api_key_env:
            key = _read_variable("api_key_env", config.api_key_env).strip()
            if not re.fullmatch(r"[ -~]+", key):
                raise InputError("the variable that episode.mcp_servers names in api_key_env holds no key. Correct it.")
            self._headers[config.api_key_header or "Authorization"] = key if config.api_key_header else f"Bearer {key}"
        self._error_status: str | None = None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        self._error_status = None
        # The episodes have their own timeout and their own limit on concurrency.
        client = httpx2.AsyncClient(
            headers=self._headers,
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._note_status]},
        )
        async with (
            client,
            streamable_http_client(
                self._url, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def details(self) -> str:
        return f" Its last HTTP status was {self._error_status}." if self._error_status else ""

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._error_status = f"{response.status_code} {response.reason_phrase}" if response.is_error else None


def _read_variable(key: str, name: str) -> str:
    if name in os.environ:
        return os.environ[name]
    # A user may have written the secret itself in place of its name.
    shown = name if re.fullmatch(r"[A-Z][A-Z_]*\d?", name) else "a name"
    raise InputError(f"episode.mcp_servers has {shown} in {key}, but no such environment variable is set. Export it.")
