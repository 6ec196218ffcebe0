"""From a prompt to the tokens that the model sees."""

import itertools
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.config.schema import DataConfig
from rollgrove.data.cells import BadRow, with_question
from rollgrove.errors import InputError
from rollgrove.types import Message
from rollgrove.utils.text import error_summary


class PromptRenderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        self._tokenizer, self._config, self._tools = tokenizer, config, list(tools)
        self.chats = config.chat_template and bool(tokenizer.chat_template)
        self._why_not = "the tokenizer has no chat template" if config.chat_template else "data.chat_template is false"
        for key in ("system_prompt", "chat_template_kwargs"):
            if getattr(config, key) and not self.chats:
                raise InputError(
                    f"data.{key} is set, but {self._why_not}. Remove it; data.prompt_template adds plain text."
                )
        for name in config.chat_template_kwargs:
            if name not in json.dumps(tokenizer.chat_template):
                raise InputError(f"data.chat_template_kwargs has {name}, which the model's chat template never reads.")
        if tools and not self.chats:
            raise InputError(f"episode.tools is set, but {self._why_not}, which tools need. Use a chat model.")
        if tools and "tools" in config.chat_template_kwargs:
            raise InputError("data.chat_template_kwargs has tools, and episode.tools is set too. Remove the first.")
        self.describes_tools = bool(tools) and self._reads_tools()
        """Whether the chat template does. If not, the first message is made to."""

    def _reads_tools(self) -> bool:
        asked, options = [{"role": "user", "content": "0"}], self._config.chat_template_kwargs
        render: Any = partial(self._tokenizer.apply_chat_template, asked, tokenize=False)
        try:
            return bool(render(**options) != render(tools=self._tools, **options))
        except Exception:  # a template can raise anything
            return False

    def messages(self, prompt: str | list[Message]) -> list[Message]:
        if not isinstance(prompt, str) and not self.chats:
            raise BadRow(f"has chat messages as its prompt, but {self._why_not}. Give it as text, or use a chat model.")
        messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._config.system_prompt is None:
            return messages
        if messages[0]["role"] == "system":
            raise BadRow("has a system message of its own, and data.system_prompt is set too. Remove one of them.")
        return [{"role": "system", "content": self._config.system_prompt}, *messages]

    def text(self, messages: list[Message]) -> str:
        if not self.chats:
            return str(messages[0]["content"])
        options: dict[str, Any] = {"add_generation_prompt": True, **self._config.chat_template_kwargs}
        if self.describes_tools:
            options["tools"] = self._tools
        elif self._tools:
            messages = _with_tools_in_words(messages, self._tools)
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise BadRow(f"has a prompt that the model's chat template refuses: {error_summary(error)}") from None

    def template_marker(self, text: str) -> str | None:
        """A control token that `text` opens with, where the chat template would add its own."""
        added = self._tokenizer.added_tokens_decoder.values() if self.chats else ()
        return next((each.content for each in added if each.special and text.lstrip().startswith(each.content)), None)

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes its own special tokens.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=not self.chats, return_attention_mask=False, verbose=False
        )
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def cut(self, tokens: list[int], messages: list[Message]) -> list[int]:
        """Shorten the last user message alone, so that the template around it still asks for a reply."""
        one, other = self.tokens([self.text(with_question(messages, filler)) for filler in ("0", "a")])
        start = min(common_length(tokens, one), common_length(one, other))
        stop = len(tokens) - min(common_length(tokens[start:][::-1], one[::-1]), common_length(one[::-1], other[::-1]))
        excess = len(tokens) - self._config.max_prompt_tokens
        if excess >= stop - start:
            raise BadRow(
                "is longer than data.max_prompt_tokens even without its last user message, which is all that is ever "
                "cut. Raise the limit, or set data.overlong=drop."
            )
        first = {"cut_left": start, "cut_right": stop - excess, "cut_middle": (start + stop - excess) // 2}
        at = first[self._config.overlong]
        return tokens[:at] + tokens[at + excess :]


def _with_tools_in_words(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    how = f"You can use these tools:\n{listed}\nTo use one, write {example}"
    # In no message of its own, since some templates have no system role.
    result: list[Message] = [{**messages[0], "content": f"{how}\n\n{messages[0]['content']}"}]
    for is_tool, run in itertools.groupby(messages[1:], key=lambda message: message["role"] == "tool"):
        some = list(run)
        told = "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in some)
        result += [{"role": "user", "content": told}] if is_tool else some
    return result


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
