"""Decides which adapters are in the device's arena. The runner carries out the transfers.

An adapter that is *held*, by a sequence, a pin or its own upload, stays in the arena. The others
are idle, and are evicted least recently used first. An adapter that an unfinished request names is
*wanted*, and keeps its copy on the host even if it has been dropped.
"""

from collections import Counter, OrderedDict
from collections.abc import KeysView

from manylora.errors import AdapterError, ErrorText, Name
from manylora.protocol import Adapter
from manylora.scheduler.arena_space import ArenaSpace, Extent
from manylora.scheduler.plan import ArenaUpload, Evict, Move, Transfer


class Residency:
    """The adapters in an arena of `capacity` bytes. Each takes its own size."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._held_bytes = 0
        self._space = ArenaSpace(capacity)
        self._extents: dict[str, Extent] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()

        self._pinned: dict[str, Adapter] = {}
        self._pinned_bytes = 0
        self._unplaced_pins: set[str] = set()
        """Pinned adapters that wait for room."""
        self._lapsed_pins: set[str] = set()
        """Pinned adapters whose upload failed. They hold again once another succeeds."""

        self._wanted: Counter[str] = Counter()
        self._dropped: set[str] = set()
        self._transfers: list[Transfer] = []

    def take_transfers(self) -> list[Transfer]:
        """Return what the runner must do, in order, before it launches the next plan."""
        transfers = self._transfers
        self._transfers = []
        return transfers

    def is_ready(self, digest: str) -> bool:
        """Return whether the adapter is in the arena, and its upload has ended."""
        return digest in self._extents and self._extents[digest].is_ready

    def placed_among(self, digests: KeysView[str | None]) -> set[str | None]:
        """Return those of the digests that have their place in the arena."""
        return digests & self._extents.keys()

    def has_all_wanted(self) -> bool:
        """Return whether every adapter that a request names has its place in the arena."""
        return self._wanted.keys() <= self._extents.keys()

    def is_held_by_pin(self, digest: str) -> bool:
        return (
            digest in self._pinned
            and digest not in self._unplaced_pins
            and digest not in self._lapsed_pins
        )

    def offset(self, digest: str) -> int:
        return self._extents[digest].offset

    def check_fits(self, adapter: Adapter) -> None:
        """Raise AdapterError if no amount of waiting would make room for the adapter."""
        is_too_large = adapter.nbytes > self.capacity - self._pinned_bytes
        if is_too_large and adapter.ref.digest not in self._pinned:
            raise AdapterError(
                ErrorText(
                    "Adapter ",
                    Name(adapter.ref.name),
                    f" needs {adapter.nbytes:,} bytes, but adapters have {self.capacity:,}, of "
                    f"which {self._pinned_bytes:,} are pinned. Raise --adapter-memory, or pin "
                    "fewer adapters.",
                )
            )

    def want(self, digest: str) -> None:
        """Note that a request names this adapter."""
        self._wanted[digest] += 1

    def unwant(self, digest: str) -> None:
        """Note that a request that named this adapter has finished."""
        self._wanted[digest] -= 1
        if not self._wanted[digest]:
            del self._wanted[digest]
            self._forget_if_dropped(digest)

    def hold(self, adapter: Adapter) -> bool:
        """Keep the adapter in the arena, uploading it if need be. Return False if it is full."""
        digest = adapter.ref.digest
        if digest not in self._extents and not self._place(adapter):
            return False
        extent = self._extents[digest]
        if not extent.num_holders:
            del self._idle[digest]
            self._held_bytes += extent.size
        extent.num_holders += 1
        return True

    def release(self, digest: str) -> None:
        """Undo one `hold`."""
        extent = self._extents[digest]
        extent.num_holders -= 1
        if not extent.num_holders:
            self._idle[digest] = None
            self._held_bytes -= extent.size
            self._forget_if_dropped(digest)

    def offer(self, adapter: Adapter) -> None:
        """Upload a newly loaded adapter, if that evicts nothing."""
        if adapter.ref.digest not in self._extents and self.used + adapter.nbytes <= self.capacity:
            self._place(adapter)

    def arrived(self, digest: str) -> None:
        """Note that an upload has ended, so that steps may use the adapter."""
        self._extents[digest].is_ready = True
        self._renew_pin(digest)
        self.release(digest)

    def failed(self, digest: str) -> None:
        """Note that an upload has failed. The sequences that held the adapter must have let go."""
        if self.is_held_by_pin(digest):
            self._lapsed_pins.add(digest)
            self.release(digest)
        self.release(digest)
        if digest in self._extents:
            self._evict(digest, forget=False)

    def pin(self, adapter: Adapter) -> None:
        """Keep the adapter in the arena from the next `place_pins` that finds it room."""
        digest = adapter.ref.digest
        if digest not in self._pinned:
            self.check_fits(adapter)
            self._pinned[digest] = adapter
            self._pinned_bytes += adapter.nbytes
            self._unplaced_pins.add(digest)
        self._renew_pin(digest)

    def unpin(self, digest: str) -> None:
        if self.is_held_by_pin(digest):
            self.release(digest)
        adapter = self._pinned.pop(digest, None)
        if adapter:
            self._pinned_bytes -= adapter.nbytes
            self._unplaced_pins.discard(digest)
            self._lapsed_pins.discard(digest)

    def place_pins(self) -> bool:
        """Hold the pinned adapters that wait for room, and return whether all now have it."""
        self._unplaced_pins = {
            digest for digest in self._unplaced_pins if not self.hold(self._pinned[digest])
        }
        return not self._unplaced_pins

    def drop(self, digest: str) -> None:
        """Free the adapter's memory, on the device and the host, once no request needs it."""
        self.unpin(digest)
        self._dropped.add(digest)
        self._forget_if_dropped(digest)

    def keep(self, digest: str) -> None:
        """Call off a drop that has not happened yet."""
        self._dropped.discard(digest)

    def _renew_pin(self, digest: str) -> None:
        if digest in self._lapsed_pins:
            self._lapsed_pins.remove(digest)
            self._unplaced_pins.add(digest)

    def _forget_if_dropped(self, digest: str) -> None:
        is_held = digest in self._extents and digest not in self._idle
        if digest in self._dropped and digest not in self._wanted and not is_held:
            self._dropped.remove(digest)
            self._evict(digest, forget=True)

    def _evict(self, digest: str, forget: bool) -> None:
        extent = self._extents.pop(digest, None)
        if extent:
            del self._idle[digest]
            self._space.remove(extent)
            self.used -= extent.size
        self._transfers.append(Evict(digest, forget))

    def _place(self, adapter: Adapter) -> bool:
        """Make room for the adapter and order its upload. Return False if there is none now."""
        size = adapter.nbytes
        if self._held_bytes + size > self.capacity:
            return False
        while self.used + size > self.capacity:
            least_recently_used = next(iter(self._idle))
            self._evict(least_recently_used, forget=False)
        gap = self._space.open_gap(size)
        if gap is None:
            return False
        offset, moved = gap
        for extent in moved:
            self._transfers.append(Move(extent.digest, extent.offset))

        extent = Extent(adapter.ref.digest, offset, size)
        self._extents[extent.digest] = extent
        self._space.insert(extent)
        self.used += size
        self._held_bytes += size
        self._transfers.append(ArenaUpload(adapter, offset))
        return True
