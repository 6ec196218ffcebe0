"""The messages that a reward function gets for a conversational completion, in the form that TRL gives them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.compat.trl.calling import Function
from rollgrove.config.data import DataConfig
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.formats.json_calls import JSON_CALLS, JsonCalls
from rollgrove.episodes.formats.template_tools import TemplateTools
from rollgrove.episodes.formats.turn_parser import ParsedTurn, TurnParser
from rollgrove.episodes.tools import Tool
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.types import Message
from rollgrove.utils.thinking import ThinkingFormat, find_format, response_of


class MessageParser:
    """The parser of assistant turns. It fills `content`, `reasoning_content` and `tool_calls`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Sequence[Function]) -> None:
        self._tokenizer = tokenizer
        self._tools = tools

    def parse(
        self, turns: Sequence[Message], prompt_tokens: Sequence[int], tokens: Sequence[int], loss_mask: Sequence[bool]
    ) -> list[Message]:
        """Return the messages of one completion. `tokens` and `loss_mask` cover all of its `turns`."""
        has_response_template = getattr(self._tokenizer, "response_template", None) is not None
        if not (has_response_template or self._tools):
            return list(turns)

        spans = _sampled_spans(loss_mask)
        messages = []
        for turn in turns:
            if turn["role"] != "assistant":
                messages.append(turn)
                continue
            start, end = next(spans)
            # The parser needs the prefix, because a chat template may open the thinking for the model.
            prefix = [*prompt_tokens, *tokens[:start]]
            parse_turn = self._parse_by_template if has_response_template else self._parse_tool_turn
            messages.append(parse_turn(turn, prefix, list(tokens[start:end])))
        return messages

    def _parse_by_template(self, turn: Message, prefix: list[int], tokens: list[int]) -> Message:
        """Parse a turn with the tokenizer's `response_template`. A turn that does not fit it stays plain text."""
        try:
            message: Any = self._tokenizer.parse_response(tokens, prefix=prefix, tools=self._tool_schemas)
            _complete_tool_calls(message.get("tool_calls"))
        except (ValueError, TypeError, RecursionError):
            return turn

        content = message.get("content") or ""
        if isinstance(content, str):
            content = content.removesuffix(self._tokenizer.eos_token or "")
        return {**message, "content": content}

    def _parse_tool_turn(self, turn: Message, prefix: list[int], tokens: list[int]) -> Message:
        """Parse a turn of a run with tools. TRL parses such turns even if the tokenizer has no `response_template`."""
        if isinstance(self._turn_parser.call_format, JsonCalls):
            parsed = self._parse_json_turn(turn, prefix, tokens)
        else:
            parsed = self._turn_parser.parse(prefix, tokens)
        if any(call.problem for call in parsed.tool_calls):
            return turn

        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.tool_calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in parsed.tool_calls
            ]
            _complete_tool_calls(message["tool_calls"])
        return message

    def _parse_json_turn(self, turn: Message, prefix: list[int], tokens: list[int]) -> ParsedTurn:
        """Parse a turn whose calls are JSON. As in TRL, its content is the text before the first call."""
        detokenizer = self._detokenizer
        text = detokenizer.text(tokens, special=True)
        parts = detokenizer.split_thinking(text, detokenizer.thinking_opened_by(prefix))
        content = parts.response if parts else turn["content"]
        calls = self._turn_parser.calls_in(response_of(content))
        if calls:
            before_first_call = re.match(r"(?s)(.*?)<tool_call>", content)
            content = before_first_call[1].strip() if before_first_call else ""
        return ParsedTurn(content, parts.reasoning if parts else "", calls)

    @cached_property
    def _turn_parser(self) -> TurnParser:
        renderer = PromptRenderer(self._tokenizer, DataConfig(), self._tool_schemas)
        template_tools = TemplateTools(renderer, self._detokenizer)
        call_format = template_tools.call_format if template_tools.describes_tools else None
        functions = [schema["function"] for schema in self._tool_schemas]
        parameters = {function["name"]: function["parameters"] for function in functions}
        return TurnParser(self._detokenizer, call_format or JSON_CALLS, parameters)

    @cached_property
    def _tool_schemas(self) -> list[Any]:
        return [Tool(tool).schema for tool in self._tools]

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """A detokenizer for the model's own thinking. Other tags stay in `content`, where a format reward looks."""
        template = str(self._tokenizer.chat_template)
        thinking_format = find_format(template)
        if thinking_format is None and "<tool_call>" in template:  # TRL parses Qwen2.5 like Qwen3
            thinking_format = ThinkingFormat.from_tags("<think>", "</think>")
        formats = [thinking_format] if thinking_format else []
        return Detokenizer(self._tokenizer, frozenset([self._tokenizer.eos_token_id]), thinking_formats=formats)


def _sampled_spans(loss_mask: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of sampled tokens. Each run is one assistant turn."""
    start = 0
    for is_sampled, run in itertools.groupby(loss_mask):
        end = start + len(list(run))
        if is_sampled:
            yield start, end
        start = end


def _complete_tool_calls(tool_calls: Any) -> None:
    """Give a call without arguments an empty dict of them. Raise `ValueError` if a call names no function."""
    if not isinstance(tool_calls, list | None):
        raise ValueError("the tool calls are not a list")
    for call in tool_calls or ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("a tool call names no function")
        if function.get("arguments") is None:
            function["arguments"] = {}
