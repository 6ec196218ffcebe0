"""Validate a JSON value with the `jsonschema` library, offline, in bounded time and the same on every machine."""

import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from fractions import Fraction
from functools import cache, partial
from typing import Any

import regex  # unlike `re`, it can give up
from jsonschema import FormatChecker, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry

from rollgrove.utils.text import excerpt

# A usual check takes a millisecond. A pattern that backtracks, or a recursive `anyOf`, can take years on one value.
_MAX_CPU_SECONDS = 2.0
_deadline: ContextVar[float] = ContextVar("deadline")
"""The value of `time.thread_time` at which the current check gives up."""

_DATE_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:[0-5]\d)", re.ASCII)
_URI = re.compile(r"[A-Za-z][A-Za-z\d+.-]*:(?:[\w.~:/?#\[\]@!$&'()*+,;=-]|%[\dA-Fa-f]{2})*", re.ASCII)

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Any], Any]
"""The library's form of a keyword: a function of the validator, the keyword's value, the instance and the subschema."""


def make_validator(dialect: type, schema: Any, check_formats: bool) -> Validator:
    """Return a validator for a schema that `schema_loading.load_schema` has checked."""
    # Without a registry of our own, the library would download a `$ref` that it doesn't find.
    return _bounded(dialect)(schema, registry=Registry(), format_checker=_formats() if check_formats else None)


def first_violation(validator: Validator, value: Any) -> str | None:
    """Return a reason why `value` does not fit the validator's schema, or None if it fits."""
    _deadline.set(time.thread_time() + _MAX_CPU_SECONDS)
    try:
        error = next(iter(validator.iter_errors(value)), None)
    except TimeoutError:
        return f"checking it takes over {_MAX_CPU_SECONDS:g} s"
    if error is None:
        return None
    path = "".join(f"[{key!r}]" for key in error.absolute_path)
    return f"{error.message} (at ${path})"


@cache
def _bounded(dialect: type[Validator]) -> type[Validator]:
    """Return the library's validator class, with a deadline for every keyword and every regular expression."""
    keywords: dict[str, _Keyword] = dict(dialect.VALIDATORS)
    keywords["pattern"] = _pattern
    keywords["patternProperties"] = _pattern_properties
    keywords["additionalProperties"] = partial(_additional_properties, keywords["additionalProperties"])
    keywords["multipleOf"] = _multiple_of
    timed_keywords = {name: partial(_before_deadline, keyword) for name, keyword in keywords.items()}
    bounded: type[Validator] = validators.extend(dialect, timed_keywords)
    return bounded


def _seconds_left() -> float:
    seconds = _deadline.get() - time.thread_time()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _before_deadline(keyword: _Keyword, *arguments: Any) -> Any:
    _seconds_left()
    return keyword(*arguments)


def _matches(pattern: str, text: str) -> bool:
    return regex.search(pattern, text, timeout=_seconds_left()) is not None


def _pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> _Errors:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError(f"{excerpt(instance)} does not match the pattern {pattern!r}")


def _pattern_properties(validator: Any, subschemas: dict[str, Any], instance: Any, _schema: Any) -> _Errors:
    if not isinstance(instance, dict):
        return
    for key, value in instance.items():
        for pattern, subschema in subschemas.items():
            if _matches(pattern, key):
                yield from validator.descend(value, subschema, path=key)


def _additional_properties(stock: _Keyword, validator: Any, subschema: Any, instance: Any, schema: Any) -> _Errors:
    """Call the library's keyword without the keys that match `patternProperties`, so that it needs no pattern."""
    if not isinstance(instance, dict):
        return
    patterns = schema.get("patternProperties", {})
    others = {key: value for key, value in instance.items() if not any(_matches(each, key) for each in patterns)}
    yield from stock(validator, subschema, others, {"properties": schema.get("properties", {})})


def _multiple_of(validator: Any, divisor: float, instance: Any, _schema: Any) -> _Errors:
    """Divide the decimals as they are written. In binary floats, 19.99 is not a multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(divisor)):
        yield ValidationError(f"{excerpt(instance)} is not a multiple of {divisor}")


@cache
def _formats() -> FormatChecker:
    """Return a checker for a fixed list of formats. The library's own list depends on which packages are installed."""
    checker = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    checker.checks("date-time", raises=ValueError)(_is_date_time)
    checker.checks("time", raises=ValueError)(_is_time)
    checker.checks("uri")(_is_uri)
    return checker


def _is_date_time(instance: object) -> bool:
    if not isinstance(instance, str):
        return True
    text = instance.upper()
    return bool(_DATE_TIME.fullmatch(text) and datetime.fromisoformat(text))


def _is_time(instance: object) -> bool:
    return not isinstance(instance, str) or _is_date_time(f"2000-01-01T{instance}")


def _is_uri(instance: object) -> bool:
    return not isinstance(instance, str) or _URI.fullmatch(instance) is not None
