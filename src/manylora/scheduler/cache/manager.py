"""What sequences keep between steps: keys and values, recurrent state, and the prefix cache.

Each group of like layers has a pool of pages, a page table and a manager of its kind. A sequence
starts, grows and reuses a prefix only as far as all of them allow.
"""

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from manylora.config.engine import PAGE_TOKENS
from manylora.scheduler.cache.attention import FullAttentionManager, WindowManager
from manylora.scheduler.cache.pages import PageAllocator
from manylora.scheduler.cache.recurrent import RecurrentManager
from manylora.scheduler.plan import CacheChanges, Limits, Replay
from manylora.scheduler.segments import cut_span
from manylora.scheduler.sequence import Sequence

PoolManager = FullAttentionManager | RecurrentManager


class CacheAdmission(enum.Enum):
    """The outcome of trying to start a sequence."""

    ADMITTED = enum.auto()
    FULL = enum.auto()
    LATER = enum.auto()
    """A running sequence is about to cache a prefix or a snapshot that this one can start from."""


class _Shortfall(NamedTuple):
    """Why the last sequence that was refused could not start."""

    sequence: Sequence
    allocator: PageAllocator
    num_needed: int


class CacheManager:
    """Allocates pages to sequences, as vLLM's KVCacheManager does blocks."""

    def __init__(self, limits: Limits) -> None:
        self.reuses_prefixes = limits.prefix_caching and limits.keeps_state
        self._changes = CacheChanges({}, [], [])
        self._lookahead = int(limits.looks_ahead)
        self._full: list[FullAttentionManager] = []
        self._windows: list[WindowManager] = []
        self._recurrent: list[RecurrentManager] = []
        for table, pool in enumerate(limits.pools):
            if pool.recurrent:
                states = RecurrentManager(pool, table, self._changes, self.reuses_prefixes)
                self._recurrent.append(states)
            elif pool.window is None:
                self._full.append(FullAttentionManager(pool, table, self._changes, limits))
            else:
                self._windows.append(WindowManager(pool, table, self._changes, limits))
        self._paged = [*self._full, *self._windows]
        self._managers: list[PoolManager] = [*self._recurrent, *self._paged]
        self.allocators = [manager.allocator for manager in self._managers]
        self._running: set[Sequence] = set()
        self._shortfall: _Shortfall | None = None

    @property
    def usage(self) -> float:
        """The share of the fullest pool that is held."""
        return max((1 - each.num_free / each.count for each in self.allocators), default=0.0)

    def take_changes(self) -> CacheChanges:
        """Return what the runner must do before the next step."""
        pages, replays, copies = self._changes
        taken = CacheChanges(pages.copy(), replays.copy(), copies.copy())
        for each in self._changes:
            each.clear()
        return taken

    def admit(self, sequence: Sequence, row: int) -> CacheAdmission:
        """Start the sequence from its longest cached prefix, with pages for its first span."""
        if not self._managers:  # pooling keeps nothing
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
        kv_hit = reusable
        for full in self._full:
            kv_hit = full.longest_hit(sequence, kv_hit)
        kv_hit = _longest_hit(self._windows, sequence, kv_hit)
        hit = kv_hit
        if self._recurrent:
            hit = _longest_hit([*self._recurrent, *self._windows], sequence, kv_hit)
        if self._gains_by_waiting(sequence, hit, kv_hit, reusable):
            return CacheAdmission.LATER

        demands = [manager.demand(sequence, hit) for manager in self._managers]
        for allocator, demand in zip(self.allocators, demands, strict=True):
            num_needed = allocator.num_needed(*demand)
            if num_needed > allocator.num_free:
                self._shortfall = _Shortfall(sequence, allocator, num_needed)
                return CacheAdmission.FULL

        self._running.add(sequence)
        sequence.num_scheduled = hit * PAGE_TOKENS
        sequence.num_cached_pages = hit
        for manager, demand in zip(self._managers, demands, strict=True):
            manager.start(sequence, row, demand)
        for states in self._recurrent:
            states.promise_snapshots(sequence, kv_hit)
        self._update_num_allocated(sequence)
        return CacheAdmission.ADMITTED

    def grow(self, sequence: Sequence) -> bool:
        """Allocate for the sequence's next span. Return False if a pool has too few pages."""
        self.cache_full_pages(sequence, sequence.num_scheduled)
        if not all(manager.grow(sequence) for manager in self._managers):
            return False
        self._update_num_allocated(sequence)
        return True

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """Add free pages for the positions up to `stop`. Return False if there are too few."""
        end = math.ceil(stop / PAGE_TOKENS)
        return all(manager.add_pages(sequence, end) for manager in self._paged)

    def make_room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Return how many of that many draft tokens may follow the sequence's next token."""
        for states in self._recurrent:
            wanted = min(wanted, states.most_drafts(sequence))
        # The token after the drafts gets its room too, so that they never cause a preemption.
        if wanted < 1 or not self.reserve(sequence, sequence.num_tokens + wanted + 1):
            return 0
        for states in self._recurrent:
            states.back_up(sequence)
        return wanted

    def keep_drafts(self, sequence: Sequence) -> None:
        """Hear that all of the sequence's earliest drafts in flight have stood."""
        for states in self._recurrent:
            states.drop_backup(sequence)

    def roll_back(self, sequence: Sequence, replay: Replay) -> None:
        """Go back to before all drafts in flight, and replay the tokens that stood."""
        for states in self._recurrent:
            states.roll_back(sequence, replay)

    def cache_full_pages(self, sequence: Sequence, num_computed: int) -> None:
        """Offer the full pages among the first `num_computed` tokens to the prefix cache.

        The step that computes them need only be planned: it writes each layer's keys before any
        of its spans reads them.
        """
        num_full = min(num_computed, len(sequence.tokens) - self._lookahead) // PAGE_TOKENS
        if num_full <= sequence.num_cached_pages:
            return
        if self.reuses_prefixes:
            if sequence.num_cached_pages < sequence.num_prompt_tokens // PAGE_TOKENS:
                self._shortfall = None  # the one that was refused may share this prompt
            for manager in self._paged:
                manager.cache(sequence, sequence.num_cached_pages, num_full)
        sequence.num_cached_pages = num_full

    def release(self, sequence: Sequence) -> None:
        """Free the sequence's pages. Those in the prefix cache stay there until needed."""
        if sequence not in self._running:
            return
        self._running.remove(sequence)
        for manager in self._managers:
            manager.release(sequence)
        sequence.num_scheduled = 0
        sequence.num_cached_pages = 0
        sequence.num_allocated = 0

    def forget(self, sequence: Sequence | None = None) -> None:
        """Take the prefixes of a sequence, or all prefixes, out of the prefix cache."""
        for manager in self._managers:
            hashes = None
            if sequence:
                num_pages = (len(sequence.tokens) - self._lookahead) // PAGE_TOKENS
                hashes = manager.keys(sequence, 0, num_pages)
            manager.allocator.forget(hashes)

    def _is_still_short(self, sequence: Sequence) -> bool:
        """Spare a long prompt that waits for pages the search for its prefix at every step."""
        shortfall = self._shortfall
        if shortfall is None or shortfall.sequence is not sequence:
            return False
        return shortfall.allocator.num_free < shortfall.num_needed

    def _gains_by_waiting(self, sequence: Sequence, hit: int, kv_hit: int, reusable: int) -> bool:
        """Return whether a running sequence is about to make this one's hit longer."""
        if any(states.is_promised(sequence, hit, kv_hit) for states in self._recurrent):
            return True
        # aLoRAs on one conversation share one prefill of the base model's part.
        if kv_hit >= min(reusable, sequence.adapter_from // PAGE_TOKENS):
            return False
        for other in self._running:
            will_compute = other.num_cached_pages <= kv_hit < other.num_prompt_tokens // PAGE_TOKENS
            if will_compute and other.page_hash(kv_hit) == sequence.page_hash(kv_hit):
                return True
        return False

    def _update_num_allocated(self, sequence: Sequence) -> None:
        """Set how far the sequence may run: to the end of its pages, or to its next snapshot."""
        end = math.ceil(sequence.num_tokens / PAGE_TOKENS)
        for manager in self._managers:
            end = min(end, manager.reach(sequence))
        sequence.num_allocated = end * PAGE_TOKENS
        is_decoding = sequence.num_tokens - sequence.num_scheduled == 1
        if not is_decoding:
            # `grow` is then due right after the prompt, so that the windows give back what only
            # the prompt needed.
            stop = min(sequence.num_allocated, sequence.num_tokens)
            sequence.num_allocated = cut_span(sequence.segments, sequence.num_scheduled, stop)


def _longest_hit(managers: Iterable[PoolManager], sequence: Sequence, hit: int) -> int:
    """Shorten a hit until it suits all these pools."""
    while True:
        before = hit
        for manager in managers:
            hit = manager.longest_hit(sequence, hit)
        # A shorter hit moves the windows back, to pages that have not been looked at.
        if hit == before:
            return hit
