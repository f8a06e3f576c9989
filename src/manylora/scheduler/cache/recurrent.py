"""Recurrent state. A page is a whole state, so a prefix is reused only where it has a snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.cache.pages import Demand, PageAllocator
from manylora.scheduler.plan import CacheChanges, Pool, Replay
from manylora.scheduler.sequence import Sequence

_SNAPSHOT_PAGES = 4
"""A snapshot must save at least this many pages. Those of an answer are this far apart."""
_TEMPLATE_TAIL = 8
"""Chat templates often write a prompt's last tokens differently once the answer is history."""


@dataclass
class _HeldState:
    row: int
    page: int
    backups: list[int] = field(default_factory=list)
    """For each span with drafts in flight, a page with the state from before it."""
    promised_snapshots: list[int] = field(default_factory=list)
    """The lengths at which the sequence has promised to take a snapshot."""
    answer_snapshot: bytes | None = None
    """The hash of the latest snapshot that it took while generating."""


class RecurrentManager:
    """The pool whose page table has the number `table`. Lengths and hits count pages of tokens."""

    def __init__(self, pool: Pool, table: int, changes: CacheChanges, snapshots: bool) -> None:
        self.allocator = PageAllocator(pool.pages)
        self._table = table
        self._changes = changes
        self._takes_snapshots = snapshots
        self._held: dict[Sequence, _HeldState] = {}
        self._promised_hashes: set[bytes] = set()

    def keys(self, sequence: Sequence, start: int, stop: int) -> Iterator[bytes]:
        return sequence.page_hashes(start, stop)

    def longest_hit(self, sequence: Sequence, most: int) -> int:
        """Shorten a hit to where the state has a snapshot."""
        hit = most
        while hit and not self.allocator.is_cached(sequence.page_hash(hit - 1)):
            hit -= 1
        return hit

    def is_promised(self, sequence: Sequence, start: int, stop: int) -> bool:
        """Return whether a running sequence will take a snapshot in this range of the pages."""
        promised = self._promised_hashes
        return bool(promised) and not promised.isdisjoint(sequence.page_hashes(start, stop))

    def demand(self, sequence: Sequence, hit: int) -> Demand:
        snapshots = self.allocator.match([sequence.page_hash(hit - 1)]) if hit else []
        return Demand(snapshots, len(snapshots) + 1)

    def start(self, sequence: Sequence, row: int, demand: Demand) -> None:
        """Give the sequence a page, with a copy of the snapshot that it starts from."""
        *snapshots, page = self.allocator.acquire(*demand)
        self._held[sequence] = _HeldState(row, page)
        self._changes.pages[self._table, row, 0] = page
        for snapshot in snapshots:
            self._changes.copies.append((snapshot, page))
        self.allocator.release(snapshots)

    def promise_snapshots(self, sequence: Sequence, num_known: int) -> None:
        """Plan snapshots where this prompt leaves a known one, and near its end."""
        if not self._takes_snapshots:
            return
        near_end = (sequence.num_prompt_tokens - _TEMPLATE_TAIL) // PAGE_TOKENS
        if sequence.adapter_from:  # other aLoRAs share only what comes before
            near_end = min(near_end, sequence.adapter_from // PAGE_TOKENS)
        previous = sequence.num_cached_pages
        for length in (min(num_known, near_end), near_end):
            if length - previous < _SNAPSHOT_PAGES:
                continue
            key = sequence.page_hash(length - 1)
            if key not in self._promised_hashes:
                self._promised_hashes.add(key)
                self._held[sequence].promised_snapshots.append(length)
                previous = length

    def grow(self, sequence: Sequence) -> bool:
        if self._takes_snapshots and sequence.num_scheduled % PAGE_TOKENS == 0:
            self._snapshot_if_due(sequence, sequence.num_scheduled // PAGE_TOKENS)
        return True

    def reach(self, sequence: Sequence) -> int:
        """Return how far the sequence may run: to its next snapshot."""
        return min(self._held[sequence].promised_snapshots, default=sequence.max_length)

    def most_drafts(self, sequence: Sequence) -> int:
        """Drafts need a free page, and end before a snapshot, whose hash covers them."""
        if not self.allocator.num_free:
            return 0
        if not self._takes_snapshots:
            return sequence.max_length
        return -sequence.num_tokens % (_SNAPSHOT_PAGES * PAGE_TOKENS) - 1

    def back_up(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        backup = self.allocator.take()
        held.backups.append(backup)
        self._changes.copies.append((held.page, backup))

    def drop_backup(self, sequence: Sequence) -> None:
        self.allocator.release([self._held[sequence].backups.pop(0)])

    def roll_back(self, sequence: Sequence, replay: Replay) -> None:
        """Make the earliest backup the state."""
        held = self._held[sequence]
        earliest, *later = held.backups
        self.allocator.release([held.page, *later])
        held.page = earliest
        held.backups = []
        self._changes.pages[self._table, held.row, 0] = held.page
        self._changes.replays.append(replay)

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        replays = self._changes.replays
        replays[:] = [replay for replay in replays if replay.row != held.row]
        self.allocator.release([held.page, *held.backups])
        for length in held.promised_snapshots:
            self._promised_hashes.discard(sequence.page_hash(length - 1))

    def _snapshot_if_due(self, sequence: Sequence, length: int) -> None:
        """Copy the state, if a snapshot is due here. Of an answer, only the latest is kept."""
        held = self._held[sequence]
        is_generating = sequence.num_scheduled > sequence.num_prompt_tokens
        is_for_answer = is_generating and length % _SNAPSHOT_PAGES == 0
        if not is_for_answer and length not in held.promised_snapshots:
            return
        key = sequence.page_hash(length - 1)
        if not is_for_answer:
            held.promised_snapshots.remove(length)
            self._promised_hashes.discard(key)
        if self.allocator.is_cached(key):
            return
        if is_for_answer:
            if held.answer_snapshot:
                self.allocator.forget([held.answer_snapshot])
            held.answer_snapshot = key
        if self.allocator.num_free:
            snapshot = self.allocator.take()
            self._changes.copies.append((held.page, snapshot))
            self.allocator.cache(snapshot, key)
            self.allocator.release([snapshot])
