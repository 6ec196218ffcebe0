"""Applying the chat template to a prompt, and tokenizing and truncating the result."""

import itertools
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rollgrove.config.schema import DataConfig
from rollgrove.data.cells import BadRow, replace_last_user_message
from rollgrove.errors import InputError
from rollgrove.types import Message
from rollgrove.utils.text import error_summary


class PromptRenderer:
    """The conversion of a prompt in three stages: `messages`, then `text`, then `tokens`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._tools = list(tools)
        self.uses_chat_template = config.chat_template and bool(tokenizer.chat_template)
        self._check_settings()
        self.describes_tools = bool(tools) and self._template_reads_tools()
        """Whether the chat template describes the tools. If it does not, `text` describes them in the first message."""

    @property
    def _no_template_reason(self) -> str:
        return "the tokenizer has no chat template" if self._config.chat_template else "data.chat_template is false"

    def _check_settings(self) -> None:
        config = self._config
        for key in ("system_prompt", "chat_template_kwargs"):
            if getattr(config, key) and not self.uses_chat_template:
                raise InputError(
                    f"data.{key} is set, but {self._no_template_reason}. Remove it. To add plain text to each prompt, "
                    "use data.prompt_template."
                )
        for name in config.chat_template_kwargs:
            if name not in json.dumps(self._tokenizer.chat_template):
                raise InputError(f"data.chat_template_kwargs has {name}, which the model's chat template never reads.")
        if self._tools and not self.uses_chat_template:
            raise InputError(
                f"episode.tools is set, but {self._no_template_reason}, which tools need. Use a chat model."
            )
        if self._tools and "tools" in config.chat_template_kwargs:
            raise InputError("data.chat_template_kwargs has tools, and episode.tools is set too. Remove the first.")

    def _template_reads_tools(self) -> bool:
        """Return whether passing the tools changes the output of the chat template."""
        messages = [{"role": "user", "content": "0"}]
        options = self._config.chat_template_kwargs
        render: Any = partial(self._tokenizer.apply_chat_template, messages, tokenize=False)
        try:
            return bool(render(**options) != render(tools=self._tools, **options))
        except Exception:  # a template can raise anything
            return False

    def messages(self, prompt: str | list[Message]) -> list[Message]:
        """Return the prompt as chat messages, with `data.system_prompt` first if it is set."""
        messages: list[Message]
        if isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}]
        elif self.uses_chat_template:
            messages = prompt
        else:
            raise BadRow(
                f"has chat messages as its prompt, but {self._no_template_reason}. Give it as text, or use a chat "
                "model."
            )

        if self._config.system_prompt is None:
            return messages
        if messages[0]["role"] == "system":
            raise BadRow("has a system message of its own, and data.system_prompt is set too. Remove one of them.")
        return [{"role": "system", "content": self._config.system_prompt}, *messages]

    def text(self, messages: list[Message]) -> str:
        """Return the text that the model sees: the messages in the chat template, with the generation prompt."""
        if not self.uses_chat_template:
            return str(messages[0]["content"])
        options: dict[str, Any] = {"add_generation_prompt": True, **self._config.chat_template_kwargs}
        if self.describes_tools:
            options["tools"] = self._tools
        elif self._tools:
            messages = _inline_tools(messages, self._tools)
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise BadRow(f"has a prompt that the model's chat template refuses: {error_summary(error)}") from None

    def leading_special_token(self, text: str) -> str | None:
        """Return the special token that `text` starts with, if any. It suggests that the text is already templated."""
        if not self.uses_chat_template:
            return None
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and text.lstrip().startswith(token.content):
                return str(token.content)
        return None

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text."""
        # A chat template writes its own special tokens.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=not self.uses_chat_template, return_attention_mask=False, verbose=False
        )
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def truncate(self, tokens: list[int], messages: list[Message]) -> list[int]:
        """Shorten a prompt to `data.max_prompt_tokens`.

        Tokens are removed only from the last user message, so the chat template and its generation prompt stay intact.
        """
        start, stop = self._last_user_span(tokens, messages)
        excess = len(tokens) - self._config.max_prompt_tokens
        if excess >= stop - start:
            raise BadRow(
                "is longer than data.max_prompt_tokens even without its last user message, which is the only part that "
                "can be truncated. Raise the limit, or set data.overlong=drop."
            )

        if self._config.overlong == "cut_left":
            cut_start = start
        elif self._config.overlong == "cut_right":
            cut_start = stop - excess
        else:
            cut_start = (start + stop - excess) // 2
        return tokens[:cut_start] + tokens[cut_start + excess :]

    def _last_user_span(self, tokens: list[int], messages: list[Message]) -> tuple[int, int]:
        """Return the start and stop index of the last user message's content in `tokens`."""
        # Render the chat with two different dummy messages. The prefix and suffix that both share with `tokens` lie
        # outside the message's content.
        texts = [self.text(replace_last_user_message(messages, dummy)) for dummy in ("0", "a")]
        first, second = self.tokens(texts)
        prefix_length = min(common_prefix_length(tokens, first), common_prefix_length(first, second))
        suffix_length = min(
            common_prefix_length(tokens[prefix_length:][::-1], first[::-1]),
            common_prefix_length(first[::-1], second[::-1]),
        )
        return prefix_length, len(tokens) - suffix_length


def _inline_tools(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Rewrite a chat for a template without tool support: describe the tools, and make tool results user messages."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    instructions = f"You can use these tools:\n{schemas}\nTo use one, write {example}"
    # The instructions go into the first message, because some templates have no system role.
    result: list[Message] = [{**messages[0], "content": f"{instructions}\n\n{messages[0]['content']}"}]

    for is_tool, consecutive in itertools.groupby(messages[1:], key=lambda message: message["role"] == "tool"):
        if is_tool:
            responses = [f"<tool_response>{message['content']}</tool_response>" for message in consecutive]
            result.append({"role": "user", "content": "\n".join(responses)})
        else:
            result.extend(consecutive)
    return result


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
