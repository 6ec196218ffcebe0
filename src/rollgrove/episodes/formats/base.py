"""The interface of a tool call format."""

import contextlib
import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from rollgrove.data.rendering import call_in_words
from rollgrove.episodes.tools import ToolCall

ToolParameters = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""

NAME = r"[^\s<>\[\]{}()\"',=]+"
"""The pattern of the name of a tool or a parameter, in formats that don't quote it."""


class CallText(NamedTuple):
    """The text of a call, or of a block of calls. `end` is empty if the turn ended before the end marker."""

    start: str
    body: str
    end: str


class CallFormat(ABC):
    """The way in which a family of models writes tool calls. To add one, list it in `template_tools.FAMILIES`."""

    start: re.Pattern[str]
    end: re.Pattern[str]
    example: str
    """A call with all of its markers. The model is shown this after a malformed call."""
    other_markers = ""
    """Markers that a call may have, and that are not in `example`."""
    separator: re.Pattern[str] | None = None
    """The markers between messages, if one turn consists of several messages. They also end the thinking."""
    role_headers: tuple[str, ...] = ()
    """Stop tokens that open the next message. Another stop token can't take their place."""
    _preferred: "CallFormat | None" = None

    @abstractmethod
    def read(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        """Return the calls in `text`, in time linear in its length. Raise `ValueError` if it is malformed."""

    def parse(self, text: CallText, tools: ToolParameters) -> list[ToolCall]:
        """Return the calls in `text`, or one call with a `problem`."""
        calls = []
        with contextlib.suppress(ValueError, RecursionError):
            calls = self.read(text, tools)
            if calls and self._preferred:
                calls = self._preferred.read(text, tools) or calls
        return calls or [ToolCall(problem=self.problem)]

    def read_by(self, preferred: "CallFormat") -> Self:
        """Return a copy in which `preferred` reads each well-formed call, if it can.

        This format still finds the calls, and decides which are malformed. A response template would accept a call
        with an argument that is not closed, and leave that argument out.
        """
        call_format = copy.copy(self)
        call_format._preferred = preferred
        return call_format

    @property
    def problem(self) -> str:
        return f"a tool call has the form {self.example}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Return the text of earlier calls, for a chat template that can't write them."""
        return "\n".join(call_in_words(call.name, call.arguments) for call in calls)


def marker(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text))


def unescaped(pattern: str) -> str:
    """Return a regular expression without its backslashes, so that the markers in it can be looked up as text."""
    return re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL)
