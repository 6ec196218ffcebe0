"""Applying `data.max_prompt_tokens` and `data.overlong` to a prompt.

A tokenizer needs over 100 bytes of memory per character, so a huge prompt is never tokenized whole.
"""

from collections.abc import Iterable

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import BadRow, check_encoding, last_user_index, replace_last_user_message
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.types import Message

_MAX_WHOLE_CHARACTERS = 200_000
_CHUNK_CHARACTERS = 50_000
# A chunk can begin or end inside a word, and then has a few more tokens than it has in the whole text.
_SLACK_TOKENS_PER_CHUNK = 64
_NOTHING_TO_CUT = (
    "is longer than data.max_prompt_tokens even without its last user message, which is the only part that can be "
    "truncated. Raise the limit, or set data.overlong=drop."
)


class RenderedPrompt:
    """The text of a prompt, ready for the tokenizer."""

    def __init__(self, config: DataConfig, renderer: PromptRenderer, messages: list[Message]) -> None:
        self._config = config
        self._messages = messages
        self.renderer = renderer
        self.text = renderer.text(messages)
        """The text to tokenize. For a huge prompt, it lacks the part that is sure to be cut or dropped."""
        check_encoding(self.text)
        self.num_characters = len(self.text)
        self.is_huge = self._is_huge(self.text)
        """Whether the prompt is known to be overlong without being tokenized whole."""
        if self.is_huge:
            self.text = self._shortened_text() if self._cuts else ""

    @property
    def _cuts(self) -> bool:
        return self._config.overlong.startswith("cut_")

    def is_overlong(self, tokens: list[int]) -> bool:
        """Return whether the prompt exceeds the limit. `tokens` are those of `text`."""
        return self.is_huge or len(tokens) > self._config.max_prompt_tokens

    def describe_length(self, tokens: list[int]) -> str:
        return f"{self.num_characters:,} characters" if self.is_huge else f"{len(tokens):,} tokens"

    def fit(self, tokens: list[int]) -> list[int] | None:
        """Return the tokens of `text`, truncated if necessary. Return None if the prompt is not to be used."""
        if not self.is_overlong(tokens):
            return tokens
        return self._truncate(tokens) if self._cuts else None

    def _is_huge(self, text: str) -> bool:
        return len(text) > _MAX_WHOLE_CHARACTERS and self._characters_over_limit(text) is not None

    def _characters_over_limit(self, text: str, *, from_end: bool = False) -> int | None:
        """Return how many characters at one end of `text` surely exceed the limit. None if the whole text may fit."""
        starts: Iterable[int] = range(0, len(text), _CHUNK_CHARACTERS)
        if from_end:
            starts = sorted(starts, reverse=True)
        num_characters = 0
        num_tokens = 0
        for start in starts:
            chunk = text[start : start + _CHUNK_CHARACTERS]
            num_characters += len(chunk)
            num_tokens += len(self.renderer.tokens([chunk])[0]) - _SLACK_TOKENS_PER_CHUNK
            if num_tokens > self._config.max_prompt_tokens:
                return num_characters
        return None

    def _shortened_text(self) -> str:
        """Render the prompt without the middle of its last user message, which no way of cutting would keep."""
        if self._is_huge(self._text_with("0")):
            raise BadRow(_NOTHING_TO_CUT)
        question = self._messages[last_user_index(self._messages)]["content"]
        head = self._characters_over_limit(question)
        tail = self._characters_over_limit(question, from_end=True)
        if head and tail and head + tail < len(question):
            question = question[:head] + question[-tail:]
        return self._text_with(question)

    def _text_with(self, question: str) -> str:
        return self.renderer.text(replace_last_user_message(self._messages, question))

    def _truncate(self, tokens: list[int]) -> list[int]:
        """Remove tokens from the last user message only, so the chat template and its generation prompt stay intact."""
        start, stop = self._last_user_span(tokens)
        excess = max(0, len(tokens) - self._config.max_prompt_tokens)
        if excess >= stop - start:
            raise BadRow(_NOTHING_TO_CUT)

        if self._config.overlong == "cut_left":
            cut_start = start
        elif self._config.overlong == "cut_right":
            cut_start = stop - excess
        else:
            cut_start = (start + stop - excess) // 2
        return tokens[:cut_start] + tokens[cut_start + excess :]

    def _last_user_span(self, tokens: list[int]) -> tuple[int, int]:
        """Return the start and stop index of the last user message's content in `tokens`."""
        # Render the chat with two different dummy messages. The prefix and suffix that both share with `tokens` lie
        # outside the message's content.
        first, second = self.renderer.tokens([self._text_with("0"), self._text_with("a")])
        prefix_length = min(common_prefix_length(tokens, first), common_prefix_length(first, second))
        suffix_length = min(
            common_prefix_length(tokens[prefix_length:][::-1], first[::-1]),
            common_prefix_length(first[::-1], second[::-1]),
        )
        return prefix_length, len(tokens) - suffix_length
