"""Answering the requests of `rollgrove serve`. Each is sampled with its own settings, and no history is kept."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.episodes.endpoint.replies import (
    Completion,
    ReplyContext,
    format_for,
    is_surely_too_long,
    prepare_messages,
    refusing_bad_messages,
)
from rollgrove.episodes.endpoint.requests import ChatRequest
from rollgrove.episodes.endpoint.server import SendText
from rollgrove.episodes.endpoint.streaming import ReplyStream
from rollgrove.errors import InputError
from rollgrove.types import GenerationRequest, SamplingParams, Trajectory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import error_summary, excerpt

logger = logging.getLogger(__name__)

_SEED_BITS = 64
# The names of the fields come from clients, so their number needs a limit.
_MAX_WARNINGS = 100

StreamingGenerate = Callable[[GenerationRequest, Callable[[list[int]], None] | None], Awaitable[list[Trajectory]]]
"""The type of `BuiltinSampler.generate`."""


@dataclass(frozen=True)
class ServedChat:
    """How the served model is prompted and sampled."""

    chat: ChatFormat
    system_prompt: str | None
    """The system message of a conversation that has none."""
    sampling: SamplingParams
    """The settings that a request has left out. The stop strings apply besides the request's own."""
    max_context_tokens: int
    vocabulary_size: int
    image_input: ImageInput | None = None
    """None if the model reads only text."""


class ServingSession:
    """The `Session` of all clients."""

    def __init__(self, served: ServedChat, generate: StreamingGenerate, warn: Callable[[str], None]) -> None:
        self._served = served
        self._generate = generate
        self._warn = warn
        self._reported_fields: set[str] = set()

    async def complete(self, request: ChatRequest, send_text: SendText | None) -> Completion:
        self._report_unsupported(request)
        context = self._context(request)
        requests = self._generation_requests(context)
        stream = ReplyStream(context, send_text) if send_text else None
        sampling = asyncio.create_task(gather(self._sample(each, index, stream) for index, each in enumerate(requests)))
        try:
            if stream:
                await stream.send_until(sampling)
            results = await sampling
        finally:  # If the client has left, this frees its place in the batch.
            sampling.cancel()
            await asyncio.gather(sampling, return_exceptions=True)

        # The length gives the calls of each turn their own ids, even if a client sends the same seed every time.
        num_prompt_tokens = len(context.tokens)
        replies = [
            context.reply(sampled, (*each.seed_key, num_prompt_tokens))
            for sampled, each in zip(results, requests, strict=True)
        ]
        return Completion(replies, num_prompt_tokens)

    def _report_unsupported(self, request: ChatRequest) -> None:
        for name in request.unsupported:
            if name not in self._reported_fields and len(self._reported_fields) < _MAX_WARNINGS:
                self._reported_fields.add(name)
                self._warn(f"a request has the field {excerpt(name)}, which is not supported and has no effect.")

    def _context(self, request: ChatRequest) -> ReplyContext:
        served = self._served
        messages = request.messages
        if is_surely_too_long(messages, served.max_context_tokens):
            raise self._too_long(None)
        if served.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": served.system_prompt}, *messages]

        chat = format_for(served.chat, request)
        with_images, messages = prepare_messages(chat, messages, request, served.image_input)
        with refusing_bad_messages():
            context = ReplyContext.create(request, chat, *with_images.prompt_with_images(messages))
        if len(context.tokens) >= served.max_context_tokens:
            raise self._too_long(len(context.tokens))
        return context

    def _too_long(self, num_tokens: int | None) -> ApiError:
        advice = "Shorten them, or start the server with a larger --max-context-tokens."
        return ApiError.context_too_long(self._served.max_context_tokens, num_tokens, advice)

    def _generation_requests(self, context: ReplyContext) -> list[GenerationRequest]:
        served = self._served
        request = context.request
        tokens = context.tokens
        settings = dict(request.sampling)
        seed = settings.pop("seed", secrets.randbits(_SEED_BITS)) % 2**_SEED_BITS
        if (settings.get("top_k") or 0) >= served.vocabulary_size:  # It may not even fit into a tensor.
            settings["top_k"] = None
        if settings.get("top_p") == 0:  # Only the most likely token is left.
            settings |= {"temperature": 0.0, "top_p": 1.0}

        room = served.max_context_tokens - len(tokens)
        sampling = replace(
            served.sampling,
            max_new_tokens=min(room, request.max_tokens or room),
            stop=tuple(dict.fromkeys(served.sampling.stop + request.stop)),
            **settings,
        )
        # As the turn of an episode, a request uses the prefix cache, so a conversation's history is computed once.
        return [
            GenerationRequest(
                tokens, 1, sampling, seed_key=(seed, index), previous_turn_tokens=0, images=context.images
            )
            for index in range(request.num_replies)
        ]

    async def _sample(self, request: GenerationRequest, index: int, stream: ReplyStream | None) -> Trajectory:
        try:
            (sampled,) = await self._generate(request, partial(stream.update, index) if stream else None)
        except InputError as error:
            raise ApiError(f"The request can't be sampled: {error}") from None
        except Exception as error:  # The sampler starts a new engine for the next request.
            logger.exception("the sampler failed")
            self._warn(f"the sampler failed on a request: {error_summary(error)}")
            raise ApiError(f"The sampler has failed: {error_summary(error)}", status=500) from error
        return sampled
