"""What a row says to the chat template besides its messages, and what the template leaves out of the prompt.

A note is the end of a sentence that begins with "in 3 rows of data.train,".
"""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import REASONING_KEYS, BadRow, read_structure
from rollgrove.data.chat_template import MARKER
from rollgrove.data.columns import normalize_name
from rollgrove.data.rendering import PromptRenderer, function_of, is_prefill
from rollgrove.types import Message, Row
from rollgrove.utils.text import error_summary, excerpt

AddNote = Callable[[str], None]

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_MESSAGE_FIELDS = ("content", "name", "tool_calls", *REASONING_KEYS)


class ChatColumns:
    """The reader of the columns in `data.chat_columns`."""

    def __init__(self, config: DataConfig, renderer: PromptRenderer, template_fields: Collection[str]) -> None:
        """`template_fields` are the columns that `data.prompt_template` already puts into the prompt."""
        self._renderer = renderer
        used_columns = [*template_fields, config.prompt_column, config.answer_column, config.completion_column]
        self._used_names = set(map(normalize_name, used_columns))
        self._names = set(config.chat_columns) - self._used_names
        self._columns_by_keys: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        self._omissions_by_shape: dict[Any, list[str]] = {}

    def variables(self, row: Row, messages: list[Message], add_note: AddNote) -> dict[str, Any]:
        """Return the row's variables for the chat template. Whatever can't go into the prompt gets a note."""
        variables = self._read_columns(row, add_note)
        template = self._renderer.template
        if template is None:
            for name in variables:
                add_note(f"the prompt omits the row's {name}, since {self._renderer.no_template_reason}.")
            return {}

        usable = {}
        for name, value in variables.items():
            if name == "tools":
                value = self._usable_tools(value, messages, add_note)
            elif name not in template.variables:
                hint = "" if name == "documents" else template.variable_hint(name)
                add_note(f"the row sets {excerpt(name, 60)}, which the model's chat template never reads.{hint}")
                value = None
            elif name == "documents":
                value = _usable_documents(value, add_note)
            if value is not None:
                usable[name] = value
        if usable:
            add_note(
                f"the prompt includes the row's {' and '.join(sorted(usable))}. TRL's GRPOTrainer and verl render only "
                "the messages. To do the same, set data.chat_columns=[]."
            )
        return usable

    def _read_columns(self, row: Row, add_note: AddNote) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for key, name in self._find_columns(row):
            value = read_structure(row[key])
            if _is_blank(value):
                continue
            if name not in self._names:
                place = "a system message" if name in _SYSTEM_COLUMNS else "a column chat_template_kwargs"
                add_note(f"the column {key} is not in the prompt. To use it there, move it into {place}.")
            elif name != "chat_template_kwargs":
                variables[name] = value
            elif isinstance(value, dict):
                variables = {str(variable): item for variable, item in value.items()} | variables
            else:
                add_note(f"the column {key} is not a mapping of template variables, so it is not used.")
        return variables

    def _find_columns(self, row: Row) -> list[tuple[str, str]]:
        """Return the key and the normalized name of each column that seems to be meant for the prompt."""
        keys = tuple(row)
        if keys not in self._columns_by_keys:
            template = self._renderer.template
            settings = template.variables - {"tools", "documents"} if template else set()
            wanted = self._names | ({*_SYSTEM_COLUMNS, *settings} - self._used_names)
            self._columns_by_keys[keys] = [(key, normalize_name(key)) for key in keys if normalize_name(key) in wanted]
        return self._columns_by_keys[keys]

    def _usable_tools(self, value: Any, messages: list[Message], add_note: AddNote) -> list[dict[str, Any]] | None:
        tools = [_read_tool(entry) for entry in (value if isinstance(value, list) else [value])]
        schemas = [tool for tool in tools if tool is not None]
        if len(schemas) < len(tools):
            add_note("the row's tools are not in the prompt, since they are not JSON schemas that each have a name.")
            return None

        names = {function_of(tool)["name"] for tool in schemas}
        if self._renderer.episode_tools:
            if names - {function_of(tool)["name"] for tool in self._renderer.episode_tools}:
                add_note("the row has tools that episode.tools lacks. They can't be called, so the prompt omits them.")
            return None
        if all(_is_described(name, messages[0]) for name in names):
            add_note("the first message already has the schemas of the row's tools, so they are not added again.")
            return None
        template = self._renderer.template
        if template and not (template.writes_wrapped_tools or template.writes_bare_tools):
            add_note("the first message describes the row's tools, since the chat template has no support for tools.")
        return schemas

    def note_omissions(self, renderer: PromptRenderer, messages: list[Message], add_note: AddNote) -> None:
        """Add a note for each part of the messages that the chat template does not write. `renderer` is the row's."""
        if renderer.template is None:
            return
        fields = [_fields_of(message) for message in messages]
        shape = (*renderer.row_variables, *zip((str(message["role"]) for message in messages), fields, strict=True))
        if shape not in self._omissions_by_shape:
            self._omissions_by_shape[shape] = _find_omissions(renderer, messages)
        for omission in self._omissions_by_shape[shape]:
            add_note(f"the model's chat template leaves {omission} out of the prompt.")
        if is_prefill(messages):
            add_note(
                "the last message is the assistant's, so the model continues it (prefill). If it is a reference "
                "answer, move it to the answer column."
            )


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "null")
    if isinstance(value, float):  # pandas has NaN in an empty cell
        return math.isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)


def _read_tool(entry: Any) -> dict[str, Any] | None:
    """Return an entry of a row's `tools` as a schema, or None if it is something else."""
    if inspect.isroutine(entry):
        try:
            return dict(get_json_schema(entry))
        except Exception as error:  # transformers has exception types of its own for docstrings and type hints
            raise BadRow(f"has a function in its tools that can't be described ({error_summary(error)}).") from None

    # A list of JSON texts, or a schema with its parameters as JSON text, avoids the fixed fields of a Parquet column.
    tool = read_structure(entry) if isinstance(entry, str) else entry
    function = function_of(tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    if isinstance(function.get("parameters"), str):
        function["parameters"] = read_structure(function["parameters"])
    return dict(tool)


def _is_described(tool_name: str, message: Message) -> bool:
    return bool(re.search(rf"""["']name["']\s*:\s*["']{re.escape(tool_name)}["']""", message["content"]))


def _usable_documents(value: Any, add_note: AddNote) -> list[dict[str, Any]] | None:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict | str) for entry in entries):
        add_note("the row's documents are not in the prompt, since they are neither texts nor mappings.")
        return None
    return [{"text": entry} if isinstance(entry, str) else entry for entry in entries]


def _fields_of(message: Message) -> tuple[str, ...]:
    """Return the fields of a message that the model is meant to see."""
    fields = []
    for name in _MESSAGE_FIELDS:
        value = message.get(name)
        if name == "tool_calls":
            value = read_structure(value)
        # A tool's result follows its call, so the template need not repeat the name.
        if isinstance(value, str | list) and value and (name, message["role"]) != ("name", "tool"):
            fields.append(name)
    return tuple(fields)


def _find_omissions(renderer: PromptRenderer, messages: list[Message]) -> list[str]:
    """Render the messages with a marker in each field, and describe the fields whose marker is missing."""
    descriptions = {}
    marked_messages = []
    for index, message in enumerate(messages):
        marked = dict(message)
        for name in _fields_of(message):
            kind = "reasoning" if name in REASONING_KEYS else name
            marker = f"{MARKER}{index}{kind}"
            descriptions[marker] = f"the {kind} of a message with the role {excerpt(message['role'], 40)}"
            call = {"type": "function", "id": "call00000", "function": {"name": marker, "arguments": {"x": 1}}}
            marked[name] = [call] if name == "tool_calls" else marker
        marked_messages.append(marked)

    with contextlib.suppress(BadRow):
        text = renderer.text(marked_messages)
        return list(dict.fromkeys(description for marker, description in descriptions.items() if marker not in text))
    return []
