"""Reading and checking the body of a chat completion request."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollgrove.episodes.endpoint.errors import ApiError
from rollgrove.episodes.endpoint.images import RequestImages
from rollgrove.episodes.endpoint.messages import ClientMessage, read_messages
from rollgrove.types import Message
from rollgrove.utils.text import error_summary

_MAX_REPLIES = 128
_MAX_STOP_STRINGS = 16
_MAX_STOP_CHARACTERS = 256
# These fields are about billing and bookkeeping at OpenAI. They have no effect on the reply there either.
_WITHOUT_EFFECT = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# The values with which clients say that they don't want a feature.
_NEUTRAL_VALUES: dict[str, Any] = {"response_format": {"type": "text"}, "repetition_penalty": 1, "modalities": ["text"]}


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    messages: Annotated[list[ClientMessage], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_REPLIES)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: str | Annotated[list[str], Field(max_length=_MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A chat completion request. A setting that the client has left out is None."""

    messages: list[Message]
    images: dict[str, bytes]
    """The file of each image in `messages`, by digest."""
    tools: list[dict[str, Any]]
    tool_choice: Literal["auto", "none", "required"]
    required_tool: str | None
    """The tool that the model must call, if `tool_choice` names one."""
    parallel_tool_calls: bool
    num_replies: int
    max_tokens: int | None
    stop: tuple[str, ...]
    stream: bool
    streams_usage: bool
    sampling: dict[str, Any]
    """Those of `temperature`, `top_p`, `top_k` and `seed` that the client has set. A `top_k` of None is no limit."""
    unsupported: list[str]
    """The fields that ask for something that the endpoint doesn't do, such as `logit_bias`."""
    digest: int
    """A hash of the body, by which a client's second attempt at the same request is recognized."""
    is_retry: bool
    """Whether the client says that its earlier attempt at this request has failed."""


def read_request(content: bytes, *, is_retry: bool = False, reads_images: bool = False) -> ChatRequest:
    """Return the request that an HTTP body holds. Raise `ApiError` if it is malformed."""
    body = _validate(content)
    extra = body.model_extra or {}
    if extra.get("functions"):
        raise ApiError("functions is an outdated field. Send the functions in tools.", param="functions")

    tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
    tool_choice, required_tool = _read_tool_choice(body)
    sampling = body.model_dump(include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True)
    if sampling.get("top_k", 1) <= 0:  # vLLM's clients turn it off with 0 or -1
        sampling["top_k"] = None
    images = RequestImages()
    messages = read_messages(body.messages, images if reads_images else None)
    return ChatRequest(
        messages=messages,
        images=images.by_digest,
        tools=tools,
        tool_choice=tool_choice,
        required_tool=required_tool,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        num_replies=body.n or 1,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=_read_stop(body.stop),
        stream=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        sampling=sampling,
        unsupported=[name for name, value in extra.items() if _asks_for_something(name, value)],
        digest=xxhash.xxh3_128_intdigest(content),
        is_retry=is_retry,
    )


def _validate(content: bytes) -> _Body:
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body of the request is not JSON: {error_summary(error)}") from None
    if not isinstance(data, dict):
        raise ApiError("The body of the request should be a JSON object.")
    try:
        return _Body.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        param = _path_in(data, first["loc"], is_missing=first["type"] == "missing")
        raise ApiError(f"{param}: {first['msg']}.", param=param) from None


def _path_in(data: Any, location: tuple[int | str, ...], *, is_missing: bool) -> str:
    """Return an error's place in the body, as in `messages[1].role`. pydantic's also has the names of types."""
    path = ""
    for position, step in enumerate(location, start=1):
        if isinstance(data, list) and isinstance(step, int):
            path += f"[{step}]"
            data = data[step]
        elif isinstance(data, dict) and (step in data or (is_missing and position == len(location))):
            path += f".{step}"
            data = data.get(step)
    return path.removeprefix(".")


def _read_tool_choice(body: _Body) -> tuple[Literal["auto", "none", "required"], str | None]:
    choice = body.tool_choice or "auto"
    names = [tool.function.name for tool in body.tools or ()]
    if isinstance(choice, _Tool):
        if choice.function.name not in names:
            raise ApiError(f"tool_choice names {choice.function.name}, which is not in tools.", param="tool_choice")
        return "required", choice.function.name
    if choice == "required" and not names:
        raise ApiError("tool_choice is required, but there are no tools.", param="tool_choice")
    return choice, None


def _read_stop(stop: str | list[str] | None) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or []
    if any(len(string) > _MAX_STOP_CHARACTERS for string in strings):
        raise ApiError(f"A stop string may have at most {_MAX_STOP_CHARACTERS} characters.", param="stop")
    return tuple(filter(None, strings))


def _asks_for_something(name: str, value: Any) -> bool:
    return bool(value) and name not in _WITHOUT_EFFECT and value != _NEUTRAL_VALUES.get(name)
