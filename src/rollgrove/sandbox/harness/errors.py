"""Exceptions as plain values, so that one process can catch what the other has raised."""

import sys
from functools import cache

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_MAX_MESSAGE_CHARACTERS = 1000


def class_names(kind: type) -> list[str]:
    """Return the full names of an exception class and of its base classes."""
    return [f"{each.__module__}:{each.__name__}" for each in kind.__mro__ if issubclass(each, Exception)]


@cache
def error_class(*names: str) -> type[Exception]:
    """Return the class that `class_names` has described, if this process has imported it, or else one like it."""
    module, _, name = names[0].partition(":")
    known = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(known, type) and issubclass(known, Exception):
        return known
    return type(name, (error_class(*names[1:]),), {})


def describe_error(error: Exception) -> "tuple[Any, ...]":
    return type(error), str(error)[:_MAX_MESSAGE_CHARACTERS], error.args, vars(error)


def make_error(kind: type[Exception], message: str, args: "tuple[Any, ...]", attributes: "dict[str, Any]") -> Exception:
    """Return the error that `describe_error` has described. Its class may need other arguments, so it is not called."""
    if not (issubclass(kind, Exception) and isinstance(message, str)):
        raise TypeError("this is not an error")
    subclass: Any = type(kind.__name__, (kind,), {"__str__": lambda _: message})
    error: Exception = subclass.__new__(subclass)
    error.args = args
    vars(error).update((name, value) for name, value in attributes.items() if not name.startswith("_"))
    return error
