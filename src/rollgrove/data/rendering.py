"""Applying the chat template to a prompt, and tokenizing the result."""

import contextlib
import copy
import itertools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import IMAGE_MARKER, REASONING_KEYS, BadRow, read_structure
from rollgrove.data.chat_template import DUMMY_QUESTION, ChatTemplate
from rollgrove.data.images.markers import with_image_parts
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.errors import InputError
from rollgrove.types import Message
from rollgrove.utils.images import ImageFile, PromptImages
from rollgrove.utils.text import error_summary
from rollgrove.utils.thinking import find_format


class PromptRenderer:
    """The conversion of a prompt in three stages: `messages`, then `text`, then `tokens`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self.episode_tools = list(tools)
        """The schemas of `episode.tools`."""
        self.template = None
        if config.chat_template and tokenizer.chat_template:
            self.template = ChatTemplate(tokenizer, config.chat_template_kwargs)
        self.date = datetime.now().replace(microsecond=0)
        """The date that the chat template takes for today."""
        self.row_variables: Mapping[str, Any] = {}
        """The template variables of one row, such as its `tools`."""
        self.image_tokenizer: ImageTokenizer | None = None
        """Set for a row that has images. In other rows, `<image>` is plain text."""
        self.image_files: Sequence[ImageFile] = ()
        """The images of one row, in the order of their markers."""
        self._check_settings()
        self.describes_tools = bool(tools) and self._template_reads_tools()
        """Whether the chat template describes the tools. If it does not, `text` describes them in the first message."""

    def with_date(self, date: datetime) -> Self:
        renderer = copy.copy(self)
        renderer.date = date
        return renderer

    def with_tools(self, tools: Sequence[dict[str, Any]]) -> Self:
        """Return a renderer that has these tools in place of those of the episode and the row."""
        renderer = copy.copy(self)
        renderer.episode_tools = list(tools)
        renderer.row_variables = {name: value for name, value in self.row_variables.items() if name != "tools"}
        renderer.describes_tools = bool(tools) and renderer._template_reads_tools()
        if tools and not renderer.describes_tools:
            # Some templates fail on a tool without a description or parameters, which OpenAI's format allows.
            completed = copy.copy(renderer)
            completed.episode_tools = list(map(_with_all_fields, tools))
            completed.describes_tools = completed._template_reads_tools()
            if completed.describes_tools:
                return completed
        return renderer

    def with_row_variables(self, variables: Mapping[str, Any]) -> Self:
        renderer = copy.copy(self)
        renderer.row_variables = variables
        return renderer

    def with_images(self, image_tokenizer: ImageTokenizer, files: Sequence[ImageFile]) -> Self:
        renderer = copy.copy(self)
        renderer.template = image_tokenizer.template
        renderer.image_tokenizer = image_tokenizer
        renderer.image_files = files
        return renderer

    @property
    def uses_chat_template(self) -> bool:
        return self.template is not None

    @property
    def no_template_reason(self) -> str:
        return "the tokenizer has no chat template" if self._config.chat_template else "data.chat_template is false"

    def _check_settings(self) -> None:
        config = self._config
        for key in ("system_prompt", "chat_template_kwargs"):
            if getattr(config, key) and not self.uses_chat_template:
                raise InputError(
                    f"data.{key} is set, but {self.no_template_reason}. Remove it. To add plain text to each prompt, "
                    "use data.prompt_template."
                )
        if self.episode_tools and not self.uses_chat_template:
            raise InputError(
                f"episode.tools is set, but {self.no_template_reason}, which tools need. Use a chat model."
            )
        if self.episode_tools and "tools" in config.chat_template_kwargs:
            raise InputError("data.chat_template_kwargs has tools, and episode.tools is set too. Remove the first.")

    def _template_reads_tools(self) -> bool:
        """Return whether passing `episode.tools` changes the output of the chat template."""
        assert self.template is not None
        with_tools = self.template.try_render([DUMMY_QUESTION], tools=self.episode_tools)
        return bool(with_tools) and with_tools != self.template.try_render([DUMMY_QUESTION])

    def messages(self, prompt: str | list[Message]) -> list[Message]:
        """Return the prompt as chat messages, with `data.system_prompt` first if it is set."""
        messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if len(messages) > 1 and not self.uses_chat_template:
            raise BadRow(
                f"has chat messages as its prompt, but {self.no_template_reason}. Give it as text or as one user "
                "message, or use a chat model."
            )

        if self._config.system_prompt is None:
            return messages
        if messages[0]["role"] == "system":
            raise BadRow("has a system message of its own, and data.system_prompt is set too. Remove one of them.")
        return [{"role": "system", "content": self._config.system_prompt}, *messages]

    def text(self, messages: list[Message]) -> str:
        """Return the text that the model sees: the messages in the chat template, up to where the model writes."""
        if self.template is None:
            text = str(messages[0]["content"])
            return text.replace(IMAGE_MARKER, self.image_tokenizer.marker) if self.image_tokenizer else text
        messages, variables = self._place_tools([_with_usable_calls(message, self.template) for message in messages])
        if is_prefill(messages):
            return self._render_prefill(messages, variables)
        return self._render(messages, variables)

    def finished_text(self, messages: list[Message]) -> str:
        """Return the text of a conversation that ends with a whole assistant's turn, without a generation prompt."""
        assert self.template is not None
        messages, variables = self._place_tools([_with_usable_calls(message, self.template) for message in messages])
        return self._render(messages, variables | {"add_generation_prompt": False})

    def text_with_new_turn(self, messages: list[Message]) -> str:
        """Return the text of a conversation that ends with a whole assistant's turn, and then a generation prompt."""
        return self._render(*self._place_tools(messages))

    @property
    def inlines_tools(self) -> bool:
        """Whether there are tools, and the first message describes them because the chat template can't."""
        if self.template is None or self.episode_tools:
            return bool(self.episode_tools) and not self.describes_tools
        has_tools = bool(self.row_variables.get("tools"))
        return has_tools and not (self.template.writes_wrapped_tools or self.template.writes_bare_tools)

    def _place_tools(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the template's variables. The tools are in the one or in the other."""
        assert self.template is not None
        variables = dict(self.row_variables)
        row_tools = variables.pop("tools", [])
        if self.describes_tools:
            variables["tools"] = self.episode_tools
        elif self.episode_tools:
            messages = _inline_tools(messages, self.episode_tools)
        elif row_tools and self.template.writes_wrapped_tools:
            variables["tools"] = row_tools if self.template.writes_bare_tools else list(map(_wrapped, row_tools))
        elif row_tools and self.template.writes_bare_tools:
            variables["tools"] = list(map(function_of, row_tools))
        elif row_tools:
            messages = _inline_tools(messages, row_tools)
        return messages, variables

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        assert self.template is not None
        if self.image_tokenizer:
            messages = list(map(with_image_parts, messages))
        try:
            return self.template.render(messages, self.date, **variables)
        except Exception as error:  # a template can raise anything
            hint = ""
            if self.row_variables:
                hint = f". The row also sets {', '.join(self.row_variables)}, which data.chat_columns can leave out."
            raise BadRow(f"has a prompt that the model's chat template refuses: {error_summary(error)}{hint}") from None

    def _render_prefill(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Return the text of a conversation whose last message the model continues."""
        *earlier, prefill = messages
        content = prefill["content"]
        continuing = {**variables, "add_generation_prompt": False, "continue_final_message": True}
        reasoning_key = next((key for key in REASONING_KEYS if prefill.get(key)), None)
        if reasoning_key and not content:
            return self._render(messages, continuing | {"continue_final_message": reasoning_key})

        # Templates treat the message as a finished one: they close or remove its thinking, or add an empty one.
        thinking = find_format(content)
        if content and not thinking:
            with contextlib.suppress(BadRow):
                return self._render(messages, continuing)
        opening = self._render(earlier, variables)
        if thinking and thinking.start.match(content.lstrip()):
            # Some generation prompts end with the marker that the prefill begins with.
            for marker in thinking.start.finditer(opening):
                if not opening[marker.end() :].strip():
                    return f"{opening[: marker.start()]}{content.lstrip()}"
        return f"{opening}{content}"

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
        batch = self._encode(texts)
        if self.uses_chat_template:
            return batch
        # Text that was templated beforehand has its own BOS token, and the tokenizer has added a second one.
        doubled = [self._tokenizer.bos_token_id] * 2
        return [tokens[1:] if tokens[:2] == doubled and self._adds_bos() else tokens for tokens in batch]

    def tokens_with_images(self, text: str, num_images: int) -> tuple[list[int], PromptImages]:
        """Return the tokens of a text that has the first `num_images` of the row's images, and the images' places."""
        if self.image_tokenizer is None:
            return self.tokens([text])[0], ()
        has_bos = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
        add_special_tokens = not self.uses_chat_template and not has_bos
        return self.image_tokenizer.encode(text, self.image_files[:num_images], add_special_tokens=add_special_tokens)

    def _adds_bos(self) -> bool:
        return bool(self._encode([""])[0][:1] == [self._tokenizer.bos_token_id])

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes its own special tokens.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=not self.uses_chat_template, return_attention_mask=False, verbose=False
        )
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def as_in_version_1(self) -> "PromptRenderer":
        renderer = _Version1Renderer(self._tokenizer, self._config, self.episode_tools)
        return renderer.with_date(self.date)


class _Version1Renderer(PromptRenderer):
    """The rendering of the first release. It is used only to recognize the data of a run which that release began."""

    def text(self, messages: list[Message]) -> str:
        if self.template is None:
            return str(messages[0]["content"])
        messages, variables = self._place_tools(messages)
        try:
            return self.template.render_unchanged(messages, self.date, **variables)
        except Exception as error:  # a template can raise anything
            raise BadRow(error_summary(error)) from None

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts)


def is_prefill(messages: Sequence[Message]) -> bool:
    """Return whether the last message is the beginning of the assistant's reply."""
    return messages[-1]["role"] == "assistant" and not read_structure(messages[-1].get("tool_calls"))


def function_of(entry: Mapping[str, Any]) -> Any:
    """Return the part with the name, of a tool or a tool call. OpenAI's format has it under the key `function`."""
    return entry.get("function", entry)


def _wrapped(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _with_all_fields(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = function_of(tool)
    parameters = {"type": "object", "properties": {}, "required": [], **(function.get("parameters") or {})}
    description = function.get("description") or ""
    return {"type": "function", "function": {**function, "description": description, "parameters": parameters}}


def _with_usable_calls(message: Message, template: ChatTemplate) -> Message:
    """Return a message with its `tool_calls` in the form that the template takes."""
    if "tool_calls" not in message:
        return message
    calls = read_structure(message["tool_calls"])
    if not calls:  # some templates only test whether the key is there
        return {key: value for key, value in message.items() if key != "tool_calls"}

    for call in calls if isinstance(calls, list) else []:
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            continue
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not template.writes_text_arguments:
            function["arguments"] = read_structure(arguments)
        elif isinstance(arguments, dict) and template.writes_text_arguments and not template.writes_mapping_arguments:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return message | {"tool_calls": calls}


def _inline_tools(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Rewrite a chat for a template without tool support: describe the tools, and make tool results user messages."""
    schemas = "\n".join(json.dumps(function_of(tool), ensure_ascii=False, default=str) for tool in tools)
    example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    instructions = f"You can use these tools:\n{schemas}\nTo use one, write {example}"
    # The instructions go into the first message, because some templates have no system role.
    first = {**messages[0], "content": f"{instructions}\n\n{messages[0]['content']}"}
    return [first, *results_in_words(messages[1:])]


def call_in_words(name: str, arguments: object) -> str:
    """Return a tool call in the form that the first message asks for, if the chat template has no tools."""
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)
    return f"<tool_call>{call}</tool_call>"


def results_in_words(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with each run of tool results as one user message."""
    result: list[Message] = []
    for is_tool, consecutive in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_tool:
            responses = [f"<tool_response>{message['content']}</tool_response>" for message in consecutive]
            result.append({"role": "user", "content": "\n".join(responses)})
        else:
            result.extend(consecutive)
    return result


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
