"""The tokens that make a model begin a tool call, for OpenAI's `tool_choice`."""

from collections.abc import Callable
from typing import Any

from rollgrove.data.cells import REASONING_KEYS
from rollgrove.data.chat_template import MARKER
from rollgrove.data.rendering import PromptRenderer, common_prefix_length
from rollgrove.episodes.formats.base import ToolParameters, unescaped
from rollgrove.episodes.formats.history import ToolSupport, fit_tool_messages
from rollgrove.episodes.formats.template_tools import calling_turn
from rollgrove.episodes.tools import ToolCall
from rollgrove.utils.thinking import ThinkingFormat

_QUESTION = "ROLLGROVE0QUESTION"
_THOUGHT = "ROLLGROVE0THOUGHT"
# Two names without a common start. They stand for whichever name or key the model will write.
_ANY_NAMES = ("a", "Z")
# Some formats name the tool twice, first in a header. If the model is to choose the tool, the header gets this word.
_ANY_RECIPIENT = "functions"


class CallOpenings:
    """The opening is the run of tokens that all of the allowed calls begin with, as the chat template writes them.

    It is compared in tokens, so that it never ends inside a token that the model would write as one.
    """

    def __init__(
        self, renderer: PromptRenderer, support: ToolSupport, tools: ToolParameters, encode: Callable[[str], list[int]]
    ) -> None:
        self._renderer = renderer
        self._support = support
        self._tools = tools
        self._encode = encode
        self._openings: dict[tuple[ThinkingFormat | None, str | None], list[int]] = {}

    def tokens(self, opened: ThinkingFormat | None, name: str | None) -> list[int]:
        """Return the opening of a call of the tool `name`, or of any tool. It closes the thinking `opened`."""
        if (opened, name) not in self._openings:
            lead_in = self._end_of_thinking(opened) if opened else self._start_of_turn()
            first, *others = (self._encode(lead_in + text) for text in self._allowed_calls(name))
            self._openings[opened, name] = first[: min(common_prefix_length(first, other) for other in others)]
        return list(self._openings[opened, name])

    def _allowed_calls(self, name: str | None) -> list[str]:
        if name is None and len(self._tools) > 1:
            before, _, after = self._split_turn({})[1].rpartition(MARKER)
            before = before.replace(MARKER, _ANY_RECIPIENT)
            return [f"{before}{choice}{after}" for choice in (*self._tools, *_ANY_NAMES)]

        name = name or next(iter(self._tools))
        required = self._tools[name].get("required")
        keys = [*_ANY_NAMES, *map(str, required)] if isinstance(required, list) else _ANY_NAMES
        variants: list[dict[str, Any]] = [{key: 1} for key in keys]
        if not required:
            variants.append({})
        return [self._split_turn(arguments)[1].replace(MARKER, name) for arguments in variants]

    def _start_of_turn(self) -> str:
        """Return what the template writes between the generation prompt and a call, such as empty thinking."""
        prompt = self._renderer.text([{"role": "user", "content": _QUESTION}]).partition(_QUESTION)[2]
        before_call = self._split_turn({})[0]
        return before_call.removeprefix(prompt) if before_call.startswith(prompt) else ""

    def _end_of_thinking(self, opened: ThinkingFormat) -> str:
        closing = self._split_turn({}, thought=_THOUGHT)[0].partition(_THOUGHT)[2]
        if opened.end.search(closing) or (closing and self._support.call_format.separator):
            return closing
        return f"{unescaped(opened.end.pattern)}\n\n"  # this template never writes thinking

    def _split_turn(self, arguments: dict[str, Any], thought: str = "") -> tuple[str, str]:
        """Render a call of a tool named `MARKER`. Return the text from the question to the call, and the rest."""
        turn = calling_turn([ToolCall(MARKER, arguments)])
        if thought:
            turn |= dict.fromkeys(REASONING_KEYS, thought)
        messages = [{"role": "user", "content": _QUESTION}, turn]
        text = self._renderer.finished_text(fit_tool_messages(messages, self._support)).partition(_QUESTION)[2]
        name_start = text.index(MARKER)
        starts = [match.start() for match in self._support.call_format.start.finditer(text)]
        start = max((start for start in starts if start <= name_start), default=text.rfind("{", 0, name_start))
        return text[:start], text[start:]
