"""Where in the arena each adapter lies. Adapters slide together, so no gap is ever wasted."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter

_BY_OFFSET = attrgetter("offset")
_FIRST_SEARCH_RADIUS = 32
"""The search for adapters to slide begins among this many on each side of the largest gap."""


@dataclass
class Extent:
    """The bytes of the arena that one adapter takes."""

    digest: str
    offset: int
    size: int
    num_holders: int = 1  # the upload itself holds it
    is_ready: bool = False
    """Whether its upload has ended. Until then it cannot be moved."""


class ArenaSpace:
    """The extents of an arena and the gaps between them.

    Gap `i` is the free space before extent `i`. The last gap follows the last extent.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._extents: list[Extent] = []  # sorted by offset
        self._gaps: list[tuple[int, int]] = []  # sizes and offsets, sorted, without empty gaps
        self._list_gaps(0, 0)

    def insert(self, extent: Extent) -> None:
        index = self._index_at(extent.offset)
        self._unlist_gaps(index, index)
        self._extents.insert(index, extent)
        self._list_gaps(index, index + 1)

    def remove(self, extent: Extent) -> None:
        index = self._index_at(extent.offset)
        self._unlist_gaps(index, index + 1)
        del self._extents[index]
        self._list_gaps(index, index)

    def open_gap(self, size: int) -> tuple[int, list[Extent]] | None:
        """Return the offset of a gap of `size` bytes, and the extents that slid down to open it.

        That many bytes must be free. The smallest gap that fits is taken, if there is one.
        Returns None while uploads under way keep the gaps apart.
        """
        best_fit = bisect_left(self._gaps, (size, 0))
        if best_fit < len(self._gaps):
            _, offset = self._gaps[best_fit]
            return offset, []
        run = self._find_gaps_to_join(size)
        if run is None:
            return None
        first, last = run
        _, offset = self._gap(first)
        moved = self._extents[first:last]
        self._unlist_gaps(first, last)
        for extent in moved:
            extent.offset = offset
            offset += extent.size
        self._list_gaps(first, last)
        return offset, moved

    def _find_gaps_to_join(self, size: int) -> tuple[int, int] | None:
        """Search ever further around the largest gap, so that the work seldom grows with all."""
        _, largest_gap_offset = self._gaps[-1]
        middle = self._index_at(largest_gap_offset)
        count = len(self._extents)
        radius = _FIRST_SEARCH_RADIUS
        while True:
            run = self._cheapest_run(size, max(middle - radius, 0), min(middle + radius, count))
            if run is not None or radius >= count:
                return run
            radius *= 4

    def _cheapest_run(self, size: int, start: int, stop: int) -> tuple[int, int] | None:
        """Return the first and last of the gaps that add up to `size` with the least to move."""
        runs = []
        first = start
        free_bytes = 0
        moved_bytes = 0
        for last in range(start, stop + 1):
            if last > start and self._extents[last - 1].is_ready:
                moved_bytes += self._extents[last - 1].size
            else:  # a run cannot reach across an upload
                first = last
                free_bytes = 0
                moved_bytes = 0
            free_bytes += self._gap(last)[0]
            while free_bytes >= size:
                runs.append((moved_bytes, first, last))
                free_bytes -= self._gap(first)[0]
                moved_bytes -= self._extents[first].size
                first += 1
        if not runs:
            return None
        _, first, last = min(runs)
        return first, last

    def _index_at(self, offset: int) -> int:
        return bisect_left(self._extents, offset, key=_BY_OFFSET)

    def _gap(self, index: int) -> tuple[int, int]:
        """Return the size and offset of a gap, which may be empty."""
        start = 0
        if index > 0:
            before = self._extents[index - 1]
            start = before.offset + before.size
        stop = self._capacity
        if index < len(self._extents):
            stop = self._extents[index].offset
        return stop - start, start

    def _list_gaps(self, first: int, last: int) -> None:
        for index in range(first, last + 1):
            size, offset = self._gap(index)
            if size:
                insort(self._gaps, (size, offset))

    def _unlist_gaps(self, first: int, last: int) -> None:
        for index in range(first, last + 1):
            size, offset = self._gap(index)
            if size:
                del self._gaps[bisect_left(self._gaps, (size, offset))]
