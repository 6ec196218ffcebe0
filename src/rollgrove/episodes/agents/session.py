"""Answering the requests of one episode, within the episode's limits.

A reply counts, and is trained, from the moment at which it is sent to the agent. One that nobody waits for any more is
kept in case the client tries again, and is dropped at the end of the episode.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from rollgrove.data.cells import BadRow
from rollgrove.episodes.agents.conversation import Conversation, Turn
from rollgrove.episodes.agents.idle_timer import IdleTimer
from rollgrove.episodes.agents.limits import EpisodeLimits
from rollgrove.episodes.agents.matching import tools_key
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.episodes.endpoint.replies import (
    Completion,
    Reply,
    ReplyContext,
    format_for,
    is_surely_too_long,
    prepare_messages,
    refusing_bad_messages,
)
from rollgrove.episodes.endpoint.requests import ChatRequest
from rollgrove.episodes.endpoint.server import SendText, invalid_key
from rollgrove.episodes.runner import GenerateFn
from rollgrove.types import GenerationRequest, Message, SamplingParams, Trajectory
from rollgrove.utils.images import PromptImages, with_image_keys
from rollgrove.utils.runtime import gather
from rollgrove.utils.thinking import CompletionParts

EPISODE_IS_OVER = "The API key belongs to no running episode. Use the api_key that this call of the agent was given."


@dataclass(frozen=True)
class _Sampling:
    """The replies to one request, while they are being sampled."""

    context: ReplyContext
    tools_key: str
    parent: Turn | None
    new_messages: list[Message]
    num_reused_tokens: int
    """The length of the sequence that ends with `parent`."""
    requests: list[GenerationRequest]
    task: asyncio.Task[list[Trajectory]]


class EpisodeSession:
    """The `Session` of one episode's API key."""

    def __init__(
        self,
        chat: ChatFormat,
        generate: GenerateFn,
        episode_request: GenerationRequest,
        limits: EpisodeLimits,
        idle_timer: IdleTimer,
        check_settings: Callable[[ChatRequest, SamplingParams], None],
        image_input: ImageInput | None = None,
    ) -> None:
        self.conversation = Conversation()
        self.sampler_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Done if the sampler has failed. That ends the run, whatever the agent does with the error that it gets."""
        self._chat = chat
        self._generate = generate
        self._episode_request = episode_request
        self._limits = limits
        self._idle_timer = idle_timer
        self._check_settings = check_settings
        self._image_input = image_input

        self._is_closed = False
        self._formats: dict[str, ChatFormat] = {}
        self._replies_by_context: Counter[int] = Counter()
        self._tasks: set[asyncio.Task[list[Trajectory]]] = set()
        # The keys of the next two attributes are the digests of requests.
        self._abandoned: defaultdict[int, list[_Sampling]] = defaultdict(list)
        self._answered: dict[int, Completion] = {}

    async def complete(self, request: ChatRequest, send_text: SendText | None) -> Completion:
        """Answer a request. A stream is sent only when its reply is whole, so the agent gets all that is trained."""
        if self._is_closed:
            raise invalid_key(EPISODE_IS_OVER)
        self._check_settings(request, self._episode_request.sampling)
        abandoned = self._abandoned.get(request.digest)
        if request.is_retry and not abandoned and request.digest in self._answered:
            return self._answered[request.digest]  # The client had given up just before the answer arrived.

        with self._limits.reserving_turns(request.num_replies):
            sampling = abandoned.pop() if abandoned else self._start_sampling(request)
            self._answered.pop(request.digest, None)
            with self._idle_timer.paused():
                results = await self._wait_for(sampling)
        self._answered[request.digest] = self._deliver(sampling, results)
        return self._answered[request.digest]

    async def close(self) -> None:
        """Stop all sampling. The requests that are still open get an error."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_sampling(self, request: ChatRequest) -> _Sampling:
        key = tools_key(request.tools)
        if key not in self._formats:
            self._formats[key] = format_for(self._chat, request)
        chat = self._formats[key]
        parent, new_messages = self.conversation.continue_from(request.messages, key)
        with refusing_bad_messages():
            try:
                reused, new_tokens, images = self._render(chat, parent, new_messages, request)
            except BadRow:
                if parent is None:
                    raise
                # Some templates move a later system message to the start, which rewrites the history.
                parent = None
                new_messages = request.messages
                reused, new_tokens, images = self._render(chat, parent, new_messages, request)
            context = ReplyContext.create(request, chat, reused + new_tokens, images)

        requests = self._generation_requests(context, len(reused))
        task = asyncio.create_task(gather(map(self._sample, requests)))
        self._tasks.add(task)
        return _Sampling(context, key, parent, new_messages, len(reused), requests, task)

    def _render(
        self, chat: ChatFormat, parent: Turn | None, messages: list[Message], request: ChatRequest
    ) -> tuple[list[int], list[int], PromptImages]:
        """Return the tokens up to the end of `parent`, those of the messages that follow it, and the images of both."""
        if is_surely_too_long(messages, self._limits.max_context_tokens):
            raise self._limits.refuse_context(None)
        row_files = [image.file for image in self._episode_request.images]
        chat, messages = prepare_messages(chat, messages, request, self._image_input, row_files)
        if parent is None:
            return [], *chat.prompt_with_images(messages)
        reused = parent.all_tokens()
        tokens, images = chat.between_turns_with_images(parent.sampled.tokens, messages, parent.reply.tool_calls)
        return reused, tokens, (*parent.images, *(image.shifted(len(reused)) for image in images))

    async def _sample(self, request: GenerationRequest) -> Trajectory:
        (sampled,) = await self._generate(request)
        return sampled

    def _generation_requests(self, context: ReplyContext, num_reused_tokens: int) -> list[GenerationRequest]:
        tokens = context.tokens
        run_sampling = self._episode_request.sampling
        sampling = replace(
            run_sampling,
            max_new_tokens=self._limits.max_reply_tokens(len(tokens), context.request.max_tokens),
            stop=tuple(dict.fromkeys(run_sampling.stop + context.request.stop)),
        )
        # The seed comes from the context and not from a count of requests, since parallel calls arrive in any order.
        keys = with_image_keys(tokens, context.images) if context.images else np.array(tokens, np.int32)
        context_hash = xxhash.xxh3_64_intdigest(keys.tobytes()) >> 2
        first_reply = self._replies_by_context[context_hash]
        self._replies_by_context[context_hash] += context.request.num_replies
        return [
            GenerationRequest(
                tokens=tokens,
                num_samples=1,
                sampling=sampling,
                seed_key=(*self._episode_request.seed_key, context_hash + number),
                # The last sampled token has not been through the model, so it is not in the KV cache.
                previous_turn_tokens=max(0, num_reused_tokens - 1),
                images=context.images,
            )
            for number in range(first_reply, self._replies_by_context[context_hash])
        ]

    async def _wait_for(self, sampling: _Sampling) -> list[Trajectory]:
        try:
            await asyncio.wait([sampling.task])
        except asyncio.CancelledError:  # The client has disconnected. The sampling goes on.
            self._abandoned[sampling.context.request.digest].append(sampling)
            raise
        self._tasks.discard(sampling.task)
        if self._is_closed:
            raise invalid_key(EPISODE_IS_OVER)
        try:
            return sampling.task.result()
        except Exception as error:
            if not self.sampler_error.done():
                self.sampler_error.set_result(error)
            raise ApiError("The sampler has failed, and the run is stopping.", status=500) from error

    def _deliver(self, sampling: _Sampling, results: list[Trajectory]) -> Completion:
        """Add the replies to the conversation. Parallel calls may have used up some of the tokens meanwhile."""
        context = sampling.context
        input_tokens = context.tokens[sampling.num_reused_tokens :]
        replies: list[Reply] = []
        for sampled, request in zip(results, sampling.requests, strict=True):
            if replies and not self._limits.tokens_left:
                break
            num_allowed = self._limits.spend(sampled, len(request.tokens), context.request.max_tokens)
            if num_allowed < len(sampled.tokens):
                sampled = _truncated(sampled, num_allowed, context)
            reply = context.reply(sampled, request.seed_key)
            stop = context.request.stop
            turn = Turn(sampling.parent, sampling.new_messages, input_tokens, sampled, reply, stop, context.images)
            self.conversation.add(turn, sampling.tools_key)
            replies.append(reply)
        self._idle_timer.restart()
        return Completion(replies, sampling.num_reused_tokens + len(input_tokens))


def _truncated(sampled: Trajectory, length: int, context: ReplyContext) -> Trajectory:
    """Return what the sampler would have given under a limit of `length` tokens."""
    parsed = context.parse(sampled.tokens[:length])
    return Trajectory(
        tokens=sampled.tokens[:length],
        logprobs=sampled.logprobs[:length],
        loss_mask=sampled.loss_mask[:length],
        versions=sampled.versions[:length],
        routing=sampled.routing,
        text=parsed.content,
        finish_reason="length",
        parts=CompletionParts(parsed.reasoning, parsed.content, not parsed.content) if parsed.reasoning else None,
    )
