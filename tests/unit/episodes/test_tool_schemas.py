"""How a tool is described to the model."""

import dataclasses
import functools
from typing import Annotated, Literal

import pytest
from pydantic import Field
from transformers.utils import get_json_schema

from rollgrove.compat.trl.environments import as_tool
from rollgrove.episodes.tools import Tool, ToolCall


def convert(amount: float, unit: Literal["m", "ft"] = "m", digits: int | None = None) -> str:
    """Convert a length.

    Args:
        amount: The length, which
            must be positive.
        unit: The unit.
        digits: How to round.

    Returns:
        The new length.
    """


def test_the_schema_is_that_of_transformers():
    schema = Tool(convert).schema
    assert schema == Tool(as_tool(convert)).schema == get_json_schema(convert)
    assert schema["function"]["parameters"]["properties"]["amount"]["description"].endswith("which must be positive.")


class Search:
    def __call__(self, query: "str") -> list:
        """Find pages.

        Args:
            query: What to look for,
                in English.
        """

    method = __call__


def search(index, query: str, key="") -> list:
    """Find pages.

    Args:
        query: What to look for,
            in English.
    """


@pytest.mark.parametrize(
    "function",
    [
        Search(),
        Search().method,
        functools.cache(Search().method),
        functools.partial(search, {}, key="secret"),
        as_tool(functools.partial(search, {}, key="secret")),
    ],
)
def test_any_callable_is_a_tool(function):
    schema = Tool(function).schema["function"]
    assert schema["description"] == "Find pages."
    assert schema["parameters"]["properties"] == {
        "query": {"type": "string", "description": "What to look for, in English."}
    }


@dataclasses.dataclass
class Point:
    x: int


def test_tools_that_transformers_refuses_or_describes_only_in_part():
    def move(to: Point, speed: int = 1):
        """Move.

        Args:
            to: Where to go,
                in cells.
        """

    def wait(seconds: Annotated[int, Field(le=9)]):
        """Wait.

        Args:
            seconds: How long.
        """

    def turn(angle: Annotated[int, Field(description="In degrees.")]):
        """Turn."""

    def now():
        """Returns: the time."""

    def properties(function):
        return Tool(function).schema["function"]["parameters"]["properties"]

    assert properties(move)["to"]["description"] == "Where to go, in cells."
    assert Tool(move).validate_arguments(ToolCall("move", {"to": {"x": 2}})) == {"to": Point(2)}
    assert properties(wait) == {"seconds": {"type": "integer", "maximum": 9, "description": "How long."}}
    assert properties(turn)["angle"]["description"] == "In degrees."
    assert Tool(now).schema["function"]["description"] == "Returns: the time."


def test_an_argument_may_have_its_type_in_the_docstring():
    def shout(text: str) -> str:
        """Shout.

        Args:
            text (str): The words.
        """

    assert Tool(shout).schema["function"]["parameters"]["properties"]["text"]["description"] == "The words."
