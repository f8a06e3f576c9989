"""Which adapters are in the device's arena, and where. Each takes its own size."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from manylora.errors import AdapterError
from manylora.protocol import Adapter
from manylora.scheduler.plan import Evict, Move, Transfer, Upload

_OFFSET = attrgetter("offset")
_NEIGHBOURS = 32
"""How far from the largest gap the search for adapters to slide together begins."""


@dataclass
class _Extent:
    digest: str
    offset: int
    size: int
    holders: int = 1  # the upload itself holds it
    ready: bool = False


class Residency:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._held = 0
        self._extents: dict[str, _Extent] = {}
        self._by_offset: list[_Extent] = []
        self._gaps = [(capacity, 0)] if capacity else []  # sizes and offsets, in order
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._pinned: dict[str, Adapter] = {}
        self._unplaced_pins: set[str] = set()
        # Their upload failed; they hold again once another succeeds.
        self._lapsed_pins: set[str] = set()
        self._pinned_bytes = 0
        self._wanted: Counter[str] = Counter()
        self._dropped: set[str] = set()
        self._transfers: list[Transfer] = []

    def take_transfers(self) -> list[Transfer]:
        """What the runner must do, in order, before it launches the next plan."""
        transfers, self._transfers = self._transfers, []
        return transfers

    def is_ready(self, digest: str) -> bool:
        return digest in self._extents and self._extents[digest].ready

    def is_held_by_pin(self, digest: str) -> bool:
        return (
            digest in self._pinned
            and digest not in self._unplaced_pins
            and digest not in self._lapsed_pins
        )

    def offset(self, digest: str) -> int:
        return self._extents[digest].offset

    def check_fits(self, adapter: Adapter) -> None:
        """Raise if no amount of waiting would make room."""
        if (
            adapter.nbytes > self.capacity - self._pinned_bytes
            and adapter.ref.digest not in self._pinned
        ):
            raise AdapterError(
                f"Adapter {adapter.ref.name!r} needs {adapter.nbytes:,} bytes, but adapters have "
                f"{self.capacity:,}, of which {self._pinned_bytes:,} are pinned. Raise "
                "--adapter-memory, or pin fewer adapters."
            )

    def want(self, digest: str) -> None:
        """A request names this adapter: keep its host copy even if it is dropped."""
        self._wanted[digest] += 1

    def unwant(self, digest: str) -> None:
        self._wanted[digest] -= 1
        if not self._wanted[digest]:
            del self._wanted[digest]
            self._settle(digest)

    def hold(self, adapter: Adapter) -> bool:
        """Keep the adapter in the arena, bringing it there if needed.

        False if there is no room just now.
        """
        if (digest := adapter.ref.digest) not in self._extents and not self._place(adapter):
            return False
        extent = self._extents[digest]
        if not extent.holders:
            del self._idle[digest]
            self._held += extent.size
        extent.holders += 1
        return True

    def release(self, digest: str) -> None:
        extent = self._extents[digest]
        extent.holders -= 1
        if not extent.holders:
            self._idle[digest] = None
            self._held -= extent.size
            self._settle(digest)

    def offer(self, adapter: Adapter) -> None:
        """Bring a newly loaded adapter in if that evicts nothing."""
        if adapter.ref.digest not in self._extents and self.used + adapter.nbytes <= self.capacity:
            self._place(adapter)

    def arrived(self, digest: str) -> None:
        self._extents[digest].ready = True
        self._renew_pin(digest)
        self.release(digest)

    def failed(self, digest: str) -> None:
        """The upload failed, and the requests that held the adapter have let go."""
        if self.is_held_by_pin(digest):
            self._lapsed_pins.add(digest)
            self.release(digest)
        self.release(digest)
        if digest in self._extents:
            self._evict(digest, forget=False)

    def pin(self, adapter: Adapter) -> None:
        if (digest := adapter.ref.digest) not in self._pinned:
            self.check_fits(adapter)
            self._pinned[digest] = adapter
            self._pinned_bytes += adapter.nbytes
            self._unplaced_pins.add(digest)
        self._renew_pin(digest)

    def _renew_pin(self, digest: str) -> None:
        if digest in self._lapsed_pins:
            self._lapsed_pins.remove(digest)
            self._unplaced_pins.add(digest)

    def unpin(self, digest: str) -> None:
        if self.is_held_by_pin(digest):
            self.release(digest)
        if adapter := self._pinned.pop(digest, None):
            self._pinned_bytes -= adapter.nbytes
            self._unplaced_pins.discard(digest)
            self._lapsed_pins.discard(digest)

    def place_pins(self) -> bool:
        """Whether every pinned adapter has its place."""
        self._unplaced_pins = {
            digest for digest in self._unplaced_pins if not self.hold(self._pinned[digest])
        }
        return not self._unplaced_pins

    def drop(self, digest: str) -> None:
        self.unpin(digest)
        self._dropped.add(digest)
        self._settle(digest)

    def keep(self, digest: str) -> None:
        """Call off a drop that has not happened yet."""
        self._dropped.discard(digest)

    def _settle(self, digest: str) -> None:
        unheld = digest not in self._extents or digest in self._idle
        if digest in self._dropped and digest not in self._wanted and unheld:
            self._dropped.remove(digest)
            self._evict(digest, forget=True)

    def _evict(self, digest: str, forget: bool) -> None:
        if extent := self._extents.pop(digest, None):
            del self._idle[digest]
            index = self._index(extent.offset)
            self._unlist_gaps(index, index + 1)
            del self._by_offset[index]
            self._list_gaps(index, index)
            self.used -= extent.size
        self._transfers.append(Evict(digest, forget))

    def _place(self, adapter: Adapter) -> bool:
        size = adapter.nbytes
        if self._held + size > self.capacity:
            return False
        while self.used + size > self.capacity:
            self._evict(next(iter(self._idle)), forget=False)
        if (offset := self._open_gap(size)) is None:
            return False
        self._extents[adapter.ref.digest] = extent = _Extent(adapter.ref.digest, offset, size)
        self._unlist_gaps(index := self._index(offset), index)
        self._by_offset.insert(index, extent)
        self._list_gaps(index, index + 1)
        self.used += size
        self._held += size
        self._transfers.append(Upload(adapter, offset))
        return True

    def _index(self, offset: int) -> int:
        return bisect_left(self._by_offset, offset, key=_OFFSET)

    def _gap(self, index: int) -> tuple[int, int]:
        """The size and offset of the free space before the extent at this index, or after the last."""
        extents = self._by_offset
        start = extents[index - 1].offset + extents[index - 1].size if index else 0
        return (extents[index].offset if index < len(extents) else self.capacity) - start, start

    def _list_gaps(self, first: int, last: int) -> None:
        for gap in map(self._gap, range(first, last + 1)):
            if gap[0]:
                insort(self._gaps, gap)

    def _unlist_gaps(self, first: int, last: int) -> None:
        for gap in map(self._gap, range(first, last + 1)):
            if gap[0]:
                del self._gaps[bisect_left(self._gaps, gap)]

    def _open_gap(self, size: int) -> int | None:
        """The smallest gap that fits, or else gaps joined by sliding adapters down.

        None while uploads are between.
        """
        if (fitting := bisect_left(self._gaps, (size, 0))) < len(self._gaps):
            return self._gaps[fitting][1]
        middle, window, count = self._index(self._gaps[-1][1]), _NEIGHBOURS, len(self._by_offset)
        while (
            run := self._cheapest_run(size, max(middle - window, 0), min(middle + window, count))
        ) is None:
            if window >= count:
                return None
            window *= 4
        first, last = run
        offset = self._gap(first)[1]
        self._unlist_gaps(first, last)
        for extent in self._by_offset[first:last]:
            extent.offset = offset
            self._transfers.append(Move(extent.digest, offset))
            offset += extent.size
        self._list_gaps(first, last)
        return offset

    def _cheapest_run(self, size: int, start: int, stop: int) -> tuple[int, int] | None:
        """The first and last of neighbouring gaps that add up to `size` with the fewest bytes
        between them.
        """
        extents = self._by_offset
        best: tuple[int, int, int] | None = None
        first, free, moved = start, 0, 0
        for last in range(start, stop + 1):
            if last > start and extents[last - 1].ready:
                moved += extents[last - 1].size
            else:
                first, free, moved = last, 0, 0
            free += self._gap(last)[0]
            while free >= size:
                best = min(best or (moved, first, last), (moved, first, last))
                free -= self._gap(first)[0]
                moved -= extents[first].size
                first += 1
        return best and best[1:]
