"""Typed Python functions as tools, and the calls to them in a model's reply."""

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

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_NAMED = re.compile(r'\{[^{]*?"name"\s*:\s*"([^"]*)"')
_ARGUMENT_NOTES = re.compile(r"(?m)^ +(\w+)(?: \(.*?\))?: (.+)")


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: Any = None
    problem: str | None = None


def parse_tool_calls(text: str, names: Sequence[str]) -> list[ToolCall]:
    """JSON in <tool_call> tags, as Qwen and Hermes write it, or a whole reply of JSON, as Llama 3 does.

    `names` are the tools', which tell a broken call of the second kind from an answer. Thinking of a call is none.
    """
    if not names:
        return []
    text = text.rpartition("</think>")[2].partition("<think>")[0].strip()
    if bodies := _TAGGED.findall(text):
        return [_read(body) for body in bodies]
    call, named = _read(text), _NAMED.match(text)
    return [call] if call.arguments is not None or (named and named[1] in names) else []


def _read(body: str) -> ToolCall:
    try:
        call = json.loads(body)
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(call["name"], str):
            return ToolCall(call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, AttributeError, KeyError, RecursionError):
        pass
    return ToolCall(problem='a tool call is JSON of the form {"name": ..., "arguments": {...}}')


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function_name(function)
        description, _, notes = (inspect.getdoc(getattr(function, "func", function)) or "").partition("Args:")
        if not description.strip():
            raise InputError(f"the tool {self.name} has no docstring, which is what tells the model its use. Add one.")
        try:
            self._arguments = _arguments_model(function, dict(_ARGUMENT_NOTES.findall(notes)))
            parameters = _untitled(self._arguments.model_json_schema())
        except Exception as error:  # an annotation can be anything
            raise InputError(
                f"the tool {self.name} can't be described to the model ({error_summary(error)}). Give each parameter a "
                "name and a type that JSON has."
            ) from None
        described = {"name": self.name, "description": description.strip(), "parameters": parameters}
        self.schema = {"type": "function", "function": described}

    def arguments(self, call: ToolCall) -> dict[str, Any]:
        """Raises ValueError, in words for the model."""
        try:
            checked = self._arguments.model_validate({} if call.arguments is None else call.arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in error.errors())
            raise ValueError("; ".join(problems)) from None
        fields = type(checked).model_fields
        return {str(fields[name].alias): getattr(checked, name) for name in checked.model_fields_set}


def _arguments_model(function: Callable[..., Any], notes: dict[str, str]) -> type[BaseModel]:
    hints, fields = typing.get_type_hints(getattr(function, "func", function), include_extras=True), {}
    for number, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name in getattr(function, "keywords", ()):  # bound by functools.partial, and not the model's to set
            continue
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name} is not a typed one that can be passed by name")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under another name, since a parameter may be called what pydantic calls its own attributes.
        fields[f"field{number}"] = (hints[name], Field(default, alias=name, description=notes.get(name)))
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model("Arguments", __config__=config, **fields)  # type: ignore[call-overload,no-any-return]


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's titles only repeat the names, in every prompt."""
    properties = {name: {k: v for k, v in each.items() if k != "title"} for name, each in schema["properties"].items()}
    return {k: v for k, v in schema.items() if k not in ("title", "additionalProperties")} | {"properties": properties}
