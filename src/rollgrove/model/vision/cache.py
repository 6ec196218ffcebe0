"""A cache of work on images, which drops the least recently used entries when it is over its size in bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor


class ImageCache:
    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """Return the value under `key`, or None."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: object, tensors: Iterable[object]) -> None:
        """Add a value that is not in the cache. Its size is that of `tensors`, in which other objects count nothing."""
        num_bytes = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
        self._entries[key] = (value, num_bytes)
        self.num_bytes += num_bytes
        while self.num_bytes > self._max_bytes:
            _, (_, freed_bytes) = self._entries.popitem(last=False)
            self.num_bytes -= freed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process has a cache of its own, which starts empty."""
        return type(self), (self._max_bytes,)
