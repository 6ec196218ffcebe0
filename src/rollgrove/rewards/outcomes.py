"""The arguments and the result of one reward call, as data that can be sent between processes."""

import itertools
import math
import numbers
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollgrove.types import Score
from rollgrove.utils.text import excerpt, tail

_MAX_TRACEBACK_CHARACTERS = 4000
_MAX_FIELD_CHARACTERS = 2000
_PACKAGE_FOLDER = Path(__file__).parents[1]


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call."""

    values: dict[str, Any]
    """The keyword arguments."""
    group_size: int | None = None
    """The number of results that a function must return for a whole group. None if it scores one completion."""
    environments: Sequence[object] = ()
    """The environment objects among the values. The other values are copied for the call, but these never are."""
    watched: str | None = None
    """The name of a text argument, if the outcome is to say how the function has used it."""


@dataclass
class TextUse:
    """What a function has done with the argument that `Arguments.watched` names."""

    letters_read: int = 0
    """The highest position of a single letter that was asked for, counted from 1. It can be past the end."""
    length_read: bool = False


@dataclass(frozen=True)
class CallResult:
    """A call that returned: a score for each completion that it was given."""

    scores: list[Score]
    text_use: TextUse = field(default_factory=TextUse)
    seconds: float = 0.0
    """The time that the call took where it ran."""


@dataclass(frozen=True)
class CallFailure:
    """A call that raised, timed out, killed its worker, or returned the wrong number of results."""

    error: str
    timed_out: bool = False
    error_type: str = ""
    """The name of the exception's class, if the function raised one."""
    text_use: TextUse = field(default_factory=TextUse)
    seconds: float = 0.0

    @classmethod
    def from_exception(cls, error: BaseException) -> "CallFailure":
        """Return a failure with the end of the exception's traceback."""
        frames = error.__traceback__.tb_next if error.__traceback__ else None  # the first frame is rollgrove's
        text = "".join(traceback.format_exception(type(error), error, frames)).strip()
        return cls(tail(text, _MAX_TRACEBACK_CHARACTERS), error_type=type(error).__name__)

    @classmethod
    def timeout(cls, seconds: float) -> "CallFailure":
        return cls(f"no result within {seconds:g} s (reward.timeout_s)", timed_out=True, seconds=seconds)


Outcome = CallResult | CallFailure
ResultParser = Callable[[Any], Score]
"""A function that converts the result for one completion: `parse_score` or `parse_answer`."""


def user_traceback(error: BaseException) -> str:
    """Return the end of an exception's traceback, without the frames of rollgrove and Python's import machinery."""
    formatted = traceback.TracebackException.from_exception(error)
    formatted.stack[:] = [frame for frame in formatted.stack if not _is_machinery(frame.filename)]
    return tail("".join(formatted.format()).strip(), _MAX_TRACEBACK_CHARACTERS)


def _is_machinery(filename: str) -> bool:
    path = Path(filename)
    return path.is_relative_to(_PACKAGE_FOLDER) or path.parent.name == "importlib" or filename.startswith("<frozen")


def parse_result(result: Any, arguments: Arguments, parser: ResultParser) -> Outcome:
    """Convert what a function returned: a single result, or a list with one for each completion of the group."""
    group_size = arguments.group_size
    if group_size is None:
        return CallResult([parser(result)])
    results = _to_python(result)
    if isinstance(results, Iterator | ValuesView):  # such as a generator, or the result of `map`
        results = list(itertools.islice(results, group_size + 1))
    if not isinstance(results, list | tuple) or len(results) != group_size:
        return CallFailure(f"it returned {excerpt(result)} for {group_size} completions, not a list of as many results")
    return CallResult([parser(item) for item in results])


def parse_answer(result: Any) -> Score:
    """Convert the answer that was extracted from a completion to a score, with the field `answer` if there is one."""
    if result is None:
        return Score(None)
    if not isinstance(result, str) and _finite_or_none(result) is None:
        return Score(None, error=f"it returned {excerpt(result)}, which is neither text, a number nor None")
    answer = str(_to_python(result)).strip()
    if not answer:
        return Score(None)
    return Score(None, {"answer": answer})


def parse_score(result: Any) -> Score:
    """Convert a reward function's result: a number, None, or a mapping with the key `score` and extra fields."""
    value = result
    fields = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return Score(None, error=f"it returned {excerpt(result)}, which has no key 'score'")
        value = result["score"]
        fields = {str(key): _loggable(item) for key, item in result.items() if key != "score"}

    if value is None:
        return Score(None, fields)
    reward = _finite_or_none(value)
    if reward is None:
        return Score(None, error=f"it returned {excerpt(value)}, which is not a finite number")
    return Score(reward, fields)


def _to_python(value: Any) -> Any:
    """Convert a NumPy or torch value to a Python number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _finite_or_none(value: Any) -> float | None:
    value = _to_python(value)
    if not isinstance(value, numbers.Number):
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (OverflowError, TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _loggable(value: Any) -> float | str | None:
    """Convert an extra field to a value that can be written as JSON."""
    if value is None or isinstance(_to_python(value), numbers.Number):
        return _finite_or_none(value)
    return str(value)[:_MAX_FIELD_CHARACTERS]
