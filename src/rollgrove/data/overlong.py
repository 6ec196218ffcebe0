"""Applying `data.max_prompt_tokens` and `data.overlong` to a prompt.

A tokenizer needs over 100 bytes of memory per character, so a huge prompt is never tokenized whole.
"""

from bisect import bisect_left
from collections.abc import Iterable

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import IMAGE_MARKER, BadRow, check_encoding, last_user_index, replace_last_user_message
from rollgrove.data.images.counts import count_image_tokens
from rollgrove.data.images.markers import count_markers
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.types import Message
from rollgrove.utils.images import PromptImages

_MAX_WHOLE_CHARACTERS = 200_000
_CHUNK_CHARACTERS = 50_000
# A chunk can begin or end inside a word, and then has a few more tokens than it has in the whole text.
_SLACK_TOKENS_PER_CHUNK = 64
_NOTHING_TO_CUT = (
    "is longer than data.max_prompt_tokens even without its last user message, which is the only part that can be "
    "truncated. Raise the limit, or set data.overlong=drop."
)
_IMAGES_TOO_LONG = (
    "is longer than data.max_prompt_tokens even without the text of its last user message, and an image is never cut. "
    "Raise the limit, make the images smaller with model.processor_kwargs, or set data.overlong=drop."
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

        self.tokens: list[int] | None = None
        """The tokens of `text`, if the prompt has images. Other prompts are tokenized in batches."""
        self._images: PromptImages = ()
        if renderer.image_files and self.text:
            self.tokens, self._images = renderer.tokens_with_images(self.text, count_markers(messages))

    @property
    def _cuts(self) -> bool:
        return self._config.overlong.startswith("cut_")

    def is_overlong(self, tokens: list[int]) -> bool:
        """Return whether the prompt exceeds the limit. `tokens` are those of `text`."""
        return self.is_huge or len(tokens) > self._config.max_prompt_tokens

    def describe_length(self, tokens: list[int]) -> str:
        if self.is_huge:
            return f"{self.num_characters:,} characters"
        if self._images:
            num_tokens = count_image_tokens(self._images)
            return f"{len(tokens):,} tokens ({num_tokens:,} for images, which model.processor_kwargs can make smaller)"
        return f"{len(tokens):,} tokens"

    def fit(self, tokens: list[int]) -> list[int] | None:
        """Return the tokens of `text`, truncated if necessary. Return None if the prompt is not to be used."""
        if not self.is_overlong(tokens):
            return tokens
        if not self._cuts:
            return None
        removed = set(self._positions_to_cut(tokens))
        return [token for position, token in enumerate(tokens) if position not in removed]

    def fitted_images(self) -> PromptImages:
        """Return the prompt's images, at their places in the tokens that `fit` returns."""
        if not (self.tokens and self._cuts and self.is_overlong(self.tokens)):
            return self._images
        removed = self._positions_to_cut(self.tokens)
        return tuple(image.shifted(-bisect_left(removed, image.spans[0].start)) for image in self._images)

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
            shortened = question[:head] + question[-tail:]
            if self.renderer.image_files and shortened.count(IMAGE_MARKER) != question.count(IMAGE_MARKER):
                raise BadRow("has an image in the middle of a huge text, which can't be cut. Shorten the text.")
            question = shortened
        return self._text_with(question)

    def _text_with(self, question: str) -> str:
        return self.renderer.text(replace_last_user_message(self._messages, question))

    def _positions_to_cut(self, tokens: list[int]) -> list[int]:
        """Choose text of the last user message only, so the chat template and the images stay intact."""
        in_images: set[int] = set()
        if self.renderer.image_tokenizer:
            in_images.update(*map(self.renderer.image_tokenizer.extent, self._images))
        candidates = [position for position in range(*self._last_user_span(tokens)) if position not in in_images]
        excess = max(0, len(tokens) - self._config.max_prompt_tokens)
        if excess >= len(candidates):
            raise BadRow(_IMAGES_TOO_LONG if self._images else _NOTHING_TO_CUT)

        if self._config.overlong == "cut_left":
            start = 0
        elif self._config.overlong == "cut_right":
            start = len(candidates) - excess
        else:
            start = (len(candidates) - excess) // 2
        return candidates[start : start + excess]

    def _last_user_span(self, tokens: list[int]) -> tuple[int, int]:
        """Return the start and stop index of the last user message's content in `tokens`."""
        # Render the chat with two different dummy messages. The prefix and suffix that both share with `tokens` lie
        # outside the message's content.
        first, second = map(self._tokens_with_dummy, ("0", "a"))
        prefix_length = min(common_prefix_length(tokens, first), common_prefix_length(first, second))
        suffix_length = min(
            common_prefix_length(tokens[prefix_length:][::-1], first[::-1]),
            common_prefix_length(first[::-1], second[::-1]),
        )
        return prefix_length, len(tokens) - suffix_length

    def _tokens_with_dummy(self, word: str) -> list[int]:
        messages = replace_last_user_message(self._messages, word)
        return self.renderer.tokens_with_images(self.renderer.text(messages), count_markers(messages))[0]
