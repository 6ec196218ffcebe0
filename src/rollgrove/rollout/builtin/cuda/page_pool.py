"""The bookkeeping of the paged KV cache: which pages are free, shared, or cached for a later request. No tensors."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda.inputs import PAGE_TOKENS

PADDING_PAGE = 0
"""Never allocated. The rows that pad a batch write their keys here."""


def page_hashes(tokens: Indices) -> list[bytes]:
    """A hash for each full page of `tokens`. It covers all tokens up to the page's end, as the page's keys do."""
    digest = hashlib.blake2b(digest_size=16)
    hashes = []
    for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        digest.update(tokens[stop - PAGE_TOKENS : stop].tobytes())
        hashes.append(digest.digest())
    return hashes


class PagePool:
    """Pages with reference counts, and a prefix cache over the full ones.

    A cached page that nobody uses counts as free. It keeps its contents until it is needed for something else.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * (size + 1)
        self._empty = list(range(size, PADDING_PAGE, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached. Call `share` to keep them."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of_hash:
                break
            pages.append(self._page_of_hash[page_hash])
        return pages

    def count_in_use(self, pages: Iterable[int]) -> int:
        return sum(self._references[page] > 0 for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._references[page] += 1

    def allocate(self, count: int) -> list[int]:
        """Take `count` free pages. Cached ones go last, the least recently used first."""
        pages = []
        for _ in range(count):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._evictable.popitem(last=False)
                del self._page_of_hash[self._hash_of_page.pop(page)]
            self._references[page] = 1
            pages.append(page)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # From the end, so that a sequence's later pages are evicted first. They are useless without the earlier ones.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_of_page:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def add_to_cache(self, hashes: Iterable[bytes], pages: Iterable[int]) -> None:
        """Offer a sequence's full pages to other requests. They must never be written again."""
        for page_hash, page in zip(hashes, pages, strict=False):
            if page_hash not in self._page_of_hash:
                self._page_of_hash[page_hash] = page
                self._hash_of_page[page] = page_hash

    def clear_cache(self) -> None:
        """Forget all prefixes. Pages that are in use stay with their sequences."""
        self._empty += self._evictable
        self._evictable.clear()
        self._page_of_hash.clear()
        self._hash_of_page.clear()
