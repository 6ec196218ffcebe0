"""One call of a reward function and what it came to, as plain data that can cross between processes."""

import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollgrove.types import Score
from rollgrove.utils.text import excerpt


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]
    completions: int | None = None
    """For a function that takes a whole group, how many results it owes."""
    environments: Sequence[object] = ()
    """Those among the values, which are never copied."""


@dataclass(frozen=True)
class CallFailure:
    error: str
    timed_out: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "CallFailure":
        frames = error.__traceback__.tb_next if error.__traceback__ else None  # the first frame is ours
        return cls("".join(traceback.format_exception(type(error), error, frames)).strip()[-4000:])

    @classmethod
    def timeout(cls, seconds: float) -> "CallFailure":
        return cls(f"no result within reward.timeout_s, {seconds:g} s", timed_out=True)


Outcome = list[Score] | CallFailure
Reader = Callable[[Any], Score]


def read_result(result: Any, arguments: Arguments, reader: Reader) -> Outcome:
    """A function gives one result, or one for each of its `completions`."""
    if arguments.completions is None:
        return [reader(result)]
    results, wanted = _plain(result), arguments.completions
    if not isinstance(results, list | tuple) or len(results) != wanted:
        return CallFailure(f"it returned {excerpt(result)} for {wanted} completions, not a list of as many results")
    return [reader(item) for item in results]


def read_answer(result: Any) -> Score:
    """An extractor's result: the answer as a field, or no field for a reply that has none."""
    if result is None:
        return Score(None)
    if not isinstance(result, str) and _finite(result) is None:
        return Score(None, error=f"it returned {excerpt(result)}, which is neither text, a number nor None")
    return Score(None, {"answer": answer} if (answer := str(_plain(result)).strip()) else {})


def read_score(result: Any) -> Score:
    value, fields = result, {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return Score(None, error=f"it returned {excerpt(result)}, which has no key 'score'")
        value, fields = result["score"], {str(key): _field(item) for key, item in result.items() if key != "score"}
    if value is None:
        return Score(None, fields)
    if (number := _finite(value)) is None:
        return Score(None, error=f"it returned {excerpt(value)}, which is not a finite number")
    return Score(number, fields)


def _plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _finite(value: Any) -> float | None:
    value = _plain(value)
    try:
        number = float(value) if isinstance(value, numbers.Number) else math.nan  # type: ignore[arg-type]
    except (OverflowError, TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _field(value: Any) -> float | str | None:
    if value is None or isinstance(_plain(value), numbers.Number):
        return _finite(value)
    return str(value)[:2000]
