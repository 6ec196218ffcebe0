"""The checker's view of the solution process, and of the objects in it."""

import builtins

from rollgrove.sandbox.harness.values import Channel

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any


class SolutionLost(BaseException):
    """The solution process has ended, or sends something that is not a reply."""


class Solution:
    def __init__(self, reader: int, writer: int) -> None:
        self._objects: dict[int, RemoteObject] = {}
        self._channel = Channel(reader, writer, _to_handle, self._from_handle)
        self.is_lost = False
        """Whether `SolutionLost` was raised. A test with a bare `except` must fail all the same."""

    def request(self, operation: str, *arguments: object) -> "Any":
        """Return the result of an operation in the solution process, or raise the error that it has raised."""
        try:
            self._channel.send((operation, *arguments))
        except OSError:
            raise self._lose() from None
        try:
            kind, content = self._channel.receive()
            if kind == "value":
                return content
            class_names, message = content
            error = _make_error(class_names, message, may_stop_iteration=operation == "next")
        except Exception:
            raise self._lose() from None
        raise error

    def _lose(self) -> SolutionLost:
        self.is_lost = True
        return SolutionLost("the code ended its process")

    def _from_handle(self, handle: int) -> "RemoteObject":
        return self._objects.setdefault(handle, RemoteObject(self, handle))


def _to_handle(value: object) -> int:
    if type(value) is not RemoteObject:
        raise TypeError(f"a test can't pass an object of the class {type(value).__name__} to the code")
    return int(value._handle)


def _make_error(class_names: list[str], message: str, may_stop_iteration: bool) -> Exception:
    """Return an error of the nearest built-in class. A stray StopIteration would end a test's loop early."""
    for name in class_names:
        base = getattr(builtins, name, None)
        is_error = isinstance(base, type) and issubclass(base, Exception) and not name.startswith("UnicodeD")
        if base is not None and is_error and (base is not StopIteration or may_stop_iteration):
            error: Exception = type(class_names[0], (base,), {})(str(message))
            return error
    return Exception(str(message))


class RemoteObject:
    """A function, a class or another object of the solution. It never equals a plain value, and has no arithmetic."""

    _solution: Solution
    _handle: int

    def __init__(self, solution: Solution, handle: int) -> None:
        vars(self).update(_solution=solution, _handle=handle)

    def __call__(self, /, *args: object, **kwargs: object) -> "Any":
        result, args_after = self._solution.request("call", self, args, kwargs)
        # Only a function without a result may work in place. In `f(items) == sorted(items)`, it could empty the list.
        if result is None:
            for argument, after in zip(args, args_after, strict=True):
                _update_in_place(argument, after)
        return result

    def __eq__(self, other: object) -> bool:
        return type(other) is RemoteObject and self._solution.request("equals", self, other) is True

    def __hash__(self) -> int:
        return hash((RemoteObject, self._handle))

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)  # libraries trust special attributes: `__array_interface__` holds an address
        return self._solution.request("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._solution.request("setattr", self, name, value)

    def __getitem__(self, key: object) -> "Any":
        return self._solution.request("getitem", self, key)

    def __instancecheck__(self, instance: object) -> bool:
        return bool(self._solution.request("isinstance", instance, self))

    def __iter__(self) -> "Any":
        return self._solution.request("iter", self)

    def __next__(self) -> "Any":
        return self._solution.request("next", self)

    def __len__(self) -> int:
        return int(self._solution.request("len", self))

    def __bool__(self) -> bool:
        return self._solution.request("bool", self) is True

    def __str__(self) -> str:
        return str(self._solution.request("str", self))

    def __repr__(self) -> str:
        return str(self._solution.request("repr", self))


def _update_in_place(argument: "Any", after: "Any") -> None:
    if isinstance(argument, list):
        argument[:] = after
    elif isinstance(argument, (dict, set)):
        argument.clear()
        argument.update(after)
