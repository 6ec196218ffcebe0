"""Describing a Python function to the model, as a JSON schema made from its docstring and type hints."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
    parse_google_format_docstring,
)

from rollgrove.types import Row

_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class ToolSignature:
    """The docstring of a function, method, partial or callable object, and the parameters that the model can set."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._bound_keywords: set[str] = set()
        inner: Any = function
        while isinstance(inner, partial) or isinstance(getattr(inner, "__wrapped__", None), partial):
            self._bound_keywords.update(getattr(inner, "keywords", ()))
            inner = inner.func if isinstance(inner, partial) else inner.__wrapped__
        inner = getattr(inner, "func", inner)

        self._docstring = inspect.getdoc(inner) or ""
        is_callable_object = not (inspect.isroutine(inner) or inspect.isclass(inner) or hasattr(inner, "__wrapped__"))
        if is_callable_object:
            inner = type(inner).__call__
            method_docstring = inspect.cleandoc(inner.__doc__ or "")
            if not self._docstring or "Args:" in method_docstring:
                self._docstring = method_docstring
        self._annotated = inner

    @property
    def description(self) -> str:
        return self._docstring.partition("Args:")[0].strip()

    @cached_property
    def takes_row(self) -> bool:
        """Whether a parameter `row` gets the dataset's row. With a hint other than `Row`, it is the model's to set."""
        parameter = inspect.signature(self._function).parameters.get("row")
        if parameter is None or "row" in self._bound_keywords or parameter.kind not in _NAMED_KINDS:
            return False
        # An equal hint is not enough: the model fills `row: Mapping[str, Any]`, as in a tool that inserts a row.
        hint = inspect.signature(self._function, eval_str=True).parameters["row"].annotation
        return hint is parameter.empty or hint is Row

    @cached_property
    def arguments_model(self) -> type[BaseModel]:
        """A pydantic model with a field for each parameter."""
        args_section = self._docstring.partition("Args:")[2]
        descriptions = parse_google_format_docstring(f"\nArgs:\n{args_section}")[1] or {}
        fields = {}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            default = ... if parameter.default is parameter.empty else parameter.default
            # A description of None would replace one that the hint has, as in Annotated[int, Field(description=...)].
            description = {"description": descriptions[name]} if name in descriptions else {}
            # The real name is only an alias, since it could clash with an attribute of pydantic's, such as `schema`.
            fields[f"field{index}"] = (parameter.annotation, Field(default, alias=name, **description))
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        return create_model("Arguments", __config__=config, **fields)  # type: ignore[call-overload,no-any-return]

    def schema(self, name: str) -> dict[str, Any]:
        """Return the tool's schema: that of transformers, as in TRL, or else one whose parameters pydantic writes."""
        schema = self._transformers_schema(name)
        if schema is not None:
            return schema
        parameters = _shorten_schema(self.arguments_model.model_json_schema())
        function = {"name": name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters that the model can set, with resolved type hints."""
        hints = typing.get_type_hints(self._annotated, include_extras=True)
        parameters = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if name in self._bound_keywords or (name == "row" and self.takes_row):
                continue
            if name not in hints or parameter.kind not in _NAMED_KINDS:
                raise TypeError(f"its parameter {name} has no type hint, or can't be passed by name")
            parameters[name] = parameter.replace(annotation=hints[name])
        return parameters

    def _transformers_schema(self, name: str) -> dict[str, Any] | None:
        """Return the result of `get_json_schema`, or None if that refuses the tool or would leave something out.

        It refuses an argument that the docstring does not describe, and hints such as dataclasses.
        """
        hints = typing.get_type_hints(self._annotated)
        if any(parameter.annotation != hints[key] for key, parameter in self._parameters.items()):
            return None  # it would drop the limits and descriptions in an `Annotated` hint

        # `get_json_schema` takes only plain functions, so it gets one that looks like the tool.
        def plain_function() -> None: ...

        plain_function.__name__ = name
        plain_function.__doc__ = self._docstring
        plain_function.__annotations__ = {key: hints[key] for key in (*self._parameters, "return") if key in hints}
        vars(plain_function)["__signature__"] = inspect.Signature(list(self._parameters.values()))
        try:
            schema: dict[str, Any] = get_json_schema(plain_function)
        except (DocstringParsingException, TypeHintParsingException, TypeError, ValueError):
            return None
        return schema if schema["function"]["description"] else None


def _shorten_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop `additionalProperties`, and pydantic's titles, which only repeat the names. The schema is in each prompt."""
    shortened = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
    shortened["properties"] = {
        name: {key: value for key, value in field_schema.items() if key != "title"}
        for name, field_schema in schema["properties"].items()
    }
    return shortened
