"""The messages between the checker and the solution. Reading one never runs code of the sender's choice."""

import collections
import functools
import os
import sys
from collections.abc import Callable, Iterable
from json import dumps, loads

from rollgrove.sandbox.harness.errors import class_names, error_class

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_SCALARS = frozenset((type(None), bool, int, float, str))
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}
# The classes that are sent as a list of their attributes, from which the constructor makes an equal object.
_RECORDS = {
    "builtins.complex": "real imag",
    "builtins.range": "start stop step",
    "builtins.slice": "start stop step",
    "fractions.Fraction": "numerator denominator",
    "datetime.date": "year month day",
    "datetime.datetime": "year month day hour minute second microsecond",
    "datetime.timedelta": "days seconds microseconds",
}


class Channel:
    """One end of a connection. An object that is not a plain value stays where it is, and is sent as a number."""

    def __init__(
        self, reader: int, writer: int, to_handle: "Callable[[Any], int]", from_handle: "Callable[[int], Any]"
    ) -> None:
        self._reader = os.fdopen(reader, "rb")
        self._writer = os.fdopen(writer, "wb")
        self._to_handle = to_handle
        self._from_handle = from_handle

    def send(self, value: "Any") -> None:
        self._writer.write(dumps(self._encode(value)).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> "Any":
        line = self._reader.readline()
        if not line:
            raise EOFError
        return self._decode(loads(line))

    def _encode(self, value: "Any") -> "Any":
        """Return JSON: a scalar, or `[kind, content]`. An instance of a subclass is sent as one of its base class."""
        kind = type(value)
        if value is None or issubclass(kind, (bool, int, float, str)):
            return value
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", [kind.__name__, kind._fields, self._encode_all(value)]]
        for name, container in _CONTAINERS.items():
            if issubclass(kind, container):
                return [name, self._encode_all(value)]
        for name, mapping in _MAPPINGS.items():
            if issubclass(kind, mapping):
                return [name, [self._encode_all(value.keys()), self._encode_all(value.values())]]
        if issubclass(kind, (bytes, bytearray)):
            return ["bytes" if issubclass(kind, bytes) else "bytearray", value.hex()]
        if issubclass(kind, type) and issubclass(value, Exception):
            return ["error", class_names(value)]
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        return self._encode_object(value)

    def _encode_all(self, values: "Iterable[Any]") -> "list[Any]":
        items = list(values)
        return items if _SCALARS.issuperset(map(type, items)) else list(map(self._encode, items))

    def _encode_object(self, value: "Any") -> "Any":
        kind = type(value)
        name = f"{kind.__module__}.{kind.__name__}"
        if name in _RECORDS:
            return [name, [getattr(value, attribute) for attribute in _RECORDS[name].split()]]
        if name == "decimal.Decimal":
            return [name, [str(value)]]
        if name == "numpy.ndarray":
            return ["array", [self._encode(value.tolist()), value.dtype.str, value.shape]]
        if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].generic):
            return self._encode(value.item())
        return ["handle", self._to_handle(value)]

    def _decode(self, data: "Any") -> "Any":
        if type(data) in _SCALARS:
            return data
        kind, content = data
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](self._decode_all(content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(*map(self._decode_all, content), strict=True)))
        if kind == "namedtuple":
            name, fields, items = content
            return _named_tuple(name, *fields)(*self._decode_all(items))
        if kind in ("bytes", "bytearray"):
            return (bytes if kind == "bytes" else bytearray).fromhex(content)
        if kind == "error":
            return error_class(*content)
        if kind == "type":
            return _TYPES[content]
        if kind in _RECORDS or kind == "decimal.Decimal":
            module, _, name = kind.partition(".")
            return getattr(__import__(module), name)(*content)
        if kind == "array":
            items, dtype, shape = content
            return __import__("numpy").array(self._decode(items), dtype).reshape(shape)
        return self._from_handle(int(content))

    def _decode_all(self, items: "list[Any]") -> "list[Any]":
        return items if _SCALARS.issuperset(map(type, items)) else list(map(self._decode, items))


@functools.cache
def _named_tuple(name: str, *fields: str) -> "Any":
    return collections.namedtuple(name, fields, rename=True)
