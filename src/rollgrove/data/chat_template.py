"""A tokenizer's chat template: the variables that it reads, the date that it writes, and the inputs that it accepts."""

import contextlib
import inspect
import json
import traceback
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from types import FrameType
from typing import Any

from jinja2 import TemplateSyntaxError, meta, nodes
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from rollgrove.errors import InputError
from rollgrove.types import Message
from rollgrove.utils.text import did_you_mean, error_summary

MARKER = "ROLLGROVE0MARKER"
"""The text that is put into a dummy conversation, to see whether the template writes it."""
DUMMY_QUESTION: Message = {"role": "user", "content": "0"}
REFERENCE_DATE = datetime(2000, 1, 1)
"""The date for text that must be the same on every day. Stored data fingerprints depend on it."""

_TEXT_PART = {"type": "text", "text": MARKER}
# The arguments of `apply_chat_template` that reach the template. It keeps the others, such as `tokenize`, for itself.
_FORWARDED_ARGUMENTS = {"tools", "documents", "add_generation_prompt"}
_DATE_CODES = [*"aAbBcCdDeFgGhHIjklmMpPrRsSTuUVwWxXyYzZf", "-d", "-m", "-H", "-I", "-M", "-S", "-j"]
# transformers lets a caller pass only plain data to a template. So its `strftime_now` is replaced in Jinja itself.
_FIXED_DATE_MACRO = """{%- macro strftime_now(format) -%}
{%- for section in format.split('%%') -%}
    {{- '' if loop.first else '%' -}}
    {%- for part in section.split('%') -%}
        {%- set code = part[:2] if part[:1] == '-' else part[:1] -%}
        {{- part if loop.first else rollgrove_date_fields.get(code, '%' ~ code) ~ part[code | length:] -}}
    {%- endfor -%}
{%- endfor -%}
{%- endmacro %}
"""


class ChatTemplate:
    """A tokenizer's chat template, with `data.chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        self._needs_parts_by_role: dict[str, bool] = {}
        templates = tokenizer.chat_template
        sources = [templates]
        if isinstance(templates, Mapping):  # transformers uses no other named template unless it is asked to
            sources = [templates[name] for name in ("default", "tool_use") if name in templates]
        self._trees = [_parse(source) for source in sources]
        self.reads_date = any(name.name == "strftime_now" for tree in self._trees for name in tree.find_all(nodes.Name))

    def render(self, messages: list[Message], date: datetime | None = None, **options: Any) -> str:
        """Return the text of a conversation. The template takes `date` for today. It can raise any exception."""
        return self.render_unchanged(list(map(self._in_accepted_form, messages)), date, **options)

    def render_unchanged(self, messages: list[Message], date: datetime | None = None, **options: Any) -> str:
        """Like `render`, but text content stays text, even if the template reads only typed parts."""
        options = {"add_generation_prompt": True, **self._kwargs, **options}
        if date is not None and self.reads_date:
            source = self._tokenizer.get_chat_template(tools=options.get("tools"))
            options["chat_template"] = _FIXED_DATE_MACRO + source
            options["rollgrove_date_fields"] = _date_fields(date)
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def try_render(self, messages: list[Message], **options: Any) -> str:
        """Return the text of a dummy conversation, or empty text if the template refuses it."""
        try:
            return self.render(messages, REFERENCE_DATE, **options)
        except Exception as error:  # a template can raise anything
            _release_frames(error)
            return ""

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names of the variables that the template reads from its caller."""
        names: set[str] = set()
        for tree in self._trees:
            undeclared = meta.find_undeclared_variables(tree)
            # Jinja also lists a variable that the template sets for itself inside an `if`.
            doubtful = undeclared & _assigned_before_read(tree)
            names |= undeclared - doubtful
            names.update(filter(self._changes_output, doubtful))
        own_arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - _FORWARDED_ARGUMENTS
        return frozenset(names - own_arguments - {"messages"})

    def _changes_output(self, variable: str) -> bool:
        usual = self.try_render([DUMMY_QUESTION])
        options: list[dict[str, Any]] = [{variable: value} for value in (True, False, MARKER)]
        return any(self.try_render([DUMMY_QUESTION], **option) != usual for option in options)

    def variable_hint(self, unread_name: str) -> str:
        """Return a sentence for a message about a variable that the template does not read."""
        settings = sorted(self.variables - _FORWARDED_ARGUMENTS - self._tokenizer.special_tokens_map.keys())
        if not settings:
            return " It has no settings."
        return did_you_mean(unread_name, settings) or f" It reads {', '.join(settings)}."

    def _in_accepted_form(self, message: Message) -> Message:
        if isinstance(message.get("content"), str) and self.needs_parts(str(message["role"])):
            return _with_text_part(message)
        return message

    def needs_parts(self, role: str) -> bool:
        """Return whether a role's text must be given as a list of typed parts, as the templates of some VLMs need."""
        if role not in self._needs_parts_by_role:
            message = {"role": role, "content": MARKER}
            writes_text = self._writes(message)
            writes_parts = self._writes(_with_text_part(message))
            if writes_text != writes_parts:
                self._needs_parts_by_role[role] = writes_parts
            else:
                self._needs_parts_by_role[role] = role != "user" and self.needs_parts("user")
        return self._needs_parts_by_role[role]

    def _writes(self, message: Message) -> bool:
        """Return whether the template writes the message's MARKER, and not just as a piece of a printed list."""
        messages = [message]
        if message["role"] != "user":
            question = self._in_accepted_form(DUMMY_QUESTION)
            messages = [message, question] if message["role"] == "system" else [question, message]
        try:
            text = self.render_unchanged(messages, REFERENCE_DATE)
        except Exception as error:  # a template can raise anything
            _release_frames(error)
            return False
        is_printed_list = f"'text': '{MARKER}'" in text or f'"text": "{MARKER}"' in text
        return MARKER in text and not is_printed_list

    @cached_property
    def writes_images(self) -> bool:
        with_image = self._render_parts([_TEXT_PART, {"type": "image"}, _TEXT_PART])
        is_printed_list = "'type': 'image'" in with_image
        return with_image not in ("", self._render_parts([_TEXT_PART, _TEXT_PART])) and not is_printed_list

    @cached_property
    def image_text(self) -> str:
        """What the template writes for an image between two texts. It is empty if the image is moved elsewhere."""
        return self._render_parts([_TEXT_PART, {"type": "image"}, _TEXT_PART]).partition(MARKER)[2].partition(MARKER)[0]

    def _render_parts(self, parts: list[dict[str, str]]) -> str:
        return self.try_render([{"role": "user", "content": parts}])

    @cached_property
    def writes_wrapped_tools(self) -> bool:
        """Whether the template describes a tool that has the form {"type": "function", "function": schema}."""
        return MARKER in self.try_render([DUMMY_QUESTION], tools=[{"type": "function", "function": _dummy_schema()}])

    @cached_property
    def writes_bare_tools(self) -> bool:
        """Whether the template describes a tool that is given as its schema alone."""
        return MARKER in self.try_render([DUMMY_QUESTION], tools=[_dummy_schema()])

    @cached_property
    def writes_text_arguments(self) -> bool:
        """Whether the template writes a tool call's arguments as they are if they are JSON text, as OpenAI has them."""
        arguments = json.dumps({"x": MARKER})
        return arguments in self._render_tool_call(arguments)

    @cached_property
    def writes_mapping_arguments(self) -> bool:
        return MARKER in self._render_tool_call({"x": MARKER})

    def _render_tool_call(self, arguments: Any) -> str:
        call = {"type": "function", "id": "call00000", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": "1"}
        return self.try_render([DUMMY_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result])


def _release_frames(error: Exception) -> None:
    """Break the reference cycles that Jinja makes when it rewrites a traceback.

    They hold the frames of all callers. An episode's environment would then live until the next garbage collection.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        caller: FrameType | None = frame
        with contextlib.suppress(RuntimeError):  # raised by the first frame that still runs
            while caller:
                caller.clear()
                caller = caller.f_back
    error.__traceback__ = None


def _with_text_part(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _dummy_schema() -> dict[str, Any]:
    properties = {"x": {"type": "string", "description": "A text."}}
    parameters = {"type": "object", "properties": properties, "required": ["x"]}
    return {"name": MARKER, "description": "A tool.", "parameters": parameters}


def _parse(source: str) -> nodes.Template:
    """Parse a template in the Jinja environment of transformers, which has tags of its own such as `generation`."""
    try:
        tree: nodes.Template = _compile_jinja_template(source).environment.parse(source)
    except TemplateSyntaxError as error:
        raise InputError(
            f"the model's chat template is not valid Jinja ({error_summary(error)}). Correct it, or set "
            "data.chat_template=false."
        ) from None
    return tree


def _assigned_before_read(tree: nodes.Template) -> set[str]:
    """Return the variables whose first use in the template's text is an assignment."""
    first_uses: dict[str, str] = {}
    for node in tree.find_all((nodes.Assign, nodes.Name)):
        # In `set x = x or 1`, the value is read before the target is assigned.
        uses = [node.node, *node.node.find_all(nodes.Name)] if isinstance(node, nodes.Assign) else [node]
        for use in uses:
            if isinstance(use, nodes.Name):
                first_uses.setdefault(use.name, use.ctx)
    return {name for name, use in first_uses.items() if use != "load"}


@lru_cache(maxsize=8)
def _date_fields(date: datetime) -> dict[str, str]:
    return {code: date.strftime(f"%{code}") for code in _DATE_CODES}
