"""The pages of attention's keys and values: all of a sequence's, or those in a sliding window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.cache.pages import Demand, PageAllocator
from manylora.scheduler.plan import CacheChanges, Limits, Pool
from manylora.scheduler.segments import cut_span
from manylora.scheduler.sequence import Sequence

_SHORTEST_SPAN = 256
"""In a crowded window pool, a prompt goes on in spans this short before it waits or preempts."""


@dataclass
class _HeldPages:
    row: int
    first: int
    """The index in the page table at which `pages` begins."""
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class FullAttentionManager:
    """One pool, whose page table has the number `table`. Lengths and hits count pages."""

    def __init__(self, pool: Pool, table: int, changes: CacheChanges, limits: Limits) -> None:
        self._looks_ahead = limits.looks_ahead
        self.allocator = PageAllocator(pool.pages)
        self._pool = pool
        self._table = table
        self._changes = changes
        self._held: dict[Sequence, _HeldPages] = {}

    def keys(self, sequence: Sequence, start: int, stop: int) -> Iterator[bytes]:
        """Yield the keys in the prefix cache of a range of the sequence's pages."""
        hashes = sequence.page_hashes(start, stop)
        if not self._looks_ahead:
            return hashes
        following = sequence.tokens[(start + 1) * PAGE_TOKENS :: PAGE_TOKENS]
        return (key + token.to_bytes(4) for key, token in zip(hashes, following, strict=False))

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """Shorten a hit to where the pages that the token after `most` attends to are cached."""
        first = self._pool.first_page(most * PAGE_TOKENS)
        return first + len(self.allocator.match(self.keys(sequence, first, most)))

    def demand(self, sequence: Sequence, hit: int) -> Demand:
        """Return what the sequence needs in order to start after a hit."""
        start = hit * PAGE_TOKENS
        first = self._pool.first_page(start)
        cached = self.allocator.match(self.keys(sequence, first, hit))
        return Demand(cached, self._needed_end(sequence, start) - first)

    def start(self, sequence: Sequence, row: int, demand: Demand) -> None:
        """Give the sequence its pages. It has `num_scheduled` tokens from the prefix cache."""
        first = self._pool.first_page(sequence.num_scheduled)
        pages = self.allocator.acquire(*demand)
        self._held[sequence] = _HeldPages(row, first, pages)
        for index, page in enumerate(pages, first):
            self._changes.pages[self._table, row, index] = page

    def grow(self, sequence: Sequence) -> bool:
        """Allocate for the sequence's next span. Return False if the pool has too few pages."""
        return self.add_pages(sequence, self._needed_end(sequence, sequence.num_scheduled))

    def add_pages(self, sequence: Sequence, end: int) -> bool:
        """Fill the page table up to the index `end`. Return False if the pool runs out first."""
        held = self._held[sequence]
        for index in range(held.end, end):
            if not self.allocator.num_free:
                return False
            page = self.allocator.take()
            held.pages.append(page)
            self._changes.pages[self._table, held.row, index] = page
        return True

    def reach(self, sequence: Sequence) -> int:
        """Return how far the sequence may run."""
        return self._held[sequence].end

    def cache(self, sequence: Sequence, start: int, stop: int) -> None:
        """Offer a range of the sequence's full pages to the prefix cache."""
        held = self._held[sequence]
        start = max(start, held.first)
        for index, key in enumerate(self.keys(sequence, start, stop), start):
            self.allocator.cache(held.pages[index - held.first], key)

    def release(self, sequence: Sequence) -> None:
        self.allocator.release(self._held.pop(sequence).pages)

    def _needed_end(self, sequence: Sequence, start: int) -> int:
        """Return the index up to which a span from `start` needs the page table filled."""
        return math.ceil(sequence.num_tokens / PAGE_TOKENS)


class WindowManager(FullAttentionManager):
    """Takes back the pages behind the window, so it need not have room for a whole prompt."""

    def __init__(self, pool: Pool, table: int, changes: CacheChanges, limits: Limits) -> None:
        super().__init__(pool, table, changes, limits)
        beside_windows = [each.longest_span for each in limits.pools if each.slides]
        self._longest_span = min([limits.step_tokens, *beside_windows])

    def grow(self, sequence: Sequence) -> bool:
        held = self._held[sequence]
        settled = min(sequence.num_scheduled, len(sequence.tokens))  # drafts may be taken back
        num_behind = self._pool.first_page(settled) - held.first
        if num_behind:
            self.allocator.release(held.pages[:num_behind])
            del held.pages[:num_behind]
            held.first += num_behind
        return super().grow(sequence)

    def reach(self, sequence: Sequence) -> int:
        """Go beyond the shortest span, but leave half of the free pages to others."""
        stop = min(sequence.num_scheduled + self._longest_span, sequence.num_tokens)
        affordable_end = super().reach(sequence) + self.allocator.num_free // 2
        self.add_pages(sequence, min(math.ceil(stop / PAGE_TOKENS), affordable_end))
        return super().reach(sequence)

    def _needed_end(self, sequence: Sequence, start: int) -> int:
        if not self._pool.slides:
            return super()._needed_end(sequence, start)
        stop = min(sequence.num_tokens, start + min(self._longest_span, _SHORTEST_SPAN))
        return math.ceil(cut_span(sequence.segments, start, stop) / PAGE_TOKENS)
