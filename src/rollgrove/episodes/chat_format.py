"""The tokens between a model's turns. Earlier turns are never rendered again, since a template may rewrite them."""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from rollgrove.data.cells import BadRow, last_user, read_prompt, with_question
from rollgrove.data.rendering import PromptRenderer, common_length
from rollgrove.episodes.tools import Tool, ToolCall, parse_tool_calls
from rollgrove.errors import InputError
from rollgrove.types import Message

_MARK = "ROLLGROVE0REPLY"
_CUT = " [cut]"
_CHARACTERS_A_TOKEN = 20  # more than any text has on average, so that a megabyte is never tokenised


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, renderer: PromptRenderer, stop_ids: frozenset[int]) -> None:
        self._tokenizer, self._renderer, self._stop_ids = tokenizer, renderer, stop_ids
        added = tokenizer.added_tokens_decoder.values()
        controls = sorted((each.content for each in added if each.special or each.content.startswith("<")), key=len)
        self._control = re.compile("|".join(map(re.escape, reversed(controls))) or "(?!)")

    def bounded(self, text: str, limit: int) -> str:
        """Text from outside, of at most about `limit` tokens, in which nothing reads as a control token."""
        head = text[: limit * _CHARACTERS_A_TOKEN].encode(errors="replace").decode()
        head = self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", head)
        if len(tokens := self._encode(head)) <= limit and len(text) <= limit * _CHARACTERS_A_TOKEN:
            return head
        kept = tokens[: max(1, limit - len(self._encode(_CUT)))]
        return f"{self._tokenizer.decode(kept, skip_special_tokens=True)}{_CUT}"

    def opening(self, messages: Sequence[Message], change: str | list[Message], limit: int) -> list[int]:
        """The prompt with more text in its last user message, or other messages in its place."""
        if isinstance(change, str):
            question = messages[last_user(list(messages))]["content"]
            changed = with_question(list(messages), f"{question}\n\n{self.bounded(change, limit)}")
        else:
            changed = self._renderer.messages(read_prompt(change))
        return self._renderer.tokens([self._renderer.text(changed)])[0]

    def between(self, last_token: int, messages: Sequence[Message]) -> list[int]:
        """From the end of the model's turn, through `messages`, to where its next begins."""
        if not self._renderer.chats:
            return self._encode(messages[0]["content"])
        before: list[Message] = [{"role": "user", "content": "0"}, {"role": "assistant", "content": _MARK}]
        _, marked, after = self._renderer.text([*before, *messages]).partition(_MARK)
        if not marked:
            raise BadRow("leaves out the model's earlier turns")
        tokens = self._encode(after)
        # The model has closed its turn itself, unless a stop string did.
        closers = [at + 1 for at, token in enumerate(tokens[:2]) if token in self._stop_ids]
        return tokens[closers[0] :] if closers and last_token in self._stop_ids else tokens

    def check(self, tools: Sequence[Tool]) -> None:
        try:
            self.between(-1, [{"role": "user", "content": "1"}])
            if tools:
                self.between(-1, [{"role": "tool", "name": tools[0].name, "content": "1"}])
            if tools and self._renderer.describes_tools:
                self._check_calls(tools[0].name)
        except BadRow as problem:
            raise InputError(f"episodes can't be played with this model: a test conversation {problem}.") from None

    def _check_calls(self, name: str) -> None:
        """The model will call tools as its template does."""
        asked: Message = {"role": "user", "content": "0"}
        call = {"type": "function", "id": "call00000", "function": {"name": name, "arguments": {"x": 1}}}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt, whole = (self._encode(self._renderer.text(messages)) for messages in ([asked], [asked, calling]))
        start = common_length(prompt, whole)
        end = next((at for at in range(start, len(whole)) if whole[at] in self._stop_ids), len(whole))
        text = str(self._tokenizer.decode(whole[start:end], skip_special_tokens=True))
        if parse_tool_calls(text, [name]) != [ToolCall(name, {"x": 1})]:
            raise InputError(
                f"episode.tools is set, but this model's chat template writes a tool call as {text[:200]!r}, and only "
                "JSON, bare or in <tool_call> tags, can be read. Use episode.environment, and parse its replies there."
            )

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return tokens
