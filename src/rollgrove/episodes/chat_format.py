"""Tokenize the messages between two assistant turns, with the model's chat template.

Earlier turns are never rendered again, since a template may rewrite them (Qwen3's drops their reasoning).
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from rollgrove.data.cells import BadRow, last_user_index, read_prompt, replace_last_user_message
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.episodes.tools import Tool, ToolCall, parse_tool_calls
from rollgrove.errors import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.loading.source import ModelSource
from rollgrove.types import Message, Prompt

# The content of a dummy assistant turn. In the rendered text, it shows where that turn's content ends.
_PLACEHOLDER = "ROLLGROVE0REPLY"
_TRUNCATION_MARK = " [cut]"
# No real text averages this many characters per token. Cutting the text first avoids tokenizing megabytes.
_MAX_CHARACTERS_PER_TOKEN = 20
_MATCH_NOTHING = "(?!)"
# A template may write a newline or another marker before the token that ends the turn.
_MAX_END_OF_TURN_TOKENS = 2
_TAG = re.compile(r"<.+>|\[.+\]")
# The tags of roles, thinking and tool calls. A template may build them from parts, or leave them to the model.
_CHAT_TAG = re.compile(r"<[|\uff5c].+|.+[|\uff5c]>|<.*(think|tool|_of_).*>")


@dataclass(frozen=True)
class ParsedTurn:
    """An assistant turn, split into the parts of a chat message."""

    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ChatFormat:
    """The chat template and the tokenizer of a model, applied one turn at a time."""

    def __init__(self, model_source: ModelSource, renderer: PromptRenderer) -> None:
        tokenizer = model_source.tokenizer
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._stop_ids = model_source.stop_ids
        self._end_of_turn_text = model_source.end_of_turn_text
        self._detokenizer = Detokenizer(
            tokenizer, self._stop_ids, self._end_of_turn_text, model_source.thinking_formats
        )

        longest_first = sorted(_control_tokens(tokenizer), key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCH_NOTHING)

    def for_prompt(self, prompt: Prompt) -> Self:
        """Return the format for the episodes of one row, which may have tools and template settings of its own."""
        chat_format = copy.copy(self)
        chat_format._renderer = self._renderer.with_row_variables(prompt.template_variables)
        return chat_format

    def for_tools(self, tools: Sequence[dict[str, Any]]) -> Self:
        """Return the format for the tools of one request."""
        chat_format = copy.copy(self)
        chat_format._renderer = self._renderer.with_tools(tools)
        return chat_format

    def prompt_tokens(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of a whole conversation, with the generation prompt."""
        return self._renderer.tokens([self._renderer.text(list(messages))])[0]

    def parse_turn(
        self,
        context_tokens: Sequence[int],
        turn_tokens: Sequence[int],
        *,
        forced: Sequence[int] = (),
        stop: Sequence[str] = (),
        is_partial: bool = False,
    ) -> ParsedTurn:
        """Split an assistant turn into its content, its thinking and its tool calls."""
        tokens = [*forced, *turn_tokens]
        if tokens and tokens[-1] in self._stop_ids:
            tokens.pop()
        text = self._detokenizer.text(tokens)
        for stop_string in stop:
            text = text.partition(stop_string)[0]
        if is_partial:
            return ParsedTurn("")
        parts = self._detokenizer.split_thinking(text, self._detokenizer.thinking_opened_by(context_tokens))
        content = parts.response if parts else text
        calls = parse_tool_calls(content, [tool["function"]["name"] for tool in self._renderer.episode_tools])
        if calls and not any(call.problem for call in calls):
            content = content.partition("<tool_call>")[0].strip() if "<tool_call>" in content else ""
        return ParsedTurn(content, parts.reasoning if parts else "", calls)

    def call_opening(self, context_tokens: Sequence[int], name: str | None) -> list[int]:
        """Return the tokens after which the model must write a call, of the tool `name` if that is given."""
        return self._encode("<tool_call>" + (f'\n{{"name": "{name}", "arguments":' if name else ""))

    def escape(self, text: str) -> str:
        """Break up special tokens with a space: `<eos>` becomes `< eos>`."""
        return self._escape(text, len(text))

    def sanitize(self, text: str, max_tokens: int) -> str:
        """Make the output of a tool or an environment safe to put into the conversation.

        Truncate it to about `max_tokens` tokens, and break up special tokens with a space: `<eos>` becomes `< eos>`.
        """
        escaped = self._escape(text, max_tokens)
        if self.fits(text, max_tokens):
            return escaped
        tokens = self._encode(escaped)
        kept_tokens = tokens[: max(1, max_tokens - len(self._encode(_TRUNCATION_MARK)))]
        return f"{self._tokenizer.decode(kept_tokens, skip_special_tokens=True)}{_TRUNCATION_MARK}"

    def fits(self, text: str, max_tokens: int) -> bool:
        """Return whether `sanitize` keeps all of `text`."""
        if len(text) > max_tokens * _MAX_CHARACTERS_PER_TOKEN:
            return False
        return len(self._encode(self._escape(text, max_tokens))) <= max_tokens

    def _escape(self, text: str, max_tokens: int) -> str:
        start = text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
        return self._special_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", start)

    def prompt_after_reset(
        self, messages: Sequence[Message], reset_result: str | list[Message], max_tokens: int
    ) -> tuple[list[Message], list[int]]:
        """Return the prompt's messages and its tokens.

        If the environment's `reset` returned text, that is appended to the last user message. If it returned messages,
        they replace the whole prompt.
        """
        if isinstance(reset_result, str):
            question = messages[last_user_index(list(messages))]["content"]
            new_messages = replace_last_user_message(
                list(messages), f"{question}\n\n{self.sanitize(reset_result, max_tokens)}"
            )
        else:
            new_messages = self._renderer.messages(read_prompt(reset_result))
        return new_messages, self._renderer.tokens([self._renderer.text(new_messages)])[0]

    def tokens_between_turns(
        self, turn_tokens: Sequence[int], messages: Sequence[Message], calls: Sequence[Message] = ()
    ) -> list[int]:
        """Return the tokens that close an assistant turn, render `messages`, and open the next assistant turn.

        `turn_tokens` are the tokens that the model sampled in that turn.
        """
        if not self._renderer.uses_chat_template:
            return self._encode(messages[0]["content"])

        dummy_turns: list[Message] = [{"role": "user", "content": "0"}, {"role": "assistant", "content": _PLACEHOLDER}]
        _, placeholder, rest = self._renderer.text([*dummy_turns, *messages]).partition(_PLACEHOLDER)
        if not placeholder:
            raise BadRow("loses the earlier assistant turns when the chat template renders it")
        return self._without_sampled_end_of_turn(rest, turn_tokens)

    def _without_sampled_end_of_turn(self, text: str, turn_tokens: Sequence[int]) -> list[int]:
        """Tokenize the template's text after a turn, without the end of turn if the model has already written one.

        After a stop string of the user's, the template's end of turn is needed.
        """
        if self._end_of_turn_text:
            _, end_of_turn, surplus = str(self._tokenizer.decode(list(turn_tokens))).partition(self._end_of_turn_text)
            if end_of_turn:  # the last token can reach past the end of the marker
                return self._encode(text.split(end_of_turn, 1)[-1].removeprefix(surplus))

        tokens = self._encode(text)
        if not turn_tokens or turn_tokens[-1] not in self._stop_ids:
            return tokens
        for index, token in enumerate(tokens[:_MAX_END_OF_TURN_TOKENS]):
            if token in self._stop_ids:
                return tokens[index + 1 :]
        return tokens

    def check(self, tools: Sequence[Tool]) -> None:
        """Raise `InputError` if the chat template can't render a multi-turn conversation with these tools."""
        try:
            self.tokens_between_turns([], [{"role": "user", "content": "1"}])
            if tools:
                self.tokens_between_turns([], [{"role": "tool", "name": tools[0].name, "content": "1"}])
            if tools and self._renderer.describes_tools:
                self._check_tool_call_format(tools[0].name)
        except BadRow as error:
            raise InputError(
                f"multi-turn episodes can't be run with this model: a test conversation {error}."
            ) from None

    def _check_tool_call_format(self, tool_name: str) -> None:
        """Check that a tool call as the template renders it can be parsed, since the model will use the same format."""
        user_turn: Message = {"role": "user", "content": "0"}
        call = {"type": "function", "id": "call00000", "function": {"name": tool_name, "arguments": {"x": 1}}}
        assistant_turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt_tokens = self._encode(self._renderer.text([user_turn]))
        tokens = self._encode(self._renderer.text([user_turn, assistant_turn]))

        start = common_prefix_length(prompt_tokens, tokens)
        end = next((index for index in range(start, len(tokens)) if tokens[index] in self._stop_ids), len(tokens))
        text = str(self._tokenizer.decode(tokens[start:end], skip_special_tokens=True))
        if parse_tool_calls(text, [tool_name]) != [ToolCall(tool_name, {"x": 1})]:
            raise InputError(
                f"episode.tools is set, but this model's chat template writes a tool call as {text[:200]!r}. rollgrove "
                "can parse only JSON, bare or in <tool_call> tags. Use episode.environment, and parse the calls in "
                "its step method."
            )

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return tokens


def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the added tokens that give a conversation its structure.

    Many tokenizers do not mark all of these as special. Other added tokens are ordinary text, such as Gemma's `<td>`.
    """
    template = str(tokenizer.chat_template)
    tokens = []
    for token in tokenizer.added_tokens_decoder.values():
        is_in_template = _TAG.fullmatch(token.content) and token.content in template
        if token.special or is_in_template or _CHAT_TAG.fullmatch(token.content):
            tokens.append(token.content)
    return tokens
