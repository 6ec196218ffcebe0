"""The data fingerprint: a hash of the rows and their tokens, by which a resumed run recognizes its data.

It is stored in run.json, and is part of `eval/test_id` and of the name of a SLURM job's folder. So the hash of plain
data must never change.
"""

import hashlib
import inspect
import json
import re
from array import array
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from rollgrove.types import Row

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}")
_PICKLE_PROTOCOL = 4


class Fingerprint:
    """A running hash of prompts. A Python object counts by its text if that identifies it, and else by its content."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, row_index: int, tokens: list[int], answer: Any, row: Row) -> None:
        self._digest.update(array("i", tokens).tobytes() + self._to_json([row_index, answer, dict(row)]).encode())

    def hexdigest(self) -> str:
        return self._digest.hexdigest()

    def _to_json(self, values: list[Any]) -> str:
        try:
            return json.dumps(values, default=_describe_object)
        except TypeError:  # a mapping has keys that JSON lacks, such as the coordinates of a board
            return _ContentHasher().hash(values)


class Version1Fingerprint(Fingerprint):
    """The hash that the first release computed, in which every Python object counts by its text."""

    is_repeatable = True
    """Whether another process would compute the same hash."""

    def _to_json(self, values: list[Any]) -> str:
        return json.dumps(values, default=self._text_of, skipkeys=True)

    def _text_of(self, value: Any) -> str:
        if _has_varying_text(value):
            self.is_repeatable = False
        return str(value)


def _has_varying_text(value: Any) -> bool:
    """Return whether an object's text differs from process to process: it shows an address, or a set's order."""
    if isinstance(value, bytes):
        return False
    text = str(value)
    if _ADDRESS.search(text):
        return True
    hasher = _ContentHasher()
    if "{" in text:
        hasher.hash(value)
    return hasher.has_seen_set


def _describe_object(value: Any) -> str:
    text = str(value)
    # The text of a large array has "...", and by Python's convention a text in angle brackets is only a summary.
    is_summary = not isinstance(value, bytes) and ("..." in text or text.startswith("<"))
    if is_summary or _has_varying_text(value):
        return _ContentHasher().hash(value)
    return text


class _ContentHasher:
    """A hash of what pickle would save of an object. Unlike pickle's bytes, it is the same in every process."""

    def __init__(self) -> None:
        # By id. The object is kept, so that its id is not given to another one.
        self._seen: dict[int, tuple[Any, str]] = {}
        self.has_seen_set = False

    def hash(self, value: Any) -> str:
        if value is None or isinstance(value, str | int | float | complex):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            parts = json.dumps([type(value).__name__, self._parts(value)])
            self._seen[id(value)] = (value, hashlib.sha256(parts.encode()).hexdigest())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[str]:
        if isinstance(value, Set):
            self.has_seen_set = True
            return sorted(self.hash(item) for item in value)
        if isinstance(value, Mapping):
            # A mapping that was built from a set has the set's order.
            items = sorted(((self.hash(key), item) for key, item in value.items()), key=lambda pair: pair[0])
            return [key + self.hash(item) for key, item in items]
        return [self.hash(part) for part in _contents(value)]


def _contents(value: Any) -> list[Any]:
    """Return the values that an object consists of."""
    if isinstance(value, list | tuple):
        return list(value)
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return [getattr(value, "__qualname__", value.__name__)]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]
    if hasattr(value, "tolist"):  # the pickle of a tensor has the address of its storage
        return [value.tolist()]
    if hasattr(value, "getpalette"):  # the pickle of a PIL image has the path of its file
        return [value.mode, value.size, value.getpalette(), value.tobytes()]

    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except TypeError:  # only cloudpickle can save it, and its type is all that is known
        return []
    if isinstance(reduced, str):
        return [reduced]
    # After the constructor, its arguments and the state come iterators over the items of a container.
    return [*reduced[:3], *(list(items) for items in reduced[3:5] if items is not None)]
