"""The messages between the checker and the solution. Reading one never runs code of the sender's choice."""

import builtins
import collections
import json
import os
import sys
from collections.abc import Callable

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from typing import Any

_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# The classes that are sent as a list of their attributes, from which the constructor makes an equal object.
_RECORDS = {
    "builtins.complex": "real imag",
    "builtins.range": "start stop step",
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
        self._writer.write(json.dumps(self._encode(value)).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> "Any":
        line = self._reader.readline()
        if not line:
            raise EOFError
        return self._decode(json.loads(line))

    def _encode(self, value: "Any") -> "Any":
        """Return JSON: a scalar, or `[kind, content]`. An instance of a subclass is sent as one of its base class."""
        kind = type(value)
        if value is None or issubclass(kind, (bool, int, float, str)):
            return value
        if issubclass(kind, dict):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        for container in _CONTAINERS:
            if issubclass(kind, container):
                return [container.__name__, [self._encode(item) for item in value]]
        if issubclass(kind, (bytes, bytearray)):
            return ["bytes", value.hex()]

        name = f"{kind.__module__}.{kind.__name__}"
        if name in _RECORDS:
            return [name, [getattr(value, attribute) for attribute in _RECORDS[name].split()]]
        if name == "decimal.Decimal":
            return [name, [str(value)]]
        if name == "numpy.ndarray":
            return ["array", self._encode(value.tolist())]
        if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].generic):
            return self._encode(value.item())
        return ["handle", self._to_handle(value)]

    def _decode(self, data: "Any") -> "Any":
        if not isinstance(data, list):
            return data
        kind, content = data
        if kind in ("list", "tuple", "set", "frozenset", "dict"):
            items = (tuple(map(self._decode, item)) if kind == "dict" else self._decode(item) for item in content)
            return getattr(builtins, kind)(items)
        if kind == "deque":
            return collections.deque(map(self._decode, content))
        if kind == "bytes":
            return bytes.fromhex(content)
        if kind in _RECORDS or kind == "decimal.Decimal":
            module, _, name = kind.partition(".")
            return getattr(__import__(module), name)(*content)
        if kind == "array":
            return __import__("numpy").array(self._decode(content))
        return self._from_handle(int(content))
