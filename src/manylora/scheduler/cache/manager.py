"""What sequences keep between steps: pages of keys and values, recurrent state, and the prefix
cache over both.

Each group of like layers has a pool of pages and a page table. A windowed pool takes back the pages
behind its window. In the recurrent pool a page is a whole state, so a prefix can be reused only
where a snapshot of one was taken.
"""

import enum
import math
from dataclasses import dataclass, field

from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.cache.pages import Pages
from manylora.scheduler.plan import CacheChanges, Limits, Pool
from manylora.scheduler.sequence import Sequence

_SNAPSHOT_PAGES = 4
"""The least that a snapshot must save, and the distance between those of an answer."""
_SHORTEST_SPAN = 256
"""In a crowded window pool, a prompt goes on in spans this short before it waits or preempts."""
_TEMPLATE_TAIL = 8
"""Chat templates often write a prompt's last tokens differently once the answer is history."""


class Admission(enum.Enum):
    ADMITTED = enum.auto()
    FULL = enum.auto()
    LATER = enum.auto()
    """A running sequence is about to compute a prefix, or take a snapshot, that this one can start
    from.
    """


@dataclass
class _Lease:
    """What a running sequence holds."""

    row: int
    pages: list[list[int]]
    """For each pool of keys and values, from its index in `firsts` on."""
    firsts: list[int]
    state: int = -1
    snapshots: list[int] = field(default_factory=list)
    """The lengths, in pages, at which it has promised to take one."""
    answer_snapshot: bytes | None = None


class Cache:
    def __init__(self, limits: Limits) -> None:
        self._pools = [pool for pool in limits.pools if not pool.recurrent]
        self._pages = [Pages(pool.pages) for pool in self._pools]
        self._states = next((Pages(pool.pages) for pool in limits.pools if pool.recurrent), None)
        self._all = [*self._pages, *filter(None, [self._states])]
        self._chunk = min(
            [limits.step_tokens, *(pool.longest_span for pool in self._pools if pool.slides)]
        )
        self._windowed = any(pool.window is not None for pool in self._pools)
        self.reuses_prefixes = limits.prefix_caching and limits.generates
        self._leases: dict[Sequence, _Lease] = {}
        self._promised: set[bytes] = set()
        self._changes = CacheChanges({}, [])

    @property
    def usage(self) -> float:
        return max((1 - pages.free / pages.count for pages in self._all), default=0.0)

    def take_changes(self) -> CacheChanges:
        changes, self._changes = self._changes, CacheChanges({}, [])
        return changes

    def admit(self, sequence: Sequence, row: int) -> Admission:
        """Start the sequence from its longest cached prefix, with pages for its first span."""
        if not self._all:  # pooling keeps nothing
            sequence.covered = sequence.length
            return Admission.ADMITTED
        # The last token is always computed, for its logits; so is every token whose logprob is
        # still owed.
        reusable = (
            (sequence.length - 1) // PAGE_TOKENS
            if self.reuses_prefixes and not sequence.unscored
            else 0
        )
        fork = hit = self._longest_hit(sequence, reusable)
        while self._states and hit and self._states.find(sequence.page_hash(hit - 1)) is None:
            hit = self._longest_hit(sequence, hit - 1) if self._windowed else hit - 1
        if self._promised and not self._promised.isdisjoint(
            map(sequence.page_hash, range(hit, fork))
        ):
            return Admission.LATER
        if fork < min(reusable, sequence.adapter_from // PAGE_TOKENS) and self._is_on_its_way(
            sequence, fork
        ):
            return Admission.LATER

        start = hit * PAGE_TOKENS
        firsts = [pool.first_page(start) for pool in self._pools]
        wanted = [
            (
                pages,
                pages.match(map(sequence.page_hash, range(first, hit))),
                self._end(pool, sequence, start) - first,
            )
            for pool, pages, first in zip(self._pools, self._pages, firsts, strict=True)
        ]
        if self._states:
            snapshot = self._states.match([sequence.page_hash(hit - 1)]) if hit else []
            wanted.append((self._states, snapshot, len(snapshot) + 1))
        if not all(pages.has_room(cached, total) for pages, cached, total in wanted):
            return Admission.FULL

        held = [pages.acquire(cached, total) for pages, cached, total in wanted]
        lease = self._leases[sequence] = _Lease(row, held[: len(firsts)], firsts)
        for table, (pages, first) in enumerate(zip(lease.pages, firsts, strict=True)):
            self._changes.pages.update(
                ((table, row, index), page) for index, page in enumerate(pages, first)
            )
        sequence.launched, sequence.published = start, hit
        if self._states:
            self._start_state(sequence, lease, held[-1], fork)
        self._cover(sequence, lease)
        return Admission.ADMITTED

    def grow(self, sequence: Sequence) -> bool:
        """Move `sequence.covered` on for its next span. False if a pool has too few pages."""
        lease = self._leases[sequence]
        self.publish(sequence, sequence.launched)
        if self._states and self.reuses_prefixes and not sequence.launched % PAGE_TOKENS:
            self._snapshot(sequence, lease)
        for table, (pool, pages, own) in enumerate(
            zip(self._pools, self._pages, lease.pages, strict=True)
        ):
            if behind := pool.first_page(sequence.launched) - lease.firsts[table]:
                pages.release(own[:behind])
                del own[:behind]
                lease.firsts[table] += behind
            if not self._add_pages(lease, table, self._end(pool, sequence, sequence.launched)):
                return False
        self._cover(sequence, lease)
        return True

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Add free pages for guesses up to a position. Returns how far they may go."""
        lease, tables = self._leases[sequence], range(len(self._pools))
        if all(self._add_pages(lease, table, math.ceil(stop / PAGE_TOKENS)) for table in tables):
            return stop
        return sequence.launched

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Offer full pages at once: a step writes each layer's keys before any of its spans reads
        them.
        """
        full = min(computed, len(sequence.tokens)) // PAGE_TOKENS
        if self.reuses_prefixes and full > sequence.published:
            lease = self._leases[sequence]
            for pages, own, first in zip(self._pages, lease.pages, lease.firsts, strict=True):
                for index in range(max(sequence.published, first), full):
                    pages.publish(own[index - first], sequence.page_hash(index))
        sequence.published = max(sequence.published, full)

    def release(self, sequence: Sequence) -> None:
        if not (lease := self._leases.pop(sequence, None)):
            return
        for pages, own in zip(self._pages, lease.pages, strict=True):
            pages.release(own)
        if self._states:
            self._states.release([lease.state])
            self._promised.difference_update(
                sequence.page_hash(pages - 1) for pages in lease.snapshots
            )
        sequence.launched = sequence.published = sequence.covered = 0

    def forget(self, sequence: Sequence | None = None) -> None:
        """Take the prefixes of a sequence, or all, out of the prefix cache."""
        hashes = (
            list(map(sequence.page_hash, range(len(sequence.tokens) // PAGE_TOKENS)))
            if sequence
            else None
        )
        for pages in self._all:
            pages.forget(hashes)

    def _is_on_its_way(self, sequence: Sequence, page: int) -> bool:
        """Whether a running prompt has yet to compute this page. aLoRAs on one conversation then
        share one prefill.
        """
        coming = (
            other
            for other in self._leases
            if other.published <= page < other.prompt_length // PAGE_TOKENS
        )
        return any(other.page_hash(page) == sequence.page_hash(page) for other in coming)

    def _longest_hit(self, sequence: Sequence, hit: int) -> int:
        """The most pages, up to `hit`, after which every pool has all that the next token attends
        to.
        """
        while True:
            before = hit
            for pool, pages in zip(self._pools, self._pages, strict=True):
                first = pool.first_page(hit * PAGE_TOKENS)
                hit = first + len(pages.match(map(sequence.page_hash, range(first, hit))))
            if hit == before or not self._windowed:
                return hit

    def _end(self, pool: Pool, sequence: Sequence, start: int) -> int:
        """The pages that a span from `start` must have.

        Only windows need not hold the whole prompt.
        """
        stop = start + min(self._chunk, _SHORTEST_SPAN) if pool.slides else sequence.length
        return math.ceil(min(stop, sequence.length) / PAGE_TOKENS)

    def _add_pages(self, lease: _Lease, table: int, end: int) -> bool:
        pages, own = self._pages[table], lease.pages[table]
        for index in range(lease.firsts[table] + len(own), end):
            if not pages.free:
                return False
            own.append(pages.take())
            self._changes.pages[table, lease.row, index] = own[-1]
        return True

    def _cover(self, sequence: Sequence, lease: _Lease) -> None:
        wanted = math.ceil(min(sequence.launched + self._chunk, sequence.length) / PAGE_TOKENS)
        # Half of what is free is left to others.
        for table, pages in enumerate(self._pages) if self._windowed else ():
            self._add_pages(
                lease,
                table,
                min(wanted, lease.firsts[table] + len(lease.pages[table]) + pages.free // 2),
            )
        ends = [first + len(own) for first, own in zip(lease.firsts, lease.pages, strict=True)]
        covered = (
            min([*ends, *lease.snapshots, math.ceil(sequence.length / PAGE_TOKENS)]) * PAGE_TOKENS
        )
        # After a prompt, `grow` is due at once, so that the windows give back what only the prompt
        # needed.
        sequence.covered = (
            covered if sequence.length - sequence.launched == 1 else min(covered, sequence.length)
        )

    def _start_state(self, sequence: Sequence, lease: _Lease, held: list[int], fork: int) -> None:
        """Restore a snapshot, and promise new ones: where this prompt leaves a known one, and near
        its end.
        """
        assert self._states
        *snapshot, lease.state = held
        self._changes.pages[len(self._pools), lease.row, 0] = lease.state
        self._changes.copies.extend((source, lease.state) for source in snapshot)
        self._states.release(snapshot)
        last = sequence.published
        near_end = (sequence.prompt_length - _TEMPLATE_TAIL) // PAGE_TOKENS
        if sequence.adapter_from:  # other aLoRAs share only what comes before
            near_end = min(near_end, sequence.adapter_from // PAGE_TOKENS)
        for pages in (min(fork, near_end), near_end) if self.reuses_prefixes else ():
            if (
                pages - last >= _SNAPSHOT_PAGES
                and (key := sequence.page_hash(pages - 1)) not in self._promised
            ):
                lease.snapshots.append(last := pages)
                self._promised.add(key)

    def _snapshot(self, sequence: Sequence, lease: _Lease) -> None:
        """Copy the state, if a snapshot is due here. Of an answer, only the latest is kept."""
        assert self._states
        pages = sequence.launched // PAGE_TOKENS
        in_answer = sequence.launched > sequence.prompt_length and not pages % _SNAPSHOT_PAGES
        if not in_answer and pages not in lease.snapshots:
            return
        key = sequence.page_hash(pages - 1)
        if not in_answer:
            lease.snapshots.remove(pages)
            self._promised.discard(key)
        if self._states.find(key) is not None:
            return
        if in_answer:
            self._states.forget(filter(None, [lease.answer_snapshot]))
            lease.answer_snapshot = key
        if self._states.free:
            self._changes.copies.append((lease.state, copy := self._states.take()))
            self._states.publish(copy, key)
            self._states.release([copy])
