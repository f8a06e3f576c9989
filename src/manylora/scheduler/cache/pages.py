from collections import OrderedDict
from collections.abc import Iterable


class Pages:
    """One pool's pages. One that nobody holds keeps its content, under its hash, until it is
    needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        # Pages are first used in order, so on a CPU the cache takes memory as it fills.
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def find(self, key: bytes) -> int | None:
        return self._by_hash.get(key)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for key in hashes:
            if (page := self._by_hash.get(key)) is None:
                break
            pages.append(page)
        return pages

    def has_room(self, cached: list[int], total: int) -> bool:
        return total - sum(page in self._holders for page in cached) <= self.free

    def acquire(self, cached: list[int], total: int) -> list[int]:
        """Hold the cached pages and enough new ones to make `total`."""
        for page in cached:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return cached + [self.take() for _ in range(total - len(cached))]

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.count:
            page, self._touched = self._touched, self._touched + 1
        else:
            page = self._idle.popitem(last=False)[0]
            del self._by_hash[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_hash and page not in self._hash_of:
            self._by_hash[key], self._hash_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix outlives its continuations
            if holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            elif page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def forget(self, hashes: Iterable[bytes] | None = None) -> None:
        """Take the pages with these hashes, or all, out of the prefix cache."""
        for key in list(self._by_hash) if hashes is None else hashes:
            if (page := self._by_hash.pop(key, None)) is None:
                continue
            del self._hash_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
