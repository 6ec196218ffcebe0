"""The text that a model must write for an assistant's message, after the generation prompt.

It is found by rendering the conversation without and with the message, so the chat template needs no markup.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rollgrove.data.cells import BadRow, contains_ignoring_spaces
from rollgrove.data.chat_columns import AddNote
from rollgrove.data.chat_template import DUMMY_QUESTION, MARKER
from rollgrove.data.rendering import PromptRenderer
from rollgrove.data.sft.conversations import reasoning_of, tool_calls_of, with_reasoning
from rollgrove.types import Message
from rollgrove.utils.thinking import ThinkingFormat

# The thinking markers of a generation prompt are within this many characters of its end.
_GENERATION_PROMPT_CHARACTERS = 80
_NEXT_MESSAGE = "ROLLGROVE0NEXT"


@dataclass(frozen=True)
class TurnMarkers:
    """The texts that structure an assistant's turn."""

    stops: Sequence[str]
    """The texts at which the sampler ends a completion."""
    eos: str
    """The one of `stops` that ends a turn if the chat template writes none."""
    thinking_formats: Sequence[ThinkingFormat]

    def end_of_first_stop(self, text: str) -> int | None:
        return min((text.index(stop) + len(stop) for stop in self.stops if stop in text), default=None)


class _Thought(NamedTuple):
    """An assistant's message, split into its thinking and the rest."""

    text: str
    inline: str
    """The start of the content that holds the thinking, with its markers. Empty if the thinking has its own key."""
    rest: Message


class ReplyWriter:
    """The replies of one row. `renderer` has that row's template variables."""

    def __init__(self, renderer: PromptRenderer, markers: TurnMarkers, add_note: AddNote) -> None:
        self._renderer = renderer
        self._markers = markers
        self._add_note = add_note

    def reply(self, history: list[Message], context: str, turn: Message) -> str:
        """Return the text of `turn`, up to and including its end of turn. `context` is the prompt of `history`."""
        turn = self._without_stop(turn)
        if not self._renderer.uses_chat_template:
            if tool_calls_of(turn) or reasoning_of(turn):
                raise BadRow(f"has tool calls or reasoning, but {self._renderer.no_template_reason}. Give only text.")
            return f"{turn['content']}{self._markers.eos}"

        opened = self._opened_thinking(context)
        thought = self._split_thought(turn, opened)
        if opened:
            text = self._inside_thinking(history, context, thought, opened)
        else:
            text = self._outside_thinking(history, context, turn, thought)
        text = self._up_to_stop(text, "tool" if tool_calls_of(turn) else "user")
        self._check_is_complete(text, thought)
        return text

    def _without_stop(self, turn: Message) -> Message:
        """Remove an end of turn that the data has at the end of the content. Raise BadRow for one anywhere else."""
        content = turn["content"]
        for stop in self._markers.stops:
            if content.rstrip().endswith(stop):
                content = content.rstrip().removesuffix(stop)
        texts = (content, reasoning_of(turn), json.dumps(tool_calls_of(turn), ensure_ascii=False, default=str))
        for stop in self._markers.stops:
            if any(stop in text for text in texts):
                raise BadRow(f"has {stop!r} inside an assistant's message, where sampling would stop. Remove it.")
        return turn | {"content": content}

    def _opened_thinking(self, context: str) -> ThinkingFormat | None:
        """Return the format of the thinking that the generation prompt opens, as that of DeepSeek-R1 does."""
        return next((known for known in self._markers.thinking_formats if _before(known.start, context)), None)

    def _split_thought(self, turn: Message, opened: ThinkingFormat | None) -> _Thought:
        rest = with_reasoning(turn, "")
        if reasoning_of(turn):
            return _Thought(reasoning_of(turn), "", rest)
        content = turn["content"].lstrip()
        for known in self._markers.thinking_formats:
            start = known.start.match(content)
            end = known.end.search(content) if start or known is opened else None
            if end:
                answer = content[end.end() :].lstrip()
                text = content[start.end() if start else 0 : end.start()].strip()
                return _Thought(text, content.removesuffix(answer), rest | {"content": answer})
        return _Thought("", "", rest)

    def _inside_thinking(self, history: list[Message], context: str, thought: _Thought, opened: ThinkingFormat) -> str:
        """Return a turn that begins with its thinking. Without any, the turn begins by closing the thinking."""
        marked = with_reasoning(thought.rest, MARKER)
        _, marker, after_thought = self._renderer.finished_text([*history, marked]).rpartition(MARKER)
        if marker:
            return f"{thought.text}{after_thought}"

        # This template never writes thinking, since it is made only for the history of a conversation.
        answer = self._as_template_writes(history, context, thought.rest)
        if opened.end.match(answer.lstrip()):
            return f"{thought.text}{answer}"
        end_tag = re.sub(r"\\(.)", r"\1", opened.end.pattern)
        closing = f"\n{end_tag}\n\n" if context.endswith("\n") else end_tag
        return f"{thought.text}{closing}{answer}"

    def _outside_thinking(self, history: list[Message], context: str, turn: Message, thought: _Thought) -> str:
        if any(_before(known.end, context) for known in self._markers.thinking_formats):
            if thought.text:
                raise BadRow(
                    "has an assistant's message with thinking, but the chat template's generation prompt turns "
                    "thinking off. Turn it on in data.chat_template_kwargs (often with enable_thinking), or remove it "
                    "from the row."
                )
            return self._as_template_writes(history, context, thought.rest)

        text = self._as_template_writes(history, context, turn)
        if thought.inline and not contains_ignoring_spaces(text, thought.text):
            return f"{thought.inline}{self._as_template_writes(history, context, thought.rest)}"
        return text

    def _as_template_writes(self, history: list[Message], context: str, turn: Message) -> str:
        text = self._after_prompt(history, context, turn)
        if text is None:
            # Some templates write the last user message in a special way, for example with the system prompt in it.
            text = self._after_prompt([DUMMY_QUESTION], self._renderer.text([DUMMY_QUESTION]), turn)
        if text is None:
            raise BadRow(
                "can't be trained with the model's chat template, in which an assistant's turn does not begin with the "
                "generation prompt. Correct the template, or give the rows as text with data.chat_template=false."
            )
        return text

    def _after_prompt(self, history: list[Message], context: str, turn: Message) -> str | None:
        whole = self._renderer.finished_text([*history, turn])
        if whole.startswith(context):
            return whole[len(context) :]
        # The generation prompt may end with thinking markers that a finished turn lacks.
        for known in self._markers.thinking_formats:
            header = _before(known.start, _before(known.end, context) or context)
            if header and whole.startswith(header):
                return whole[len(header) :]
        return None

    def _up_to_stop(self, text: str, next_role: str) -> str:
        end = self._markers.end_of_first_stop(text)
        if end is not None:
            return text[:end]
        if self._markers.end_of_first_stop(self._after_last_turn) is not None:
            return text  # a tool call has an ending of its own
        return f"{text.removesuffix(self._after_last_turn)}{self._ending_before(next_role)}"

    @cached_property
    def _after_last_turn(self) -> str:
        text = self._renderer.finished_text([DUMMY_QUESTION, {"role": "assistant", "content": MARKER}])
        return text.partition(MARKER)[2]

    def _ending_before(self, next_role: str) -> str:
        """Return the end of a turn for a template in which only the next message's header ends it, as in GLM's."""
        assert self._renderer.template is not None
        messages = [{"role": "assistant", "content": MARKER}, {"role": next_role, "content": _NEXT_MESSAGE}]
        text = self._renderer.template.try_render([DUMMY_QUESTION, *messages])
        between = text.partition(MARKER)[2].partition(_NEXT_MESSAGE)[0]
        end = self._markers.end_of_first_stop(between)
        return self._markers.eos if end is None else between[:end]

    def _check_is_complete(self, text: str, thought: _Thought) -> None:
        """Raise BadRow, or add a note, if the chat template has left a part of the message out of `text`."""
        template = self._renderer.template
        assert template is not None
        calls = tool_calls_of(thought.rest)
        writes_calls = bool(calls) and (template.writes_mapping_arguments or template.writes_text_arguments)
        if not all(writes_calls and call["name"] in text for call in calls):
            raise BadRow(
                "has a tool call that the model's chat template does not write. Put the call into the message's "
                "content, as the model should write it."
            )
        if not contains_ignoring_spaces(text, thought.rest["content"]):
            if not calls:
                raise BadRow(
                    "has an assistant's message of which the model's chat template leaves a part out. Look for "
                    "thinking markers or other tags in its text."
                )
            self._add_note("the model's chat template leaves out the text beside a tool call, so it is not trained.")
        if not contains_ignoring_spaces(text, thought.text):
            self._add_note(
                "the model's chat template leaves out the assistant's reasoning, so it is not trained. To train it, "
                "put it into the content, or turn thinking on in data.chat_template_kwargs."
            )


def _before(marker: re.Pattern[str], text: str) -> str | None:
    """Return `text` without the marker and the spaces that it ends with, or None if it does not end with the marker."""
    for match in marker.finditer(text, max(0, len(text) - _GENERATION_PROMPT_CHARACTERS)):
        if not text[match.end() :].strip():
            return text[: match.start()]
    return None
