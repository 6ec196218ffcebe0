"""Describe typed Python functions as tools, and parse the tool calls in an assistant turn."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from rollgrove.errors import InputError
from rollgrove.rewards.functions import function_name
from rollgrove.utils.text import error_summary

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# The "name" of a JSON object. This matches even if the rest of the JSON is malformed.
_JSON_NAME = re.compile(r'\{[^{]*?"name"\s*:\s*"([^"]*)"')
# A line in the "Args:" section of a docstring: `name (type): description`.
_ARGUMENT_DESCRIPTION = re.compile(r"(?m)^ +(\w+)(?: \(.*?\))?: (.+)")


@dataclass(frozen=True)
class ToolCall:
    """A tool call as the model wrote it. The name and the arguments have not been checked."""

    name: str = ""
    arguments: Any = None
    problem: str | None = None
    """The error message for the model, if the call could not be parsed."""


def parse_tool_calls(text: str, tool_names: Sequence[str]) -> list[ToolCall]:
    """Return the tool calls in an assistant turn. Calls inside `<think>` are ignored.

    A call is JSON in `<tool_call>` tags (Qwen, Hermes), or a turn that is nothing but JSON (Llama 3). In the second
    format, `tool_names` are used to distinguish a malformed call from a final answer that happens to be JSON.
    """
    if not tool_names:
        return []
    text = text.rpartition("</think>")[2].partition("<think>")[0].strip()
    tagged_calls = _TAGGED_CALL.findall(text)
    if tagged_calls:
        return [_parse_json_call(body) for body in tagged_calls]

    call = _parse_json_call(text)
    name_match = _JSON_NAME.match(text)
    if call.arguments is not None or (name_match and name_match[1] in tool_names):
        return [call]
    return []


def _parse_json_call(text: str) -> ToolCall:
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(call["name"], str):
            if isinstance(arguments, str):  # OpenAI's format has the arguments as a string of JSON
                arguments = json.loads(arguments)
            return ToolCall(call["name"], arguments)
    except (ValueError, AttributeError, KeyError, RecursionError):
        pass
    return ToolCall(problem='a tool call is JSON of the form {"name": ..., "arguments": {...}}')


class Tool:
    """A function that the model can call. Its `schema`, from the docstring and type hints, is for the chat template."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = function_name(function)

        docstring = inspect.getdoc(getattr(function, "func", function)) or ""
        description, _, args_section = docstring.partition("Args:")
        if not description.strip():
            raise InputError(f"the tool {self.name} has no docstring. Add one: it describes the tool to the model.")
        try:
            self._arguments_model = _build_arguments_model(function, dict(_ARGUMENT_DESCRIPTION.findall(args_section)))
            parameters = _shorten_schema(self._arguments_model.model_json_schema())
        except Exception as error:  # an annotation can be any object, so any error is possible
            raise InputError(
                f"the tool {self.name} can't be described to the model ({error_summary(error)}). Give each parameter a "
                "name, and a type hint that JSON can represent."
            ) from None
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": description.strip(), "parameters": parameters},
        }

    def validate_arguments(self, call: ToolCall) -> dict[str, Any]:
        """Return the call's arguments, converted to the hinted types. The text of a `ValueError` is for the model."""
        arguments = {} if call.arguments is None else call.arguments
        try:
            validated = self._arguments_model.model_validate(arguments)
        except ValidationError as error:
            messages = []
            for detail in error.errors():
                location = ".".join(map(str, detail["loc"])) or "arguments"
                messages.append(f"{location}: {detail['msg']}")
            raise ValueError("; ".join(messages)) from None
        fields = type(validated).model_fields
        return {str(fields[name].alias): getattr(validated, name) for name in validated.model_fields_set}


def _build_arguments_model(function: Callable[..., Any], descriptions: dict[str, str]) -> type[BaseModel]:
    """Return a pydantic model with a field for each parameter that the language model can set."""
    hints = typing.get_type_hints(getattr(function, "func", function), include_extras=True)
    fields = {}
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name in getattr(function, "keywords", ()):  # bound by functools.partial, so the model must not set it
            continue
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name} has no type hint, or can't be passed by name")
        default = ... if parameter.default is parameter.empty else parameter.default
        # The real name is only an alias, since it could clash with an attribute of pydantic's, such as `schema`.
        fields[f"field{index}"] = (hints[name], Field(default, alias=name, description=descriptions.get(name)))
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model("Arguments", __config__=config, **fields)  # type: ignore[call-overload,no-any-return]


def _shorten_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop `additionalProperties`, and pydantic's titles, which only repeat the names. The schema is in each prompt."""
    shortened = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    shortened["properties"] = {
        name: {key: value for key, value in field_schema.items() if key != "title"}
        for name, field_schema in schema["properties"].items()
    }
    return shortened
