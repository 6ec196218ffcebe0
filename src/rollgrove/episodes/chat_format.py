"""Tokenize the messages of an episode with the model's chat template, and parse the turns that the model writes."""

import copy
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from rollgrove.data.cells import IMAGE_MARKER, BadRow, last_user_index, read_prompt, replace_last_user_message
from rollgrove.data.chat_template import MARKER
from rollgrove.data.images.markers import place_images, with_markers_for_parts
from rollgrove.data.images.tokens import ImageTokenizer
from rollgrove.data.rendering import PromptRenderer, function_of
from rollgrove.episodes.formats.base import ToolParameters
from rollgrove.episodes.formats.between_turns import BetweenTurns
from rollgrove.episodes.formats.history import ToolSupport, render_history, uses_tools
from rollgrove.episodes.formats.json_calls import JsonCalls
from rollgrove.episodes.formats.openings import CallOpenings
from rollgrove.episodes.formats.template_tools import IN_WORDS, TemplateTools
from rollgrove.episodes.formats.turn_parser import ParsedTurn, TurnParser
from rollgrove.episodes.tools import Tool, ToolCall
from rollgrove.errors import InputError
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.model.loading.source import ModelSource
from rollgrove.types import Message, Prompt, Trajectory
from rollgrove.utils.images import ImageFile, PromptImages

_TRUNCATION_MARK = " [cut]"
# No real text averages this many characters per token. Cutting the text first avoids tokenizing megabytes.
_MAX_CHARACTERS_PER_TOKEN = 20
_MATCH_NOTHING = "(?!)"
_TAG = re.compile(r"<.+>|\[.+\]")
# The tags of roles, thinking and tool calls. A template may build them from parts, or leave them to the model.
_CHAT_TAG = re.compile(r"<[|\uff5c].+|.+[|\uff5c]>|<.*(think|tool|_of_).*>")
# The cached properties of `ChatFormat` that a copy of it must work out again.
_DEPEND_ON_ROW = ("_turn_renderer", "_openings")
_DEPEND_ON_TOOLS = (*_DEPEND_ON_ROW, "_tools", "_parser")


class ChatFormat:
    """The chat template and the tokenizer of a model, applied one turn at a time."""

    def __init__(
        self,
        model_source: ModelSource,
        renderer: PromptRenderer,
        image_tokenizer: Callable[[], ImageTokenizer] | None = None,
    ) -> None:
        tokenizer = model_source.tokenizer
        self._model_name = model_source.path
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._image_tokenizer = image_tokenizer
        self._image_files: Sequence[ImageFile] = ()
        self._detokenizer = Detokenizer.of(model_source)
        self._template_tools = TemplateTools(renderer, self._detokenizer)

        longest_first = sorted(_control_tokens(tokenizer), key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCH_NOTHING)

    def for_prompt(self, prompt: Prompt) -> Self:
        """Return the format for the episodes of one row, which may have tools and template settings of its own."""
        chat_format = self._copy(self._renderer.with_row_variables(prompt.template_variables), _DEPEND_ON_ROW)
        chat_format._image_files = [image.file for image in prompt.images]
        return chat_format

    def for_tools(self, tools: Sequence[dict[str, Any]]) -> Self:
        """Return the format for the tools of one request, which replace those of the episode and the row.

        Raise `InputError` if there are tools, and the calls of this model can't be parsed.
        """
        if tools and not self._renderer.uses_chat_template:
            raise InputError(f"tools need a chat template, but {self._renderer.no_template_reason}. Use a chat model.")
        chat_format = self._copy(self._renderer.with_tools(tools), _DEPEND_ON_TOOLS)
        if tools:
            chat_format._check_tools()
        return chat_format

    def with_images(self, image_tokenizer: ImageTokenizer, files: Sequence[ImageFile]) -> Self:
        """Return the format for messages that have a marker for each of these images."""
        return self._copy(self._renderer.with_images(image_tokenizer, files), _DEPEND_ON_ROW)

    def _copy(self, renderer: PromptRenderer, outdated: Sequence[str]) -> Self:
        chat_format = copy.copy(self)
        chat_format._renderer = renderer
        for name in outdated:
            vars(chat_format).pop(name, None)
        return chat_format

    def escape(self, text: str) -> str:
        """Break up special tokens with a space: `<eos>` becomes `< eos>`."""
        encodable = text.encode(errors="replace").decode()
        return self._special_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", encodable)

    def sanitize(self, text: str, max_tokens: int) -> str:
        """Make the output of a tool or an environment safe to put into the conversation.

        Truncate it to about `max_tokens` tokens, and `escape` it.
        """
        escaped = self._escape_start(text, max_tokens)
        if self.fits(text, max_tokens):
            return escaped
        tokens = self._encode(escaped)
        kept_tokens = tokens[: max(1, max_tokens - len(self._encode(_TRUNCATION_MARK)))]
        return f"{self._tokenizer.decode(kept_tokens, skip_special_tokens=True)}{_TRUNCATION_MARK}"

    def fits(self, text: str, max_tokens: int) -> bool:
        """Return whether `sanitize` keeps all of `text`."""
        if len(text) > max_tokens * _MAX_CHARACTERS_PER_TOKEN:
            return False
        return len(self._encode(self._escape_start(text, max_tokens))) <= max_tokens

    def _escape_start(self, text: str, max_tokens: int) -> str:
        return self.escape(text[: max_tokens * _MAX_CHARACTERS_PER_TOKEN])

    def prompt_after_reset(
        self, messages: Sequence[Message], reset_result: str | list[Message], max_tokens: int
    ) -> tuple[list[Message], list[int], PromptImages]:
        """Return the prompt's messages, its tokens and its images.

        If the environment's `reset` returned text, that is appended to the last user message. If it returned messages,
        they replace the whole prompt, and the row's images are placed in them as in a row's own messages.
        """
        files = self._image_files
        if isinstance(reset_result, str):
            question = messages[last_user_index(list(messages))]["content"]
            addition = self.sanitize(reset_result, max_tokens)
            if files:
                addition = addition.replace(IMAGE_MARKER, f"< {IMAGE_MARKER[1:]}")
            new_messages = replace_last_user_message(list(messages), f"{question}\n\n{addition}")
        elif files:
            given = self._renderer.messages(read_prompt(list(map(with_markers_for_parts, reset_result))))
            new_messages, _ = place_images(given, files, {})
        else:
            new_messages = self._renderer.messages(read_prompt(reset_result))

        renderer = self._renderer
        if files and self._image_tokenizer:
            renderer = renderer.with_images(self._image_tokenizer(), files)
        return new_messages, *renderer.tokens_with_images(renderer.text(new_messages), len(files))

    def prompt_tokens(self, messages: Sequence[Message]) -> list[int]:
        return self.prompt_with_images(messages)[0]

    def prompt_with_images(self, messages: Sequence[Message]) -> tuple[list[int], PromptImages]:
        """Return the tokens of an OpenAI conversation, with the generation prompt. Raise `BadRow` if it is refused.

        A last assistant message without calls is a prefill, which the model continues.
        """
        if not self._renderer.uses_chat_template and len(messages) > 1:
            raise BadRow(f"has several messages, but {self._renderer.no_template_reason}. Use a chat model.")
        support = self._support if uses_tools(messages) else None
        text = render_history(self._renderer, support, messages)
        return self._renderer.tokens_with_images(text, len(self._renderer.image_files))

    def tokens_between_turns(
        self, turn_tokens: Sequence[int], messages: Sequence[Message], calls: Sequence[Message] = ()
    ) -> list[int]:
        """Return the tokens that close an assistant turn, render `messages`, and open the next assistant turn.

        `turn_tokens` are the tokens that the model sampled in that turn, and `calls` are its `tool_calls`. Without
        them, the tool results tell which calls there were. Raise `BadRow` if the template can't append the messages.
        """
        return self._between_turns(turn_tokens, messages, calls, self._encode)

    def between_turns_with_images(
        self, turn_tokens: Sequence[int], messages: Sequence[Message], calls: Sequence[Message]
    ) -> tuple[list[int], PromptImages]:
        """Return the result of `tokens_between_turns`, and the places in it of the images of `with_images`."""
        if not self._renderer.image_files:
            return self.tokens_between_turns(turn_tokens, messages, calls), ()
        whole: list[int] = []
        images: PromptImages = ()

        def encode(text: str) -> list[int]:
            nonlocal whole, images
            whole, images = self._renderer.tokens_with_images(text, len(self._renderer.image_files))
            return whole

        tokens = self._between_turns(turn_tokens, messages, calls, encode)  # It may leave out the first tokens.
        return tokens, tuple(image.shifted(len(tokens) - len(whole)) for image in images)

    def _between_turns(
        self,
        turn_tokens: Sequence[int],
        messages: Sequence[Message],
        calls: Sequence[Message],
        encode: Callable[[str], list[int]],
    ) -> list[int]:
        if not self._renderer.uses_chat_template:
            return encode("".join(message["content"] for message in messages))
        support = self._support if calls or self._tools or uses_tools(messages) else None
        # Some templates add the tools to every system message.
        has_system_message = any(message["role"] == "system" for message in messages)
        renderer = self._renderer if has_system_message else self._turn_renderer
        between_turns = BetweenTurns(renderer, self._detokenizer, support, encode)
        return between_turns.tokens(turn_tokens, messages, calls)

    def parse_turn(
        self,
        context_tokens: Sequence[int],
        turn_tokens: Sequence[int],
        *,
        forced: Sequence[int] = (),
        stop: Sequence[str] = (),
        is_partial: bool = False,
    ) -> ParsedTurn:
        """Split an assistant turn into its content, its thinking and its tool calls.

        Args:
            context_tokens: The tokens before the turn. The last few are enough to show whether they open the thinking.
            turn_tokens: The sampled tokens. They may end in a stop token.
            forced: The tokens from `call_opening`, which come between the two.
            stop: Stop strings. The sampled text is cut before the first of them.
            is_partial: Whether the turn goes on. The result then has no calls, and its texts are sure to be prefixes
                of the final ones.
        """
        return self._parser.parse(context_tokens, turn_tokens, forced=forced, stop=stop, is_partial=is_partial)

    def tool_calls(self, context_tokens: Sequence[int], completion: Trajectory) -> list[ToolCall]:
        """Return the calls of `episode.tools` in a finished turn."""
        if not self._tools:
            return []
        # JSON calls are read from the response as the rewards get it, unless that has lost the tags as special tokens.
        if self._has_json_calls and not self._detokenizer.special_tokens_in(["<tool_call>"]):
            return self._parser.calls_in(completion.response)
        return self.parse_turn(context_tokens, completion.tokens).tool_calls

    def call_opening(self, context_tokens: Sequence[int], name: str | None) -> list[int]:
        """Return the tokens after which the model must write a call, of the tool `name` if that is given.

        They close any thinking that `context_tokens` have opened.
        """
        if not self._tools or (name is not None and name not in self._tools):
            raise InputError(f"tool_choice asks for {name or 'a tool'}, but there is no such tool. Add it to tools.")
        return self._openings.tokens(self._detokenizer.thinking_opened_by(context_tokens), name)

    def check(self, tools: Sequence[Tool]) -> None:
        """Raise `InputError` if the chat template can't render a multi-turn conversation with these tools."""
        self._test_conversation({"role": "user", "content": "1"})
        if tools:
            self._check_tools()

    def _check_tools(self) -> None:
        template_tools = self._template_tools
        if self._renderer.describes_tools and template_tools.call_format is None:
            example = template_tools.example[:200]
            finding = f"writes a tool call as {example!r}" if "NAME" in example else "does not write tool calls"
            raise InputError(
                f"tools can't be used with {self._model_name}: its chat template {finding}, and rollgrove knows no "
                "such format. Give the tokenizer a response_template that describes it, or use episode.environment "
                "and parse the calls in its step method."
            )
        text = self._test_conversation({"role": "tool", "name": next(iter(self._tools)), "content": MARKER})
        if MARKER not in text and not self._has_json_calls:
            raise InputError(
                f"tools can't be used with {self._model_name}: its chat template does not write a tool's result after "
                "the turn that calls it. Correct the template."
            )

    def _test_conversation(self, message: Message) -> str:
        try:
            return self._detokenizer.text(self.tokens_between_turns([], [message]))
        except BadRow as error:
            raise InputError(
                f"multi-turn episodes can't be run with this model ({self._model_name}): a test conversation {error}."
            ) from None

    @cached_property
    def _tools(self) -> ToolParameters:
        functions = map(function_of, self._renderer.episode_tools)
        return {function["name"]: function.get("parameters") or {} for function in functions}

    @property
    def _support(self) -> ToolSupport:
        describes_tools = self._renderer.describes_tools if self._tools else self._template_tools.describes_tools
        return self._template_tools.support if describes_tools else IN_WORDS

    @property
    def _has_json_calls(self) -> bool:
        return isinstance(self._support.call_format, JsonCalls)

    @cached_property
    def _turn_renderer(self) -> PromptRenderer:
        """The renderer for single turns. It has no tools unless they matter there, since they take long to render."""
        has_tools = self._tools or self._renderer.row_variables.get("tools")
        if has_tools and not self._template_tools.repeats_tools:
            return self._renderer.with_tools([])
        return self._renderer

    @cached_property
    def _parser(self) -> TurnParser:
        return TurnParser(self._detokenizer, self._support.call_format, self._tools)

    @cached_property
    def _openings(self) -> CallOpenings:
        return CallOpenings(self._turn_renderer, self._support, self._tools, self._encode)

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
