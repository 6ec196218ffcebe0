"""Tokenize the messages between two assistant turns, by rendering them after a dummy turn.

Earlier turns are never rendered again, since a template may rewrite them (Qwen3's drops their reasoning).
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rollgrove.data.cells import BadRow, contains_ignoring_spaces
from rollgrove.data.chat_template import DUMMY_QUESTION
from rollgrove.data.rendering import PromptRenderer
from rollgrove.episodes.formats.history import ToolSupport, call_entry, render_history
from rollgrove.episodes.formats.json_calls import JsonCalls
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.types import Message

# The last text of the dummy turn. In the rendered text, it shows where that turn ends.
_PLACEHOLDER = "ROLLGROVE0REPLY"
# A template may write a newline or another marker before the token that ends the turn.
_MAX_END_OF_TURN_TOKENS = 2


@dataclass(frozen=True)
class BetweenTurns:
    """The chat template's text from the end of one assistant turn to the start of the next."""

    renderer: PromptRenderer
    detokenizer: Detokenizer
    support: ToolSupport | None
    """None if the conversation has nothing to do with tools."""
    encode: Callable[[str], list[int]]

    def tokens(self, turn_tokens: Sequence[int], messages: Sequence[Message], calls: Sequence[Message]) -> list[int]:
        """See `ChatFormat.tokens_between_turns`."""
        text = self._text(turn_tokens, messages, calls)
        for message in messages:
            if message["role"] == "system" and not contains_ignoring_spaces(text, message["content"]):
                raise BadRow("has a later system message, which the model's chat template does not write in its place")
        return self._without_sampled_end_of_turn(text, turn_tokens)

    def _text(self, turn_tokens: Sequence[int], messages: Sequence[Message], calls: Sequence[Message]) -> str:
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", messages))
        if not (self.support and self.support.writes_calls and (calls or results)):
            return self._after_reply(messages)
        # These templates rarely need the calls, and Llama's refuses several.
        if isinstance(self.support.call_format, JsonCalls):
            with contextlib.suppress(BadRow):
                return self._after_reply(messages)

        turn, results = _dummy_calls(calls, results)
        text = self._after(turn, [*results, *messages[len(results) :]])
        end = self.detokenizer.find_stop(text)
        if end is None:
            raise BadRow("has no stop token after a tool call, so the model would go on to write the result itself")
        last_text = self.detokenizer.text(list(turn_tokens[-1:]), special=True)
        if not (self._ends_in_stop_token(turn_tokens) or last_text[-1:].isspace()):
            end = len(text[:end].rstrip())
        return text[end:]

    def _after_reply(self, messages: Sequence[Message]) -> str:
        reply = {"role": "assistant", "content": _PLACEHOLDER}
        if messages:
            return self._after(reply, messages)
        # The renderer would take the reply for a prefill.
        return _after_placeholder(self.renderer.text_with_new_turn([DUMMY_QUESTION, reply]))

    def _after(self, turn: Message, messages: Sequence[Message]) -> str:
        support = self.support
        if support and len(turn.get("tool_calls", ())) > 1:  # the model has written these calls in one turn
            support = replace(support, writes_parallel_calls=True)
        return _after_placeholder(render_history(self.renderer, support, [DUMMY_QUESTION, turn, *messages]))

    def _without_sampled_end_of_turn(self, text: str, turn_tokens: Sequence[int]) -> list[int]:
        """Tokenize the template's text after a turn, without the end of turn if the model has already written one.

        After a stop string of the user's, the template's end of turn is needed.
        """
        end_of_turn_text = self.detokenizer.end_of_turn_text
        if end_of_turn_text:
            turn_text = str(self.detokenizer.tokenizer.decode(list(turn_tokens)))
            _, end_of_turn, surplus = turn_text.partition(end_of_turn_text)
            if end_of_turn:  # the last token can reach past the end of the marker
                return self.encode(text.split(end_of_turn, 1)[-1].removeprefix(surplus))

        tokens = self.encode(text)
        if not self._ends_in_stop_token(turn_tokens):
            return tokens
        role_headers = self.support.call_format.role_headers if self.support else ()
        if text.startswith(role_headers) and tokens[0] != turn_tokens[-1]:
            return tokens
        for index, token in enumerate(tokens[:_MAX_END_OF_TURN_TOKENS]):
            if token in self.detokenizer.stop_ids:
                return tokens[index + 1 :]
        return tokens

    def _ends_in_stop_token(self, turn_tokens: Sequence[int]) -> bool:
        return bool(turn_tokens) and turn_tokens[-1] in self.detokenizer.stop_ids


def _dummy_calls(calls: Sequence[Message], results: Sequence[Message]) -> tuple[Message, list[Message]]:
    """Return a turn with the names and ids of the calls, and the results with their ids.

    The real arguments are left out. They can be long, and a template has no use for them after the turn.
    """
    if not calls:
        calls = [
            call_entry(result.get("tool_call_id", f"call{index:05}"), result.get("name", "tool"), {})
            for index, result in enumerate(results)
        ]
    entries = [call_entry(call["id"], call["function"]["name"], {"x": _PLACEHOLDER}) for call in calls]
    with_ids = [{"tool_call_id": call["id"], **result} for call, result in zip(calls, results, strict=False)]
    return {"role": "assistant", "content": "", "tool_calls": entries}, [*with_ids, *results[len(with_ids) :]]


def _after_placeholder(text: str) -> str:
    _, placeholder, rest = text.partition(_PLACEHOLDER)
    if not placeholder:
        raise BadRow("loses the earlier assistant turns when the chat template renders it")
    return rest
