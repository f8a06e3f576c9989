"""The allocator of one pool's pages, which is also that pool's prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class Demand(NamedTuple):
    """What a sequence needs from one pool in order to start."""

    cached: list[int]
    total: int


class PageAllocator:
    """Counts the references to each page.

    A page that nobody holds keeps its content, under its hash, until the room is needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._ref_counts: dict[int, int] = {}
        self._blank: list[int] = []
        """Pages that have been used, and now hold nothing of worth."""
        self._num_touched = 0
        """Pages are first used in order, so on a CPU the cache takes memory only as it fills."""
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Cached pages that nobody holds, the least recently used first."""
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.count - len(self._ref_counts)

    def is_cached(self, key: bytes) -> bool:
        return key in self._page_by_hash

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the pages with these hashes, as far as the first that is not cached."""
        pages = []
        for key in hashes:
            page = self._page_by_hash.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def num_needed(self, cached: list[int], total: int) -> int:
        """Return how many free pages `acquire` would use up."""
        return total - sum(page in self._ref_counts for page in cached)

    def acquire(self, cached: list[int], total: int) -> list[int]:
        """Hold the cached pages, and enough new ones to make `total`."""
        for page in cached:
            self._evictable.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return cached + [self.take() for _ in range(total - len(cached))]

    def take(self) -> int:
        """Hold one new page. A cached page is evicted only if no other is free."""
        if self._blank:
            page = self._blank.pop()
        elif self._num_touched < self.count:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def cache(self, page: int, key: bytes) -> None:
        """Put a full page in the prefix cache, unless its content is there already."""
        if key not in self._page_by_hash and page not in self._hash_by_page:
            self._page_by_hash[key] = page
            self._hash_by_page[page] = key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            ref_count = self._ref_counts.pop(page) - 1
            if ref_count:
                self._ref_counts[page] = ref_count
            elif page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def forget(self, hashes: Iterable[bytes] | None = None) -> None:
        """Take the pages with these hashes, or all pages, out of the prefix cache."""
        if hashes is None:
            hashes = list(self._page_by_hash)
        for key in hashes:
            page = self._page_by_hash.pop(key, None)
            if page is None:
                continue
            del self._hash_by_page[page]
            if page in self._evictable:
                del self._evictable[page]
                self._blank.append(page)
