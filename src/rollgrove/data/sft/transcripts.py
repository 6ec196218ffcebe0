"""Laying out a conversation as texts in which each trained turn follows the context that the model samples it from."""

import itertools
from collections.abc import Sequence

from rollgrove.data.rendering import PromptRenderer
from rollgrove.data.sft.replies import ReplyWriter
from rollgrove.types import Message

Transcript = list[str]
"""The text of one sequence, in pieces: a context, a trained reply, more context, another reply, and so on."""

# With fewer turns, the short cut would render more text than it saves.
_MIN_TURNS_FOR_SHORT_CUT = 6


def write_transcripts(
    renderer: PromptRenderer, writer: ReplyWriter, messages: list[Message], indices: Sequence[int]
) -> list[Transcript]:
    """Return the sequences that train each of the turns at `indices` once."""
    if len(indices) >= _MIN_TURNS_FOR_SHORT_CUT:
        transcript = write_from_windows(renderer, writer, messages, indices)
        if transcript:
            return [transcript]
    return write_turn_by_turn(renderer, writer, messages, indices)


def write_turn_by_turn(
    renderer: PromptRenderer, writer: ReplyWriter, messages: list[Message], indices: Sequence[int]
) -> list[Transcript]:
    """Render each turn's whole context. A new sequence begins wherever the template has rewritten earlier text."""
    transcripts: list[Transcript] = []
    written = ""
    for index in indices:
        context = renderer.text(messages[:index])
        reply = writer.reply(messages[:index], context, messages[index])
        if transcripts and context.startswith(written):
            transcripts[-1] += [context[len(written) :], reply]
        else:
            transcripts.append([context, reply])
        written = f"{context}{reply}"
    return transcripts


def write_from_windows(
    renderer: PromptRenderer, writer: ReplyWriter, messages: list[Message], indices: Sequence[int]
) -> Transcript | None:
    """Return the conversation as one sequence, in time that is linear in its length, or None if it may not be one.

    Each turn is rendered as if it came directly after the prompt. The pieces must add up to the last turn's context.
    """
    prompt = messages[: indices[0]]
    opening = renderer.text(prompt)
    pieces = [opening]
    for index, next_index in itertools.pairwise(indices):
        reply = writer.reply(prompt, opening, messages[index])
        next_context = renderer.text([*prompt, *messages[index:next_index]])
        if not next_context.startswith(f"{opening}{reply}"):
            return None
        pieces += [reply, next_context[len(opening) + len(reply) :]]

    history = messages[: indices[-1]]
    context = renderer.text(history)
    if "".join(pieces) != context:
        return None
    return [*pieces, writer.reply(history, context, messages[indices[-1]])]
