"""The base class and the value types that all config sections share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator


def _as_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
AdamBeta = Annotated[float, Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
OneOrMore = BeforeValidator(_as_tuple)
"""A validator that accepts a single value in place of a list with one item."""
NonEmptyStrs = Annotated[tuple[NonEmptyStr, ...], OneOrMore, Field(min_length=1)]


class Section(BaseModel):
    """The base of all config sections. Unknown keys are errors, and values are never converted to another type."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class FunctionEntry(Section):
    """A reference to a function or class, with keyword arguments for it."""

    function: NonEmptyStr
    """A built-in name, `file.py:function` or `package.module:function`."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Extra keyword arguments for the function."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        """Accept a bare name in place of `{function: name}`."""
        return {"function": value} if isinstance(value, str) else value
