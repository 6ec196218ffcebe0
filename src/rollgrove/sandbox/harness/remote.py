"""One process's view of the other one, and of the objects in it. Each can call the other while it waits for a reply."""

import _thread
import io
import operator
import sys
from collections.abc import Callable, Mapping

from rollgrove.sandbox.harness.errors import describe_error, make_error
from rollgrove.sandbox.harness.values import Channel

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_SCALING = ("mul", "truediv", "pow")
_ARITHMETIC = (*_SCALING, "add", "sub", "matmul", "floordiv", "mod", "and_", "or_", "xor")
_ORDERING = ("lt", "le", "gt", "ge")


def _call(
    function: "Any", args: "tuple[Any, ...]", kwargs: "dict[str, Any]", sees_changes: bool, sees_output: bool
) -> "tuple[Any, ...]":
    """Return a call's result, whether that is a coroutine, the arguments after the call, and what it has printed."""
    output = io.StringIO()
    stdout = sys.stdout
    if sees_output:
        sys.stdout = output
    try:
        result = function(*args, **kwargs)
    finally:
        sys.stdout = stdout
    arguments = [*args, *kwargs.values()] if sees_changes or result is None else None
    return result, type(result).__name__ == "coroutine", arguments, output.getvalue()


OPERATIONS: "dict[str, Callable[..., Any]]" = {
    "call": _call,
    "await": lambda coroutine: __import__("asyncio").run(coroutine),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind: manager.__exit__(kind, kind and kind.__new__(kind), None),
    **{each.__name__: each for each in (getattr, setattr, isinstance, iter, next, len, bool, str, repr, hash)},
    **{name: getattr(operator, name) for name in ("eq", "getitem", "setitem", "delitem", *_ARITHMETIC, *_ORDERING)},
}
"""What the other process can do with an object that stays in this one."""


class PeerLost(BaseException):
    """The other process has ended, or sends something that is not a message."""


class Peer:
    def __init__(self, reader: int, writer: int, operations: "Mapping[str, Callable[..., Any]]") -> None:
        self._channel = Channel(reader, writer, self._to_handle, self._from_handle)
        self._operations = operations
        self._lock = _thread.RLock()
        # A handle is positive for an object of the sender, and negative for one of the receiver.
        self._own_objects: dict[int, Any] = {}
        self._remote_objects: dict[int, RemoteObject] = {}
        self.is_lost = False
        """Whether `PeerLost` was raised. A test with a bare `except` must fail all the same."""
        self.sees_changes = True
        """Whether a call that returns a value can also change its arguments. One that returns None always can."""

    def request(self, operation: str, *arguments: object) -> "Any":
        """Return the result of an operation in the other process, or raise the error that it has raised."""
        with self._lock:
            try:
                self._channel.send(("request", (operation, *arguments)))
            except OSError:
                raise self._lose() from None
            try:
                kind, content = self.serve()
                if kind == "value":
                    return content
                error = make_error(*content)
            except Exception:
                raise self._lose() from None
        if isinstance(error, StopIteration) and operation != "next":
            raise RuntimeError("the code raised StopIteration")  # it would end a test's loop early
        raise error

    def serve(self) -> "tuple[str, Any]":
        """Answer requests until another kind of message comes, and return that."""
        while True:
            kind, content = self._channel.receive()
            if kind != "request":
                return kind, content
            try:
                self._channel.send(("value", self._operations[content[0]](*content[1:])))
            except Exception as error:
                self._channel.send(("error", describe_error(error)))

    def _lose(self) -> PeerLost:
        self.is_lost = True
        return PeerLost("the code ended its process")

    def _to_handle(self, value: object) -> int:
        if type(value) is RemoteObject:
            return -value._handle
        self._own_objects[id(value)] = value
        return id(value)

    def _from_handle(self, handle: int) -> "Any":
        if handle < 0:
            return self._own_objects[-handle]
        return self._remote_objects.setdefault(handle, RemoteObject(self, handle))


class RemoteObject:
    """A function, a class or another object of the other process. It is never equal to, or less than, a plain value."""

    _peer: Peer
    _handle: int

    def __init__(self, peer: Peer, handle: int) -> None:
        vars(self).update(_peer=peer, _handle=handle)

    def __call__(self, /, *args: object, **kwargs: object) -> "Any":
        sees_changes = self._peer.sees_changes
        sees_output = sys.stdout is not sys.__stdout__  # as under `contextlib.redirect_stdout`
        reply = self._peer.request("call", self, args, kwargs, sees_changes, sees_output)
        result, is_coroutine, arguments_after, output = reply
        if sees_output:
            sys.stdout.write(output)
        if sees_changes or result is None:
            for argument, after in zip([*args, *kwargs.values()], arguments_after, strict=True):
                _update_in_place(argument, after)
        return _await(self._peer, result) if is_coroutine else result

    def __enter__(self) -> "Any":
        return self._peer.request("enter", self)

    def __exit__(self, kind: object, *_: object) -> None:
        self._peer.request("exit", self, kind)  # its result is dropped, or the code could swallow a failed assert

    def __eq__(self, other: object) -> bool:
        return type(other) is RemoteObject and self._peer.request("eq", self, other) is True

    def __hash__(self) -> int:
        return int(self._peer.request("hash", self))

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)  # libraries trust special attributes: `__array_interface__` holds an address
        return self._peer.request("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._peer.request("setattr", self, name, value)

    def __getitem__(self, key: object) -> "Any":
        return self._peer.request("getitem", self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._peer.request("setitem", self, key, value)

    def __delitem__(self, key: object) -> None:
        self._peer.request("delitem", self, key)

    def __instancecheck__(self, instance: object) -> bool:
        return bool(self._peer.request("isinstance", instance, self))

    def __iter__(self) -> "Any":
        return self._peer.request("iter", self)

    def __next__(self) -> "Any":
        return self._peer.request("next", self)

    def __len__(self) -> int:
        return int(self._peer.request("len", self))

    def __bool__(self) -> bool:
        return self._peer.request("bool", self) is True

    def __str__(self) -> str:
        return str(self._peer.request("str", self))

    def __repr__(self) -> str:
        return str(self._peer.request("repr", self))


async def _await(peer: Peer, coroutine: object) -> "Any":
    return peer.request("await", coroutine)


def _binary_operator(name: str) -> "Callable[[RemoteObject, object], Any]":
    """Return an operator between remote objects. With a plain value, the code could pass `abs(f() - 3) < 0.1`."""

    def apply(self: RemoteObject, other: object) -> "Any":
        if type(other) is RemoteObject:
            return self._peer.request(name, self, other)
        if name in _SCALING and isinstance(other, (int, float)):
            result = self._peer.request(name, self, other)
            if type(result) is RemoteObject:
                return result
        return NotImplemented

    return apply


for _name in (*_ARITHMETIC, *_ORDERING):
    setattr(RemoteObject, f"__{_name.rstrip('_')}__", _binary_operator(_name))


def _update_in_place(argument: "Any", after: "Any") -> None:
    if isinstance(argument, (list, bytearray)):
        argument[:] = after
    elif isinstance(argument, (dict, set)):
        argument.clear()
        argument.update(after)
    elif type(argument).__name__ == "deque":
        argument.clear()
        argument.extend(after)
    elif type(argument).__name__ == "ndarray" and argument.flags.writeable:
        argument[...] = after
