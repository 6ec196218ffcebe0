"""Find out what a chat template does with tools, by rendering dummy calls and parsing them back.

A model writes its calls as its template does. So the template's format is the first one that returns the dummy calls.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rollgrove.data.cells import BadRow
from rollgrove.data.chat_template import DUMMY_QUESTION, MARKER
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.episodes.formats.base import CallFormat
from rollgrove.episodes.formats.code_calls import GemmaCalls, LfmCalls, OlmoCalls, UnescapedLfmCalls
from rollgrove.episodes.formats.history import ToolSupport, call_entry, fit_tool_messages
from rollgrove.episodes.formats.json_calls import JSON_CALLS, HarmonyCalls, InklingCalls, MistralCalls, MistralListCalls
from rollgrove.episodes.formats.response_template import ResponseTemplateCalls
from rollgrove.episodes.formats.turn_parser import TurnParser
from rollgrove.episodes.formats.xml_calls import DsmlCalls, GlmCalls, MuseCalls, QwenXmlCalls
from rollgrove.episodes.tools import ToolCall
from rollgrove.model.detokenizer import Detokenizer
from rollgrove.types import Message

FAMILIES: tuple[CallFormat, ...] = (
    QwenXmlCalls(),
    GlmCalls(),
    GemmaCalls(),
    HarmonyCalls(),
    MistralCalls(),
    MistralListCalls(),
    DsmlCalls(),
    LfmCalls(),
    UnescapedLfmCalls(),
    OlmoCalls(),
    MuseCalls(),
    InklingCalls(),
)
IN_WORDS = ToolSupport(JSON_CALLS)
"""For a template without tools. The first message describes the tools, and asks for calls in JSON."""

_SIMPLE_CALL = ToolCall("NAME", {"KEY": "VALUE"})
# These arguments show how a format quotes, escapes and pads its values.
_HARD_CALL = ToolCall(
    "NAME", {"KEY": "  say \"a\" or 'b'\n\\n\n", "digits": "12", "count": 1, "options": {"flags": [True, "c"]}}
)
_PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {
        "KEY": {"type": "string", "description": "A text."},
        "digits": {"type": "string", "description": "A text of digits."},
        "count": {"type": "integer", "description": "A number."},
        "options": {"type": "object", "description": "An object."},
    },
    "required": ["KEY"],
}
_TOOL = {"type": "function", "function": {"name": "NAME", "description": "A tool.", "parameters": _PARAMETERS}}
_ALL_NATIVE = ToolSupport(JSON_CALLS, writes_results=True, writes_calls=True, writes_parallel_calls=True)


class TemplateTools:
    """The tool support of one model's chat template. Each fact is worked out when it is first needed."""

    def __init__(self, renderer: PromptRenderer, detokenizer: Detokenizer) -> None:
        self._base_renderer = renderer
        self._detokenizer = detokenizer

    @cached_property
    def _renderer(self) -> PromptRenderer:
        return self._base_renderer.with_tools([_TOOL])

    @property
    def describes_tools(self) -> bool:
        return self._base_renderer.uses_chat_template and self._renderer.describes_tools

    @cached_property
    def support(self) -> ToolSupport:
        """What a template that describes tools writes by itself."""
        both = self._turn_text([_SIMPLE_CALL, ToolCall("NAME", {"KEY": MARKER})])
        return ToolSupport(
            self.call_format or JSON_CALLS,
            writes_results=True,
            writes_calls="NAME" in self.example,
            writes_parallel_calls=MARKER in both,
        )

    @cached_property
    def example(self) -> str:
        """The template's text for a turn that is one call."""
        return self._turn_text([_SIMPLE_CALL])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format of the template's calls, or None if it is unknown."""
        tokenizer = self._detokenizer.tokenizer
        if "NAME" not in self.example:  # the first templates of LFM2 leave it to the caller to write earlier calls
            return LfmCalls() if "<|tool_call_start|>" in tokenizer.get_added_vocab() else None
        family = self._family()
        own_format = ResponseTemplateCalls.of(tokenizer, self.example.strip())
        if family is None:
            return own_format if own_format and self._parses_back(own_format, _SIMPLE_CALL, self.example) else None
        # Many response templates would change a value. They strip the indentation of code, for example.
        if own_format and self._parses_back(own_format, _HARD_CALL, self._hard_example):
            return family.read_by(own_format)
        return family

    def _family(self) -> CallFormat | None:
        if self._parses_back(JSON_CALLS, _SIMPLE_CALL, self.example):
            return JSON_CALLS
        candidates = (family for family in FAMILIES if family.start.search(self._hard_example))
        return next((each for each in candidates if self._parses_back(each, _HARD_CALL, self._hard_example)), None)

    @cached_property
    def _hard_example(self) -> str:
        return self._turn_text([_HARD_CALL])

    def _parses_back(self, call_format: CallFormat, call: ToolCall, text: str) -> bool:
        parser = TurnParser(self._detokenizer, call_format, {"NAME": _PARAMETERS})
        tokens = self._detokenizer.tokenizer.encode(text, add_special_tokens=False)
        return parser.parse([], tokens).tool_calls == [call]

    def _turn_text(self, calls: Sequence[ToolCall]) -> str:
        """Return what the model writes for a turn with `calls`, before its stop token. It is empty after a refusal."""
        try:
            prompt = self._renderer.text([DUMMY_QUESTION])
            whole = self._renderer.finished_text(fit_tool_messages([DUMMY_QUESTION, calling_turn(calls)], _ALL_NATIVE))
        except BadRow:
            return ""
        start = common_prefix_length(prompt, whole)
        if start < len(prompt) and whole.rfind("<", 0, start) > whole.rfind(">", 0, start):
            start = whole.rfind("<", 0, start)  # the two texts go on with different tags that begin alike
        turn = whole[start:]
        return turn[: self._detokenizer.find_stop(turn)]

    @cached_property
    def repeats_tools(self) -> bool:
        """Whether the tools change the text after an assistant turn, as when they precede the last user message."""
        without_tools = self._base_renderer.with_tools([])
        result = {"role": "tool", "name": "NAME", "tool_call_id": "call00000", "content": "1"}
        reply = {"role": "assistant", "content": MARKER}
        conversations = [
            [reply, DUMMY_QUESTION],
            [reply, result],
            [calling_turn([ToolCall("NAME", {"KEY": MARKER})]), result],
        ]
        return self.describes_tools and any(
            _after_marker(self._renderer, messages) != _after_marker(without_tools, messages)
            for messages in conversations
        )


def calling_turn(calls: Sequence[ToolCall]) -> Message:
    entries = [call_entry(f"call{index:05}", call.name, call.arguments) for index, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def _after_marker(renderer: PromptRenderer, messages: list[Message]) -> str | None:
    try:
        return renderer.text([DUMMY_QUESTION, *messages]).partition(MARKER)[2]
    except BadRow:
        return None
