"""Turn a completion's tokens into its text, and into its reasoning and its response."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from transformers import PreTrainedTokenizerBase

from rollgrove.model.loading.source import ModelSource
from rollgrove.utils.thinking import KNOWN_FORMATS, CompletionParts, ThinkingFormat, find_format

_MATCH_NOTHING = "(?!)"
# The line with which a prompt without special tokens hands over to the model, such as "Assistant:" or "### Response:".
_SPEAKER_LABEL = re.compile(r"\n[#* ]*(?:assistant|response|answer|a):[*\s]*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Detokenizer:
    """A tokenizer for decoding completions, together with the markers that end a completion and its thinking."""

    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    end_of_turn_text: str | None = None
    """The text with which the chat template ends a turn, if that is not a single token. It works like a stop token."""
    thinking_formats: Sequence[ThinkingFormat] = KNOWN_FORMATS

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        return cls(source.tokenizer, source.stop_ids, source.end_of_turn_text, source.thinking_formats)

    def text(self, tokens: list[int], *, special: bool = False) -> str:
        """Decode `tokens`. Special tokens are left out unless `special` is true."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def text_with(self, tokens: Sequence[int], kept_ids: Container[int]) -> str:
        """Decode `tokens`, and leave out the special tokens that are not in `kept_ids`."""
        special_ids = self._special_ids
        return self.text([token for token in tokens if token not in special_ids or token in kept_ids], special=True)

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        """Return the special tokens that occur in `texts`, by their ids."""
        found = self._special_pattern.findall("\0".join(texts))
        return {self._special_tokens[token]: token for token in found}

    def find_stop(self, text: str) -> int | None:
        """Return the position of the first stop token or end of turn in a text, or None if it has none."""
        return min((text.index(stop) for stop in self._stop_texts if stop in text), default=None)

    def has_special_tokens(self, tokens: Sequence[int]) -> bool:
        return not self._special_ids.isdisjoint(tokens)

    def split_thinking(self, text: str, opened_by_prompt: ThinkingFormat | None) -> CompletionParts | None:
        """Split a completion that was decoded with its special tokens. Return None if it has no thinking."""
        thinking_format = opened_by_prompt or find_format(text, self.thinking_formats)
        if thinking_format is None:
            return None
        parts = thinking_format.split(text, starts_inside=opened_by_prompt is not None)
        return parts._replace(
            reasoning=self._special_pattern.sub("", parts.reasoning).strip(),
            response=self._special_pattern.sub("", parts.response).strip(),
        )

    def thinking_opened_by(self, prompt_tokens: Sequence[int]) -> ThinkingFormat | None:
        """Return the format of the thinking that the prompt has begun and not ended, as DeepSeek-R1's template does."""
        turn_start = len(prompt_tokens)
        while turn_start and prompt_tokens[turn_start - 1] not in self.stop_ids:
            turn_start -= 1
        text = self.text(list(prompt_tokens[turn_start:]), special=True)

        for thinking_format in self.thinking_formats:
            *earlier, after_start = thinking_format.start.split(text)
            if not earlier or thinking_format.end.search(after_start) or self._has_turn_marker(after_start):
                continue
            if not _is_mention(earlier[-1], after_start):
                return thinking_format
        return None

    def _has_turn_marker(self, text: str) -> bool:
        if self.end_of_turn_text and self.end_of_turn_text in text:
            return True
        return any(marker in text for marker in self._markup_tokens)

    @cached_property
    def _stop_texts(self) -> list[str]:
        texts = [self.text([token], special=True) for token in self.stop_ids]
        return [text for text in (*texts, self.end_of_turn_text) if text]

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        return {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self._special_tokens.values())

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or _MATCH_NOTHING)

    @cached_property
    def _markup_tokens(self) -> list[str]:
        """The added tokens that structure a conversation. Some vocabularies don't mark them as special."""
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added_tokens if token.special or token.content.startswith("<")]


def _is_mention(before: str, after: str) -> bool:
    """Return whether a prompt only mentions the marker between two texts, as in "put your steps in <think> tags"."""
    if not after.strip():
        return False
    is_inside_sentence = re.search(r"[\w,] +[\"'`]?\Z", before) or re.match(r"[.,)\"'`]\s", after)
    return bool(is_inside_sentence or _SPEAKER_LABEL.search(after))
