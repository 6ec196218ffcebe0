"""The HTTP server: its routes, keys and size limit. What a request means is decided by the key's `Session`."""

import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from rollgrove.episodes.endpoint.access import LOOPBACK, refuse_web_page
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.replies import Completion
from rollgrove.episodes.endpoint.requests import ChatRequest, read_request
from rollgrove.episodes.endpoint.responses import ChunkWriter, Json, completion_json
from rollgrove.utils.text import error_summary

__all__ = ["LOOPBACK", "MAX_REQUEST_BYTES", "FindSession", "SendText", "Session", "invalid_key", "open_endpoint"]

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 8_000_000
"""Enough for a conversation of a million tokens."""
_MAX_REQUEST_BYTES_WITH_IMAGES = 64_000_000
# All agents of a step connect at about the same time. The kernel lowers this to its own limit.
_BACKLOG = 4096
_SHUTDOWN_SECONDS = 0.1

SendText = Callable[[int, str, str], Awaitable[None]]
"""A function that streams an unfinished reply. It takes the reply's index, and its content and reasoning so far."""


class Session(Protocol):
    """The side of the endpoint that has the model."""

    async def complete(self, request: ChatRequest, send_text: SendText | None) -> Completion:
        """Return the answer, or raise `ApiError`. The call is cancelled if the client disconnects.

        `send_text` is given if the client wants a stream. Text that is not passed to it is sent at the end.
        """


FindSession = Callable[[str], Session]
"""A function that returns the session of an API key, or raises `ApiError`. The key is empty if there was none."""


def invalid_key(message: str) -> ApiError:
    return ApiError(message, status=401, code="invalid_api_key")


@contextlib.asynccontextmanager
async def open_endpoint(
    find_session: FindSession,
    model: str,
    listener: socket.socket | None = None,
    *,
    refuses_web_pages: bool = False,
    reads_images: bool = False,
) -> AsyncIterator[int]:
    """Serve on the running event loop, and yield the port. `model` is the name that clients are told.

    `listener` is the socket to serve on. Default: a free port on loopback. An endpoint that accepts any key needs
    `refuses_web_pages`.
    """
    routes = _Routes(find_session, model, reads_images)
    max_bytes = _MAX_REQUEST_BYTES_WITH_IMAGES if reads_images else MAX_REQUEST_BYTES
    app = web.Application(client_max_size=max_bytes, middlewares=[_as_openai_errors])
    if refuses_web_pages:
        app.middlewares.append(_refusing_web_pages)
    app.router.add_post("/v1/chat/completions", routes.chat_completions)
    app.router.add_get("/v1/models", routes.list_models)
    app.router.add_get("/v1/models/{name:.+}", routes.describe_model)
    app.router.add_route("*", "/{path:.*}", routes.unknown)

    runner = web.AppRunner(
        app, access_log=None, logger=logger, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener or socket.create_server((LOOPBACK, 0)), backlog=_BACKLOG).start()
        yield int(runner.addresses[0][1])
    finally:
        await runner.cleanup()


class _Routes:
    def __init__(self, find_session: FindSession, model: str, reads_images: bool) -> None:
        self._reads_images = reads_images
        self._find_session = find_session
        self._model = model

    async def chat_completions(self, http_request: web.Request) -> web.StreamResponse:
        session = self._session_of(http_request)
        # The clients that OpenAI publishes count their attempts in this header.
        is_retry = http_request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        request = read_request(await _read_body(http_request), is_retry=is_retry, reads_images=self._reads_images)
        if request.stream:
            return await _EventStream(http_request, self._model).answer(session, request)
        return web.json_response(completion_json(await session.complete(request, None), self._model))

    async def list_models(self, http_request: web.Request) -> web.Response:
        self._session_of(http_request)
        return web.json_response({"object": "list", "data": [_model_json(self._model)]})

    async def describe_model(self, http_request: web.Request) -> web.Response:
        self._session_of(http_request)
        return web.json_response(_model_json(http_request.match_info["name"]))  # Every name means the one model.

    async def unknown(self, http_request: web.Request) -> web.Response:
        self._session_of(http_request)
        advice = ""
        if http_request.path.endswith("/responses"):
            advice = (
                " Make the client use Chat Completions in place of the Responses API. In the OpenAI Agents SDK, that "
                "is OpenAIChatCompletionsModel."
            )
        raise ApiError(
            f"There is no {http_request.method} {http_request.path}. This endpoint has POST /v1/chat/completions and "
            f"GET /v1/models.{advice}",
            status=404,
            code="unknown_url",
        )

    def _session_of(self, http_request: web.Request) -> Session:
        scheme, _, key = http_request.headers.get("Authorization", "").partition(" ")
        return self._find_session(key.strip() if scheme.lower() == "bearer" else "")


class _EventStream:
    """A response of server-sent events. It begins with its first chunk, so an earlier error keeps its HTTP status."""

    def __init__(self, http_request: web.Request, model: str) -> None:
        self._http_request = http_request
        self._chunks = ChunkWriter(model)
        self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def answer(self, session: Session, request: ChatRequest) -> web.StreamResponse:
        with contextlib.suppress(ConnectionResetError):  # The client has stopped reading.
            try:
                completion = await session.complete(request, self._send_text)
                await self._send(self._chunks.final_chunks(completion, with_usage=request.streams_usage))
            except ApiError as error:
                if not self._response.prepared:
                    raise
                await self._send([error.as_json()])
            await self._response.write_eof(b"data: [DONE]\n\n")
        return self._response

    async def _send_text(self, index: int, content: str, reasoning: str) -> None:
        await self._send(self._chunks.text_chunks(index, content, reasoning))

    async def _send(self, events: Iterable[Json]) -> None:
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        if text:
            await self._response.prepare(self._http_request)
            await self._response.write(text.encode())


async def _read_body(http_request: web.Request) -> bytes:
    """Return the body. One that is announced as too large is refused before any of it is read."""
    max_bytes = http_request.client_max_size
    if (http_request.content_length or 0) <= max_bytes:
        with contextlib.suppress(web.HTTPRequestEntityTooLarge):
            return await http_request.read()
    raise ApiError(f"The request is over {max_bytes // 10**6} MB.", status=413, code="request_too_large")


@web.middleware
async def _as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        api_error = error
    except Exception as error:
        logger.exception("a request to the endpoint failed")
        api_error = ApiError(f"The request failed in rollgrove: {error_summary(error)}", status=500)
    # The same request would fail again.
    return web.json_response(api_error.as_json(), status=api_error.status, headers={"X-Should-Retry": "false"})


@web.middleware
async def _refusing_web_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    refuse_web_page(request.headers.get("Host", ""), request.headers.get("Origin"))
    return await handler(request)


def _model_json(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "rollgrove"}
