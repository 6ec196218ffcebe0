"""The tools that a model can call: checking the arguments of a call, and writing its result."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from rollgrove.episodes.tool_schemas import ToolSignature
from rollgrove.errors import InputError
from rollgrove.rewards.functions import function_name
from rollgrove.utils.text import error_summary


@dataclass(frozen=True)
class ToolCall:
    """A tool call as the model wrote it. The name and the arguments have not been checked."""

    name: str = ""
    arguments: Any = None
    problem: str | None = None
    """The error message for the model, if the call could not be parsed."""


class ServerFailure(Exception):
    """A failure of a tool's server. It is not the model's fault, so the episode is not scored."""


class ConnectionLost(ServerFailure):
    """A server has failed during an episode. It may well serve a new episode, after a reconnect."""


class ToolServer(Protocol):
    """Another program, which runs tools. It is open, as an async context manager, while episodes run."""

    name: str

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *error: object) -> None: ...

    def calling(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the context for one call and its timeout. It raises `ServerFailure` if the server does not answer.

        Its value identifies the connection. After a reconnect that is another object, and the server's state is lost.
        """


class Tool:
    """A function that the model can call. Its `schema`, from the docstring and type hints, is for the chat template.

    A tool of a `server` comes with its schema, and the server checks the arguments.
    """

    def __init__(
        self, function: Callable[..., Any], *, schema: dict[str, Any] | None = None, server: ToolServer | None = None
    ) -> None:
        self.function = function
        self.name = function_name(function)
        self.server = server
        self.takes_row = False
        """Whether the function gets the dataset's row, in a parameter `row` that the model does not see."""
        self._arguments_model: type[BaseModel] | None = None
        self.schema = schema or self._describe_function()

    def _describe_function(self) -> dict[str, Any]:
        signature = ToolSignature(self.function)
        if not signature.description:
            raise InputError(f"the tool {self.name} has no docstring. Add one: it describes the tool to the model.")
        try:
            self._arguments_model = signature.arguments_model
            self.takes_row = signature.takes_row
            return signature.schema(self.name)
        except Exception as error:  # an annotation can be any object, so any error is possible
            raise InputError(
                f"the tool {self.name} can't be described to the model ({error_summary(error)}). Give each parameter a "
                "name, and a type hint that JSON can represent."
            ) from None

    def validate_arguments(self, call: ToolCall) -> dict[str, Any]:
        """Return the call's arguments, converted to the hinted types. The text of a `ValueError` is for the model."""
        arguments = {} if call.arguments is None else call.arguments
        if self._arguments_model is None:
            return _check_is_json_object(arguments)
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


def _check_is_json_object(arguments: Any) -> dict[str, Any]:
    """Refuse what can't be sent to a server. Python's parser accepts NaN, lone surrogates and very deep nesting."""
    if isinstance(arguments, dict):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            from_json(json.dumps({"params": {"arguments": arguments}}), allow_inf_nan=False)
            return arguments
    raise ValueError("arguments: Input should be a valid JSON object")


@contextlib.asynccontextmanager
async def open_tools(tools: Sequence[Tool]) -> AsyncIterator[None]:
    """Open the servers of the tools, each one once."""
    async with contextlib.AsyncExitStack() as stack:
        for server in dict.fromkeys(tool.server for tool in tools if tool.server):
            await stack.enter_async_context(server)
        yield


def result_text(result: Any) -> str:
    """Return the text that the model reads for a tool's return value."""
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, default=_as_json_value, ensure_ascii=False)
    except (TypeError, ValueError):  # JSON has no form for it, as for a dict whose keys are tuples
        return str(result)


def _as_json_value(value: Any) -> Any:
    # The `str` of a long table or array leaves out its middle.
    if hasattr(value, "to_string") and hasattr(value, "iloc"):
        return value.to_string()
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def error_text(error: BaseException) -> str:
    """Return the text that the model reads for a failed call. It has every line, since they may say what to correct."""
    message = str(error).strip()
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
