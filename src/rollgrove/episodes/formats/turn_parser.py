"""Split the tokens of an assistant turn into its content, its thinking and its tool calls.

The text is read once from left to right, and nothing that comes later changes the meaning of what came before. That
is why the start of a turn can be streamed.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import regex

from rollgrove.episodes.formats.base import CallFormat, CallText, ToolParameters, unescaped
from rollgrove.episodes.formats.json_calls import JsonCalls
from rollgrove.episodes.tools import ToolCall
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.utils.thinking import ThinkingFormat

_INCOMPLETE_CHARACTER = "\ufffd"
_MAX_MARKER_CHARACTERS = 400


@dataclass(frozen=True)
class ParsedTurn:
    """An assistant turn, split into the parts of a chat message."""

    content: str
    """The text without markers, thinking and well-formed calls. A malformed call stays in it."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class TurnParser:
    """The parser for one model and one list of tools. Without tools, nothing is a call."""

    def __init__(self, detokenizer: Detokenizer, call_format: CallFormat, tools: ToolParameters) -> None:
        self._detokenizer = detokenizer
        self.call_format = call_format
        self.tools = tools
        self.thinking_formats = detokenizer.thinking_formats

        self._markers = [pattern for known in self.thinking_formats for pattern in (known.start, known.end)]
        if call_format.separator:
            self._markers.append(call_format.separator)
        texts = []
        if tools:
            self._markers.append(call_format.start)
            texts = [call_format.example, call_format.other_markers, unescaped(call_format.end.pattern)]
        texts += [unescaped(pattern.pattern) for pattern in self._markers]
        self._marker_tokens = detokenizer.special_tokens_in(texts)

    def parse(
        self,
        context_tokens: Sequence[int],
        turn_tokens: Sequence[int],
        *,
        forced: Sequence[int] = (),
        stop: Sequence[str] = (),
        is_partial: bool = False,
    ) -> ParsedTurn:
        """See `ChatFormat.parse_turn`."""
        stops = [text for text in (*stop, self._detokenizer.end_of_turn_text) if text]
        kept_tokens = self._marker_tokens | self._detokenizer.special_tokens_in(stops)
        if turn_tokens and turn_tokens[-1] in self._detokenizer.stop_ids:
            turn_tokens = turn_tokens[:-1]
        text = self._detokenizer.text_with([*forced, *turn_tokens], kept_tokens)
        if is_partial:
            text = text.rstrip(_INCOMPLETE_CHARACTER)
        if stops:
            sampled_start = len(self._detokenizer.text_with(forced, kept_tokens))
            text = text[: _first_stop(text, stops, sampled_start, is_partial=is_partial)]

        scan = _Scan(self, text, kept_tokens.values(), self._detokenizer.thinking_opened_by(context_tokens))
        if is_partial:
            return scan.partial_turn(self._unfinished_marker_start(text, kept_tokens.values()))
        return scan.whole_turn()

    def calls_in(self, response: str) -> list[ToolCall]:
        """Return the calls in the text of a finished turn, from which the thinking has been removed."""
        return _Scan(self, response, (), opened=None).whole_turn().tool_calls

    def _unfinished_marker_start(self, text: str, special_tokens: Iterable[str]) -> int:
        """Return the position from which the end of `text` may yet become a marker, or a longer one."""
        window_start = max(0, len(text) - _MAX_MARKER_CHARACTERS)
        match = self._any_marker.search(text, window_start, partial=True)
        start: int = match.start() if match else len(text)
        return min([start, *(_unfinished_start(text, token) for token in special_tokens)])

    @cached_property
    def _any_marker(self) -> regex.Pattern:
        # No text has a lone surrogate. So this pattern matches only partially, which is at the end of the text.
        alternatives = "|".join(f"(?:{pattern.pattern})" for pattern in self._markers) or "\ud800"
        return regex.compile(f"(?:{alternatives})\ud800", regex.DOTALL)


class _Scan:
    """One pass over the text of a turn. A section is the text between two markers."""

    def __init__(
        self, parser: TurnParser, text: str, special_tokens: Collection[str], opened: ThinkingFormat | None
    ) -> None:
        self._parser = parser
        self._format = parser.call_format
        self._text = text
        self._position = 0
        self._next_matches: dict[re.Pattern[str], re.Match[str] | None] = {}
        # Where a special token is no marker, it is left out. The group keeps its pattern distinct from a marker's.
        self._stray_tokens = [re.compile(f"({re.escape(token)})") for token in special_tokens if token in text]
        self._thinking_formats = [opened] if opened else parser.thinking_formats
        self._is_thinking = opened is not None
        self._statements: list[list[str]] = [[]]
        self._thoughts: list[list[str]] = []
        self._calls: list[ToolCall] = []
        self._section = self._statements[0]
        if opened:
            self._start_section(is_thinking=True)

    def whole_turn(self) -> ParsedTurn:
        while self._read_to_call(len(self._text)):
            self._read_call()
        content = self._content()
        if not self._calls and self._parser.tools and isinstance(self._format, JsonCalls):
            self._calls = self._format.parse_bare(content.strip(), self._parser.tools)
            if self._calls and not self._calls[0].problem:
                content = ""
        return ParsedTurn(content, _join(self._thoughts), self._calls)

    def partial_turn(self, end: int) -> ParsedTurn:
        """Return the text before `end` and before the first call, which may yet turn out to be malformed."""
        self._read_to_call(end)
        content = self._content().rstrip()
        if self._parser.tools and isinstance(self._format, JsonCalls) and content.lstrip().startswith("{"):
            content = ""
        return ParsedTurn(content, _join(self._thoughts))

    def _read_to_call(self, end: int) -> bool:
        """Read up to the next call or to `end`. Return whether there is a call."""
        while True:
            matches = [match for match in map(self._next_match, self._patterns()) if match and match.start() < end]
            match = min(matches, key=lambda match: match.start(), default=None)
            self._section.append(self._text[self._position : match.start() if match else end])
            if match is None:
                return False
            if match.re is self._format.start:
                self._position = match.start()
                return True
            self._position = max(match.end(), match.start() + 1)
            self._read_marker(match.re)

    def _patterns(self) -> list[re.Pattern[str]]:
        """Return the markers that count at this position. Of two that start at the same place, the first one wins."""
        patterns = []
        if self._parser.tools and not self._is_thinking:
            patterns.append(self._format.start)
        if self._format.separator:
            patterns.append(self._format.separator)
        for known in self._thinking_formats:
            patterns += [known.start, known.end]
        return patterns + self._stray_tokens

    def _next_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Return the next match. It is kept until it is passed, so that no part of the text is searched twice."""
        match = self._next_matches.get(pattern)
        if pattern not in self._next_matches or (match and match.start() < self._position):
            match = pattern.search(self._text, self._position)
            self._next_matches[pattern] = match
        return match

    def _read_marker(self, pattern: re.Pattern[str]) -> None:
        thinking_format = next((known for known in self._thinking_formats if pattern in (known.start, known.end)), None)
        if thinking_format:
            self._thinking_formats = [thinking_format]  # the markers of other formats are ordinary text from now on
            self._start_section(is_thinking=pattern == thinking_format.start)
        elif pattern is self._format.separator:
            self._start_section(is_thinking=False)

    def _read_call(self) -> None:
        start = self._next_match(self._format.start)
        assert start is not None
        end = self._format.end.search(self._text, start.end())
        body = self._text[start.end() : end.start() if end else None]
        call_text = CallText(start[0], body, end[0] if end else "")
        self._position = end.end() if end else len(self._text)

        calls = self._format.parse(call_text, self._parser.tools)
        self._calls += calls
        if calls[0].problem:
            self._section += call_text
        else:
            self._start_section(is_thinking=False)

    def _start_section(self, *, is_thinking: bool) -> None:
        self._is_thinking = is_thinking
        self._section = []
        (self._thoughts if is_thinking else self._statements).append(self._section)

    def _content(self) -> str:
        first = "".join(self._statements[0])
        if len(self._statements) == 1 and not self._thoughts:
            return first
        # The spaces that the turn begins with stay, since a stream has sent them before the first marker came.
        leading_spaces = first.removesuffix(first.lstrip()) if first.strip() else ""
        return leading_spaces + _join(self._statements)


def _join(sections: list[list[str]]) -> str:
    texts = ("".join(section).strip() for section in sections)
    return "\n".join(text for text in texts if text)


def _first_stop(text: str, stops: Sequence[str], start: int, *, is_partial: bool) -> int:
    """Return the position of the first stop string from `start` on. In a partial text, it may be unfinished."""
    positions = [text.find(stop, start) for stop in stops]
    if is_partial:
        positions += [max(start, _unfinished_start(text, stop)) for stop in stops]
    return min((position for position in positions if position >= 0), default=len(text))


def _unfinished_start(text: str, literal: str) -> int:
    """Return the position from which the end of `text` is the beginning of `literal`, or else the length of `text`."""
    position = text.find(literal[0], max(0, len(text) - len(literal)))
    while position >= 0 and not literal.startswith(text[position:]):
        position = text.find(literal[0], position + 1)
    return position if position >= 0 else len(text)
