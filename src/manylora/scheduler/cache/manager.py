"""What sequences keep between steps: keys and values, recurrent state, and the prefix cache.

Each group of like layers has a pool of pages and a page table. A windowed pool takes back the pages
behind its window. In the recurrent pool a page is a whole state, so a prefix can be reused only
where a snapshot of the state was taken.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.cache.pages import PageAllocator
from manylora.scheduler.plan import CacheChanges, Limits, Pool
from manylora.scheduler.segments import cut_span
from manylora.scheduler.sequence import Sequence

_SNAPSHOT_PAGES = 4
"""A snapshot must save at least this many pages. Those of an answer are this far apart."""
_SHORTEST_SPAN = 256
"""In a crowded window pool, a prompt goes on in spans this short before it waits or preempts."""
_TEMPLATE_TAIL = 8
"""Chat templates often write a prompt's last tokens differently once the answer is history."""


class CacheAdmission(enum.Enum):
    """The outcome of trying to start a sequence."""

    ADMITTED = enum.auto()
    FULL = enum.auto()
    LATER = enum.auto()
    """A running sequence is about to cache a prefix or a snapshot that this one can start from."""


@dataclass
class _Allocation:
    """The pages that a running sequence holds."""

    row: int
    pages: list[list[int]]
    """Its pages in each pool of keys and values."""
    first_indices: list[int]
    """For each pool, the index in the page table at which `pages` begins."""
    state_page: int = -1
    promised_snapshots: list[int] = field(default_factory=list)
    """The lengths, in pages, at which it has promised to take a snapshot."""
    answer_snapshot: bytes | None = None
    """The hash of the latest snapshot that it took while generating."""

    def end_index(self, table: int) -> int:
        """Return the index in a pool's page table after its last page."""
        return self.first_indices[table] + len(self.pages[table])


class _Demand(NamedTuple):
    """What a sequence needs from one pool in order to start."""

    allocator: PageAllocator
    cached: list[int]
    total: int


class _Shortfall(NamedTuple):
    """Why the last sequence that was refused could not start."""

    sequence: Sequence
    allocator: PageAllocator
    num_needed: int


class CacheManager:
    """Allocates pages to sequences, as vLLM's KVCacheManager does blocks."""

    def __init__(self, limits: Limits) -> None:
        self.reuses_prefixes = limits.prefix_caching and limits.keeps_state
        self._kv_pools = [pool for pool in limits.pools if not pool.recurrent]
        self._kv_allocators = [PageAllocator(pool.pages) for pool in self._kv_pools]
        self._all_allocators = list(self._kv_allocators)
        self._states: PageAllocator | None = None
        for pool in limits.pools:
            if pool.recurrent:
                self._states = PageAllocator(pool.pages)
                self._all_allocators.append(self._states)

        self._has_windows = any(pool.window is not None for pool in self._kv_pools)
        window_spans = [pool.longest_span for pool in self._kv_pools if pool.slides]
        self._longest_span = min([limits.step_tokens, *window_spans])
        self._allocations: dict[Sequence, _Allocation] = {}
        self._promised_hashes: set[bytes] = set()
        self._shortfall: _Shortfall | None = None
        self._changes = CacheChanges({}, [])

    @property
    def usage(self) -> float:
        """The share of the fullest pool that is held."""
        return max((1 - each.num_free / each.count for each in self._all_allocators), default=0.0)

    def take_changes(self) -> CacheChanges:
        """Return what the runner must do before the next step."""
        changes = self._changes
        self._changes = CacheChanges({}, [])
        return changes

    def admit(self, sequence: Sequence, row: int) -> CacheAdmission:
        """Start the sequence from its longest cached prefix, with pages for its first span."""
        if not self._all_allocators:  # pooling keeps nothing
            sequence.num_allocated = sequence.num_tokens
            return CacheAdmission.ADMITTED

        if self._is_still_short(sequence):
            return CacheAdmission.FULL
        self._shortfall = None

        # All three count pages. The last token is always computed, for its logits, and so is
        # every token whose logprob is still owed.
        reusable = 0
        if self.reuses_prefixes and not sequence.num_unscored:
            reusable = (sequence.num_tokens - 1) // PAGE_TOKENS
        kv_hit = self._longest_kv_hit(sequence, reusable)
        hit = self._longest_hit_with_state(sequence, kv_hit)
        if self._gains_by_waiting(sequence, hit, kv_hit, reusable):
            return CacheAdmission.LATER

        start = hit * PAGE_TOKENS
        first_indices = [pool.first_page(start) for pool in self._kv_pools]
        demands = self._demands(sequence, hit, first_indices)
        for allocator, cached, total in demands:
            num_needed = allocator.num_needed(cached, total)
            if num_needed > allocator.num_free:
                self._shortfall = _Shortfall(sequence, allocator, num_needed)
                return CacheAdmission.FULL

        held = [allocator.acquire(cached, total) for allocator, cached, total in demands]
        allocation = _Allocation(row, held[: len(self._kv_pools)], first_indices)
        self._allocations[sequence] = allocation
        for table, pages in enumerate(allocation.pages):
            for index, page in enumerate(pages, first_indices[table]):
                self._changes.pages[table, row, index] = page
        sequence.num_scheduled = start
        sequence.num_cached_pages = hit
        if self._states:
            self._restore_state(allocation, held[-1])
            self._promise_snapshots(sequence, allocation, kv_hit)
        self._update_num_allocated(sequence, allocation)
        return CacheAdmission.ADMITTED

    def grow(self, sequence: Sequence) -> bool:
        """Allocate for the sequence's next span. Return False if a pool has too few pages."""
        allocation = self._allocations[sequence]
        start = sequence.num_scheduled
        self.cache_full_pages(sequence, start)
        if self._states and self.reuses_prefixes and start % PAGE_TOKENS == 0:
            self._snapshot_if_due(sequence, allocation)
        for table, pool in enumerate(self._kv_pools):
            num_behind_window = pool.first_page(start) - allocation.first_indices[table]
            if num_behind_window:
                pages = allocation.pages[table]
                self._kv_allocators[table].release(pages[:num_behind_window])
                del pages[:num_behind_window]
                allocation.first_indices[table] += num_behind_window
            if not self._add_pages(allocation, table, self._needed_end(pool, sequence, start)):
                return False
        self._update_num_allocated(sequence, allocation)
        return True

    def reserve(self, sequence: Sequence, stop: int) -> int:
        """Add free pages for draft tokens up to `stop`. Return the position that they may reach."""
        allocation = self._allocations[sequence]
        for table in range(len(self._kv_pools)):
            if not self._add_pages(allocation, table, math.ceil(stop / PAGE_TOKENS)):
                return sequence.num_scheduled
        return stop

    def cache_full_pages(self, sequence: Sequence, num_computed: int) -> None:
        """Offer the full pages among the first `num_computed` tokens to the prefix cache.

        The step that computes them need only be planned: it writes each layer's keys before any
        of its spans reads them.
        """
        num_full = min(num_computed, len(sequence.tokens)) // PAGE_TOKENS
        if num_full <= sequence.num_cached_pages:
            return
        if self.reuses_prefixes:
            if sequence.num_cached_pages < sequence.num_prompt_tokens // PAGE_TOKENS:
                self._shortfall = None  # the one that was refused may share this prompt
            allocation = self._allocations[sequence]
            for table, allocator in enumerate(self._kv_allocators):
                first = allocation.first_indices[table]
                pages = allocation.pages[table]
                for index in range(max(sequence.num_cached_pages, first), num_full):
                    allocator.cache(pages[index - first], sequence.page_hash(index))
        sequence.num_cached_pages = num_full

    def release(self, sequence: Sequence) -> None:
        """Free the sequence's pages. Those in the prefix cache stay there until needed."""
        allocation = self._allocations.pop(sequence, None)
        if allocation is None:
            return
        for allocator, pages in zip(self._kv_allocators, allocation.pages, strict=True):
            allocator.release(pages)
        if self._states:
            self._states.release([allocation.state_page])
            for num_pages in allocation.promised_snapshots:
                self._promised_hashes.discard(sequence.page_hash(num_pages - 1))
        sequence.num_scheduled = 0
        sequence.num_cached_pages = 0
        sequence.num_allocated = 0

    def forget(self, sequence: Sequence | None = None) -> None:
        """Take the prefixes of a sequence, or all prefixes, out of the prefix cache."""
        hashes = None
        if sequence:
            hashes = list(_hashes(sequence, 0, len(sequence.tokens) // PAGE_TOKENS))
        for allocator in self._all_allocators:
            allocator.forget(hashes)

    # Finding a prefix.

    def _is_still_short(self, sequence: Sequence) -> bool:
        """Spare a long prompt that waits for pages the search for its prefix at every step."""
        shortfall = self._shortfall
        if shortfall is None or shortfall.sequence is not sequence:
            return False
        return shortfall.allocator.num_free < shortfall.num_needed

    def _longest_kv_hit(self, sequence: Sequence, most: int) -> int:
        """Return the most pages after which every pool has all that the next token attends to."""
        hit = most
        for pool, allocator in zip(self._kv_pools, self._kv_allocators, strict=True):
            if pool.window is None:
                hit = len(allocator.match(_hashes(sequence, 0, hit)))
        return self._longest_hit_with_windows(sequence, hit)

    def _longest_hit_with_windows(self, sequence: Sequence, hit: int) -> int:
        """Shorten a hit to where every window's pages are cached."""
        while True:
            before = hit
            for pool, allocator in zip(self._kv_pools, self._kv_allocators, strict=True):
                if pool.window is not None:
                    first = pool.first_page(hit * PAGE_TOKENS)
                    hit = first + len(allocator.match(_hashes(sequence, first, hit)))
            # A shorter hit moves the windows back, to pages that have not been looked at.
            if hit == before:
                return hit

    def _longest_hit_with_state(self, sequence: Sequence, kv_hit: int) -> int:
        """Shorten a hit to where the recurrent state, if the model has any, has a snapshot."""
        if self._states is None:
            return kv_hit
        hit = kv_hit
        while hit and not self._states.is_cached(sequence.page_hash(hit - 1)):
            hit -= 1
            if self._has_windows and hit and self._states.is_cached(sequence.page_hash(hit - 1)):
                hit = self._longest_hit_with_windows(sequence, hit)
        return hit

    def _gains_by_waiting(self, sequence: Sequence, hit: int, kv_hit: int, reusable: int) -> bool:
        """Return whether a running sequence is about to make this one's hit longer."""
        promised = self._promised_hashes
        if promised and not promised.isdisjoint(_hashes(sequence, hit, kv_hit)):
            return True
        # aLoRAs on one conversation share one prefill of the base model's part.
        if kv_hit >= min(reusable, sequence.adapter_from // PAGE_TOKENS):
            return False
        for other in self._allocations:
            will_compute = other.num_cached_pages <= kv_hit < other.num_prompt_tokens // PAGE_TOKENS
            if will_compute and other.page_hash(kv_hit) == sequence.page_hash(kv_hit):
                return True
        return False

    # Allocating pages of keys and values.

    def _demands(self, sequence: Sequence, hit: int, first_indices: list[int]) -> list[_Demand]:
        """Return what the sequence needs from each pool to start after `hit` pages."""
        demands = []
        for table, pool in enumerate(self._kv_pools):
            allocator = self._kv_allocators[table]
            first = first_indices[table]
            cached = allocator.match(_hashes(sequence, first, hit))
            end = self._needed_end(pool, sequence, hit * PAGE_TOKENS)
            demands.append(_Demand(allocator, cached, end - first))
        if self._states:
            snapshot = self._states.match([sequence.page_hash(hit - 1)]) if hit else []
            demands.append(_Demand(self._states, snapshot, len(snapshot) + 1))
        return demands

    def _needed_end(self, pool: Pool, sequence: Sequence, start: int) -> int:
        """Return the index up to which a span from `start` needs the pool's page table filled.

        Only a sliding window need not have room for the whole prompt.
        """
        stop = sequence.num_tokens
        if pool.slides:
            stop = min(stop, start + min(self._longest_span, _SHORTEST_SPAN))
            stop = cut_span(sequence.segments, start, stop)
        return math.ceil(stop / PAGE_TOKENS)

    def _add_pages(self, allocation: _Allocation, table: int, end: int) -> bool:
        """Fill a page table up to the index `end`. Return False if the pool runs out first."""
        allocator = self._kv_allocators[table]
        for index in range(allocation.end_index(table), end):
            if not allocator.num_free:
                return False
            page = allocator.take()
            allocation.pages[table].append(page)
            self._changes.pages[table, allocation.row, index] = page
        return True

    def _update_num_allocated(self, sequence: Sequence, allocation: _Allocation) -> None:
        """Set how far the sequence may run: to the end of its pages, or to its next snapshot."""
        if self._has_windows:
            self._add_pages_for_longer_span(sequence, allocation)
        end = math.ceil(sequence.num_tokens / PAGE_TOKENS)
        for table in range(len(self._kv_pools)):
            end = min(end, allocation.end_index(table))
        for num_pages in allocation.promised_snapshots:
            end = min(end, num_pages)
        sequence.num_allocated = end * PAGE_TOKENS
        is_decoding = sequence.num_tokens - sequence.num_scheduled == 1
        if not is_decoding:
            # `grow` is then due right after the prompt, so that the windows give back what only
            # the prompt needed.
            stop = min(sequence.num_allocated, sequence.num_tokens)
            sequence.num_allocated = cut_span(sequence.segments, sequence.num_scheduled, stop)

    def _add_pages_for_longer_span(self, sequence: Sequence, allocation: _Allocation) -> None:
        """Go beyond the shortest span, but leave half of the free pages to others."""
        stop = min(sequence.num_scheduled + self._longest_span, sequence.num_tokens)
        wanted_end = math.ceil(stop / PAGE_TOKENS)
        for table, allocator in enumerate(self._kv_allocators):
            affordable_end = allocation.end_index(table) + allocator.num_free // 2
            self._add_pages(allocation, table, min(wanted_end, affordable_end))

    # Recurrent state.

    def _restore_state(self, allocation: _Allocation, held: list[int]) -> None:
        """Give the sequence the last held page as its state, copied from any snapshot before it."""
        assert self._states
        snapshots = held[:-1]
        allocation.state_page = held[-1]
        state_table = len(self._kv_pools)
        self._changes.pages[state_table, allocation.row, 0] = allocation.state_page
        for snapshot in snapshots:
            self._changes.copies.append((snapshot, allocation.state_page))
        self._states.release(snapshots)

    def _promise_snapshots(self, sequence: Sequence, allocation: _Allocation, kv_hit: int) -> None:
        """Plan snapshots where this prompt leaves a known one, and near its end."""
        if not self.reuses_prefixes:
            return
        near_end = (sequence.num_prompt_tokens - _TEMPLATE_TAIL) // PAGE_TOKENS
        if sequence.adapter_from:  # other aLoRAs share only what comes before
            near_end = min(near_end, sequence.adapter_from // PAGE_TOKENS)
        previous = sequence.num_cached_pages
        for num_pages in (min(kv_hit, near_end), near_end):
            if num_pages - previous < _SNAPSHOT_PAGES:
                continue
            key = sequence.page_hash(num_pages - 1)
            if key not in self._promised_hashes:
                self._promised_hashes.add(key)
                allocation.promised_snapshots.append(num_pages)
                previous = num_pages

    def _snapshot_if_due(self, sequence: Sequence, allocation: _Allocation) -> None:
        """Copy the state, if a snapshot is due here. Of an answer, only the latest is kept."""
        assert self._states
        num_pages = sequence.num_scheduled // PAGE_TOKENS
        is_generating = sequence.num_scheduled > sequence.num_prompt_tokens
        is_for_answer = is_generating and num_pages % _SNAPSHOT_PAGES == 0
        if not is_for_answer and num_pages not in allocation.promised_snapshots:
            return
        key = sequence.page_hash(num_pages - 1)
        if not is_for_answer:
            allocation.promised_snapshots.remove(num_pages)
            self._promised_hashes.discard(key)
        if self._states.is_cached(key):
            return
        if is_for_answer:
            if allocation.answer_snapshot:
                self._states.forget([allocation.answer_snapshot])
            allocation.answer_snapshot = key
        if self._states.num_free:
            snapshot = self._states.take()
            self._changes.copies.append((allocation.state_page, snapshot))
            self._states.cache(snapshot, key)
            self._states.release([snapshot])


def _hashes(sequence: Sequence, start: int, stop: int) -> Iterator[bytes]:
    """Yield the hashes of a range of pages. Each is computed only once it is asked for."""
    return map(sequence.page_hash, range(start, stop))
