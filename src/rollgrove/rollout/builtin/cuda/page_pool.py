"""The allocator of the paged KV cache, with prefix caching. It is like vLLM's block pool, and uses no tensors."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from rollgrove.model.attention.prefix_tree import Indices
from rollgrove.model.cuda.inputs import PAGE_TOKENS

PADDING_PAGE = 0
"""The page to which the padding rows of a batch write their KV. It is never allocated."""


def page_hashes(tokens: Indices) -> list[bytes]:
    """Return a hash for each full page of the token ids in `tokens`.

    A hash covers all tokens from the start of the sequence to the end of the page, since the page's KV depends on them.
    """
    digest = hashlib.blake2b(digest_size=16)
    hashes = []
    for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        digest.update(tokens[stop - PAGE_TOKENS : stop].tobytes())
        hashes.append(digest.digest())
    return hashes


class PagePool:
    """Reference-counted pages with the ids 1 to `size`, and a prefix cache of the full ones.

    A cached page that no sequence uses counts as free. It keeps its contents until it is allocated again.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * (size + 1)
        # The free pages that are not in the prefix cache.
        self._empty = list(range(size, PADDING_PAGE, -1))
        # The free pages that are in the prefix cache, as an ordered set with the least recently used page first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest cached prefix. They can be evicted until `share` is called on them."""
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of_hash:
                break
            pages.append(self._page_of_hash[page_hash])
        return pages

    def count_in_use(self, pages: Iterable[int]) -> int:
        """Return how many of `pages` are used by at least one sequence."""
        return sum(self._ref_counts[page] > 0 for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Add a reference to each of these cached pages, which protects them from eviction."""
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1

    def allocate(self, count: int) -> list[int]:
        """Return `count` free pages. Use the empty ones first, and then evict the least recently used."""
        pages = []
        for _ in range(count):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._evictable.popitem(last=False)
                page_hash = self._hash_of_page.pop(page)
                del self._page_of_hash[page_hash]
            self._ref_counts[page] = 1
            pages.append(page)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Remove a reference from each page of a sequence. A page without references becomes free."""
        # In reverse, so that the later pages are evicted first. They are useless without the earlier ones.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._hash_of_page:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def add_to_cache(self, hashes: Iterable[bytes], pages: Iterable[int]) -> None:
        """Add a sequence's full pages to the prefix cache. They must never be written again."""
        for page_hash, page in zip(hashes, pages, strict=False):
            if page_hash not in self._page_of_hash:
                self._page_of_hash[page_hash] = page
                self._hash_of_page[page] = page_hash

    def clear_cache(self) -> None:
        """Empty the prefix cache. Pages that are in use stay with their sequences."""
        self._empty += self._evictable
        self._evictable.clear()
        self._page_of_hash.clear()
        self._hash_of_page.clear()
