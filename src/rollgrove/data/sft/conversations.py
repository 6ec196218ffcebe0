"""Splitting an SFT row into its prompt and the messages that follow it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import (
    REASONING_KEYS,
    BadRow,
    is_chat,
    normalize_cell,
    read_message,
    read_prompt,
    read_structure,
    read_text_or_messages,
)
from rollgrove.data.columns import find_column
from rollgrove.data.rendering import call_in_words, function_of
from rollgrove.types import Message, Row
from rollgrove.utils.text import did_you_mean, excerpt

# Other libraries and data sets have the completion under these names. It is not guessed: many hold a gold answer.
_OTHER_COMPLETION_NAMES = ("response", "output", "chosen", "completions", "target", "solution", "answer", "label")
# A turn with one of these roles would be taken for context, and silently not be trained.
_OTHER_ASSISTANT_ROLES = ("assistant", "gpt", "model", "bot", "ai")


class Conversation(NamedTuple):
    """A row, split before the first assistant turn that is trained."""

    prompt: str | list[Message]
    continuation: list[Message]
    """The messages from that turn on. It is empty if the row has nothing to train on."""


def read_conversation(prompt_cell: Any, completion_cell: Any, *, may_be_prompt_only: bool) -> Conversation:
    """Split a row. If it has a completion, the assistant's turns in its prompt are only context, as in TRL.

    With `may_be_prompt_only`, so are those in messages that do not end with the assistant's.
    """
    messages = "" if prompt_cell is None else read_text_or_messages(prompt_cell)
    if completion_cell is not None:
        continuation = _read_completion(completion_cell)
        _check_roles(continuation)
        if not any(map(is_trained, continuation)):
            raise BadRow("has a completion without an assistant's message to train on. Add one, or remove the row.")
        if is_trained(continuation[0]):
            return Conversation(read_prompt(messages) if messages else "", continuation)
        earlier = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return _split([*earlier, *continuation], start=len(earlier))
    if isinstance(messages, str):
        return Conversation(messages, [])
    _check_roles(messages)
    if may_be_prompt_only and not is_trained(messages[-1]):
        return Conversation(read_prompt(messages), [])
    # An assistant's greeting before the first user message answers nothing.
    first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
    return _split(messages, start=first_user)


def _check_roles(messages: Sequence[Message]) -> None:
    for message in messages:
        role = str(message["role"])
        if role != "assistant" and role.strip().lower() in _OTHER_ASSISTANT_ROLES:
            raise BadRow(f"has a message with the role {role!r}, but only the role 'assistant' is trained. Rename it.")


def _split(messages: list[Message], start: int) -> Conversation:
    first_turn = next((index for index in range(start, len(messages)) if is_trained(messages[index])), len(messages))
    return Conversation(read_prompt(messages[:first_turn]), messages[first_turn:])


def _read_completion(cell: Any) -> list[Message]:
    value = read_structure(cell)
    if isinstance(value, Mapping) and not isinstance(cell, str):
        value = [value]
    if value and is_chat(value):
        return [read_message(message) for message in value]
    if not isinstance(cell, str):
        raise BadRow(
            f"has the completion {excerpt(cell, 80)}, which is neither text nor messages with role and content."
        )
    return [{"role": "assistant", "content": cell}]


def is_trained(message: Message) -> bool:
    """Return whether a message is the assistant's, and is not marked with `weight: 0` as in OpenAI's format."""
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)


def trained_indices(messages: Sequence[Message], start: int) -> list[int]:
    """Return the positions of the turns to train on, from `start` on. Raise BadRow if one can't be trained."""
    indices = [index for index in range(start, len(messages)) if is_trained(messages[index])]
    for index in indices:
        turn = messages[index]
        if messages[index - 1]["role"] == "assistant":
            raise BadRow("has two assistant's messages in a row. Join them into one, or put a message between them.")
        if not (turn["content"].strip() or tool_calls_of(turn) or reasoning_of(turn)):
            raise BadRow("has an empty assistant's message, so there is nothing to train on. Fill it, or remove it.")
        if turn.get("weight", 1) != 1:
            raise BadRow(f"has a message with the weight {excerpt(turn['weight'], 40)}. Use 1, or 0 to not train it.")
    return indices


def context_messages(continuation: Sequence[Message]) -> list[Message]:
    """Return the messages before the last trained turn, without their thinking, which a template may rightly drop."""
    last_turn = max((index for index, message in enumerate(continuation) if is_trained(message)), default=0)
    return [with_reasoning(message, "") for message in continuation[:last_turn]]


def reasoning_of(message: Message) -> str:
    texts = [message[key].strip() for key in REASONING_KEYS if isinstance(message.get(key), str)]
    return next(filter(None, texts), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Return a message with this thinking under each of the keys that chat templates read it from, or with none."""
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else rest


def tool_calls_of(message: Message) -> list[Mapping[str, Any]]:
    """Return the `name` and the `arguments` of each tool call in a message."""
    calls = read_structure(message.get("tool_calls"))
    if not calls:
        return []
    if isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
        functions = [function_of(call) for call in calls]
        if all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            return functions
    raise BadRow(f"has the tool_calls {excerpt(calls, 80)}, which is not a list of calls that each have a name.")


def with_calls_as_text(message: Message) -> Message:
    """Move a message's tool calls into its content, in the form that a prompt asks for if the template has no tools."""
    lines = [message["content"]] if message["content"] else []
    for function in tool_calls_of(message):
        lines.append(call_in_words(function["name"], read_structure(function.get("arguments", {}))))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(lines)}


def describe_missing_completion(config: DataConfig, row: Row) -> str:
    """Return the message of the BadRow for a row that has nothing to train on."""
    name = config.completion_column or "completion"
    columns = list(map(str, row))
    if find_column(row, name):
        return f"has nothing to train on: its column {name} is empty. Fill it, or remove the row."
    if config.completion_column:
        hint = did_you_mean(name, columns)
        return f"has no column {name}, which is data.completion_column, but only {excerpt(columns)}.{hint}"

    problem = "has nothing to train on: no column completion, and no assistant's message after a user's."
    if config.prompt_column is None and find_column(row, "prompt") and find_column(row, "messages"):
        return f"{problem} To train on its column messages, set data.prompt_column=messages."
    for other_name in _OTHER_COMPLETION_NAMES:
        for (column,) in find_column(row, other_name):
            if normalize_cell(row[column]) is not None:
                return f"{problem} To train on its column {column}, set data.completion_column={column}."
    return f"{problem} Add one, or name a column among {excerpt(columns)} with data.completion_column."
