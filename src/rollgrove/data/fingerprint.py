"""The data fingerprint: a hash of the rows and their tokens, by which a resumed run recognizes its data.

It is stored in run.json, and is part of `eval/test_id` and of the name of a SLURM job's folder. So the hash of plain
data must never change.
"""

import hashlib
import inspect
import itertools
import json
import re
from array import array
from collections import deque
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from rollgrove.types import Demonstration, Row
from rollgrove.utils.images import ImageFile

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}")
_PICKLE_PROTOCOL = 4
_SCALAR_TYPES = (type(None), str, bytes, bytearray, int, float, complex, np.number)


class Fingerprint:
    """A running hash of prompts. A Python object counts by its text if that identifies it, and else by its content."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, row_index: int, tokens: list[int], answer: Any, row: Row) -> None:
        self._digest.update(array("i", tokens).tobytes() + self._to_json([row_index, answer, dict(row)]).encode())

    def add_demonstrations(self, demonstrations: Sequence[Demonstration]) -> None:
        for demonstration in demonstrations:
            tokens = array("i", [len(demonstration.tokens), *demonstration.tokens])
            self._digest.update(tokens.tobytes() + bytes(demonstration.loss_mask))

    def add_images(self, files: Sequence[ImageFile]) -> None:
        self._digest.update("".join(file.digest for file in files).encode())

    def hexdigest(self) -> str:
        return self._digest.hexdigest()

    def _to_json(self, values: list[Any]) -> str:
        try:
            return json.dumps(values, default=_describe_object)
        except TypeError:  # a mapping has keys that JSON lacks, such as the coordinates of a board
            return _hash_content(values)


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
    if _ADDRESS.search(text) or str(id(value)) in text:
        return True
    return "{" in text and any(isinstance(node.value, Set) for node in _walk(value))


def _describe_object(value: Any) -> str:
    text = str(value)
    # The text of a large array has "...", and by Python's convention a text in angle brackets is only a summary.
    is_summary = not isinstance(value, bytes) and ("..." in text or text.startswith("<"))
    if is_summary or _has_varying_text(value):
        return _hash_content(value)
    return text


class _Node(NamedTuple):
    """An object inside a value, with the objects that it refers to."""

    value: Any
    depth: int
    """The least number of references that lead to it."""
    entries: list[tuple[Any, ...]]
    """A key and an item for each entry of a mapping, and otherwise one part each."""


def _walk(value: Any) -> list[_Node]:
    """Return the objects in `value`, breadth first. Recursion would fail on a long chain, as of the rooms of a maze."""
    nodes = []
    queue = deque([(value, 0)])
    seen = {id(value)}
    while queue:
        item, depth = queue.popleft()
        entries = list(item.items()) if isinstance(item, Mapping) else [(part,) for part in _contents(item)]
        nodes.append(_Node(item, depth, entries))
        for part in itertools.chain.from_iterable(entries):
            if not isinstance(part, _SCALAR_TYPES) and id(part) not in seen:
                seen.add(id(part))
                queue.append((part, depth + 1))
    return nodes


def _hash_content(value: Any) -> str:
    """Return a hash of what pickle would save of an object. Unlike pickle's bytes, it is the same in every process."""
    deepest_first = _walk(value)[::-1]
    hashes: dict[int, str] = {}
    # A reference to an object that is not deeper, as in a cycle, finds that object's hash only in the second pass.
    for _ in range(2):
        for _, level in itertools.groupby(deepest_first, key=lambda node: node.depth):
            hashes |= {id(node.value): _hash_node(node, hashes) for node in level}
    return hashes[id(value)]


def _hash_node(node: _Node, hashes: Mapping[int, str]) -> str:
    def describe(part: Any) -> str:
        if isinstance(part, bytes | bytearray):
            return hashlib.sha256(part).hexdigest()
        return repr(part) if isinstance(part, _SCALAR_TYPES) else hashes.get(id(part), "")

    entries = [[describe(part) for part in entry] for entry in node.entries]
    if isinstance(node.value, Set | Mapping):  # a mapping that was built from a set has the set's order
        entries.sort()
    return hashlib.sha256(json.dumps([type(node.value).__name__, entries]).encode()).hexdigest()


def _contents(value: Any) -> list[Any]:
    """Return the values that an object consists of."""
    if isinstance(value, list | tuple | Set):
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
