"""The way from a request's messages to the tokens that the model continues, and from its tokens to a reply."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import xxhash

from rollgrove.data.cells import BadRow
from rollgrove.episodes.chat_format import ChatFormat
from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.images import ImageInput
from rollgrove.episodes.endpoint.requests import ChatRequest
from rollgrove.episodes.formats.history import CALL_ID_LENGTH, call_entry
from rollgrove.episodes.formats.turn_parser import ParsedTurn
from rollgrove.errors import InputError
from rollgrove.types import Message, Trajectory
from rollgrove.utils.images import ImageFile, PromptImages

# The end of the context says whether the prompt has opened the model's thinking.
_CONTEXT_TAIL_TOKENS = 64
# No real text averages this many characters per token. Tokenizing megabytes would block all other requests.
_MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Reply:
    """An assistant's message, as the client gets it."""

    content: str
    reasoning: str
    tool_calls: list[Message]
    finish_reason: Literal["stop", "length", "tool_calls"]
    num_tokens: int
    num_malformed_calls: int
    """The number of calls that could not be parsed. Their text is in `content`."""


@dataclass(frozen=True)
class Completion:
    """The answer to one request. It has several replies if the request has set `n`."""

    replies: list[Reply]
    num_prompt_tokens: int


@dataclass(frozen=True)
class ReplyContext:
    """The tokens that the model continues, and what else is needed to read its reply."""

    request: ChatRequest
    chat: ChatFormat
    """The result of `format_for`."""
    rendered: list[int]
    """The conversation, up to the end of the generation prompt."""
    forced: list[int]
    """The beginning of a tool call, if `tool_choice` demands one. It is a part of the prompt, and is not trained."""
    images: PromptImages = ()
    """All images in `rendered`."""

    @classmethod
    def create(
        cls, request: ChatRequest, chat: ChatFormat, rendered: list[int], images: PromptImages = ()
    ) -> "ReplyContext":
        forced = []
        if request.tool_choice == "required":
            forced = chat.call_opening(rendered[-_CONTEXT_TAIL_TOKENS:], request.required_tool)
        elif request.tool_choice == "none":
            chat = chat.for_tools([])  # The prompt still describes the tools, so that the conversation goes on.
        return cls(request, chat, rendered, forced, images)

    @property
    def tokens(self) -> list[int]:
        return self.rendered + self.forced

    def parse(self, tokens: Sequence[int], *, is_partial: bool = False) -> ParsedTurn:
        context = self.rendered[-_CONTEXT_TAIL_TOKENS:]
        return self.chat.parse_turn(context, tokens, forced=self.forced, stop=self.request.stop, is_partial=is_partial)

    def reply(self, sampled: Trajectory, seed_key: tuple[int, ...]) -> Reply:
        """Return the reply for the sampled tokens. Its calls' ids come from `seed_key`, as a prompt may show them."""
        parsed = self.parse(sampled.tokens)
        valid_calls = [call for call in parsed.tool_calls if not call.problem]
        num_malformed_calls = len(parsed.tool_calls) - len(valid_calls)
        if not self.request.parallel_tool_calls:
            valid_calls = valid_calls[:1]

        tool_calls = []
        for index, call in enumerate(valid_calls):
            call_id = xxhash.xxh3_64_hexdigest(repr((seed_key, index)).encode())[:CALL_ID_LENGTH]
            tool_calls.append(
                call_entry(call_id, call.name, call.arguments if isinstance(call.arguments, dict) else {})
            )

        finish_reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if tool_calls else "stop"
        if sampled.finish_reason == "length":
            finish_reason = "length"
        return Reply(
            parsed.content, parsed.reasoning, tool_calls, finish_reason, len(sampled.tokens), num_malformed_calls
        )


def format_for(chat: ChatFormat, request: ChatRequest) -> ChatFormat:
    """Return the format that describes the request's tools to the model, and parses their calls."""
    with refusing_bad_messages():
        return chat.for_tools(request.tools)


def prepare_messages(
    chat: ChatFormat,
    messages: Sequence[Message],
    request: ChatRequest,
    image_input: ImageInput | None,
    known_files: Sequence[ImageFile] = (),
) -> tuple[ChatFormat, list[Message]]:
    """Return some of the request's messages as they are rendered, and the format that has their images."""
    if image_input is None:
        return chat, with_escaped_results(chat, messages)
    # The results come first: for some models, the plain marker is itself a special token.
    messages, files = image_input.take(with_escaped_results(chat, messages), request.images, known_files)
    return (chat.with_images(image_input.tokenizer, files) if files else chat), messages


def with_escaped_results(chat: ChatFormat, messages: Sequence[Message]) -> list[Message]:
    """Break up the special tokens in tool results. Their text comes from anywhere, and must not end or open a turn."""
    return [
        message | {"content": chat.escape(message["content"])} if message["role"] == "tool" else message
        for message in messages
    ]


def is_surely_too_long(messages: Sequence[Message], max_tokens: int) -> bool:
    return sum(len(message["content"]) for message in messages) > _MAX_CHARACTERS_PER_TOKEN * max_tokens


@contextlib.contextmanager
def refusing_bad_messages() -> Iterator[None]:
    """Turn the chat template's refusal into an error for the client."""
    try:
        yield
    except BadRow as error:
        raise ApiError(f"The request {str(error).rstrip('.')}.", param="messages") from None
    except InputError as error:
        raise ApiError(str(error), param="tools") from None
