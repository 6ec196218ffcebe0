"""Writing a completion in OpenAI's format: as one JSON object, or as the chunks of a stream."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rollgrove.episodes.endpoint.replies import Completion, Reply
from rollgrove.types import Message

Json = dict[str, Any]


def completion_json(completion: Completion, model: str) -> Json:
    choices = [
        {"index": index, "message": _message(reply), "logprobs": None, "finish_reason": reply.finish_reason}
        for index, reply in enumerate(completion.replies)
    ]
    return _header("chat.completion", model) | {"choices": choices, "usage": _usage(completion)}


class ChunkWriter:
    """The chunks of one streamed completion. Each has only the text that the earlier chunks did not have."""

    def __init__(self, model: str) -> None:
        self._header = _header("chat.completion.chunk", model)
        self._started: set[int] = set()
        self._reasoning_sent: Counter[int] = Counter()
        self._content_sent: Counter[int] = Counter()

    def text_chunks(self, index: int, content: str, reasoning: str) -> Iterator[Json]:
        """Yield the chunks for the text that reply number `index` has so far."""
        if index not in self._started:
            self._started.add(index)
            yield self._chunk(index, {"role": "assistant", "content": ""})
        if len(reasoning) > self._reasoning_sent[index]:
            yield self._chunk(index, _reasoning_fields(reasoning[self._reasoning_sent[index] :]))
            self._reasoning_sent[index] = len(reasoning)
        if len(content) > self._content_sent[index]:
            yield self._chunk(index, {"content": content[self._content_sent[index] :]})
            self._content_sent[index] = len(content)

    def final_chunks(self, completion: Completion, *, with_usage: bool) -> Iterator[Json]:
        for index, reply in enumerate(completion.replies):
            yield from self.text_chunks(index, reply.content, reply.reasoning)
            for number, call in enumerate(reply.tool_calls):
                yield self._chunk(index, {"tool_calls": [{"index": number, **_call_json(call)}]})
            yield self._chunk(index, {}, reply.finish_reason)
        if with_usage:
            yield self._header | {"choices": [], "usage": _usage(completion)}

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._header | {"choices": [choice]}


def _header(kind: str, model: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message |= _reasoning_fields(reply.reasoning)
    if reply.tool_calls:
        message |= {"content": reply.content or None, "tool_calls": list(map(_call_json, reply.tool_calls))}
    return message


def _reasoning_fields(text: str) -> Json:
    """OpenAI has no such field. Clients look for DeepSeek's name or for vLLM's."""
    return {"reasoning_content": text, "reasoning": text}


def _call_json(call: Message) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _usage(completion: Completion) -> Json:
    num_sampled = sum(reply.num_tokens for reply in completion.replies)
    return {
        "prompt_tokens": completion.num_prompt_tokens,
        "completion_tokens": num_sampled,
        "total_tokens": completion.num_prompt_tokens + num_sampled,
    }
