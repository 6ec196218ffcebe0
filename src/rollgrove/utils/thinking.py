"""Split a completion into the model's thinking (`reasoning`) and what it said outside of that (`response`)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class CompletionParts(NamedTuple):
    """The two parts of a completion, without the markers between them."""

    reasoning: str
    response: str
    is_unfinished: bool = False
    """Whether the completion ended in the middle of its thinking."""


@dataclass(frozen=True)
class ThinkingFormat:
    """The markers that a family of models writes before and after its thinking."""

    start: re.Pattern[str]
    end: re.Pattern[str]

    @classmethod
    def from_tags(cls, start: str, end: str) -> Self:
        return cls(re.compile(re.escape(start)), re.compile(re.escape(end)))

    def first_marker(self, text: str) -> int | None:
        """Return the position of the first start or end marker in `text`, or None if it has neither."""
        matches = [pattern.search(text) for pattern in (self.start, self.end)]
        return min((match.start() for match in matches if match), default=None)

    def split(self, text: str, *, starts_inside: bool = False) -> CompletionParts:
        """Split a completion. `starts_inside` means that the prompt has already written the start marker."""
        thoughts = []
        statements = []
        *closed_sections, last_section = self.end.split(text)
        for section in closed_sections:
            before, *after = self.start.split(section)
            # An end marker without a start marker also ends a thought. Many chat templates write the start themselves.
            if starts_inside or not after:
                thoughts.append(before)
            else:
                statements.append(before)
            thoughts += after
            starts_inside = False

        before, *after = self.start.split(last_section)
        if starts_inside:
            thoughts.append(before)
        else:
            statements.append(before)
        thoughts += after
        return CompletionParts(_join(thoughts), _join(statements), is_unfinished=starts_inside or bool(after))


def _join(sections: list[str]) -> str:
    return "\n".join(section.strip() for section in sections if section.strip())


_TAGS = [
    ("<think>", "</think>"),  # DeepSeek, Qwen, GLM and most others
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),  # EXAONE Deep
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    ("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|content_thinking|>", "<|content_text|>"),  # Inkling
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi-VL
]
# In these formats, thinking is a message of its own. It ends where the header of the next message ends.
_CHANNELS = [
    (  # gpt-oss
        r"<\|channel\|>analysis<\|message\|>",
        r"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)[^<]{0,200}"
        r"(?:<\|constrain\|>\w+)?<\|message\|>",
    ),
    (r"to=self<\|message\|>", r"(?:<\|eom\|><\|start\|>assistant )?to=user<\|message\|>"),  # Muse
]
KNOWN_FORMATS = (
    *(ThinkingFormat.from_tags(start, end) for start, end in _TAGS),
    *(ThinkingFormat(re.compile(start), re.compile(end)) for start, end in _CHANNELS),
)


def find_format(text: str, formats: Sequence[ThinkingFormat] = KNOWN_FORMATS) -> ThinkingFormat | None:
    """Return the format whose marker comes first in `text`. The markers of other formats are then ordinary text."""
    positions = {candidate: candidate.first_marker(text) for candidate in formats}
    found = {candidate: position for candidate, position in positions.items() if position is not None}
    return min(found, key=found.__getitem__, default=None)


def response_of(completion: str) -> str:
    """Return a completion without its thinking, when only the text is known, and not the model or the prompt."""
    thinking_format = find_format(completion)
    return thinking_format.split(completion).response if thinking_format else completion


def response_start(prefill: str) -> str:
    """Return the part of a prefill that the response continues. Its last spaces stay, since text follows them."""
    response = response_of(prefill)
    if not response or not prefill.rstrip().endswith(response):
        return response
    return response + prefill[len(prefill.rstrip()) :]
