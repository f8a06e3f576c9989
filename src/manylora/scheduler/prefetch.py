"""Brings adapters into the arena a batch ahead of their requests, so no step waits for one."""

from collections.abc import Iterator
from itertools import islice

from manylora.errors import AdapterError
from manylora.protocol import Adapter
from manylora.scheduler.policy.interface import Policy
from manylora.scheduler.queue import SchedulerQueue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import BY_ORDER, Sequence

PATIENCE = 64
"""For how many steps the first in line may be passed, while its adapter has no room."""

_MOST_PASSING_BATCHES = 4
"""How many batches of its own group may pass the longest waiter. It then goes out of turn, which
holds up other groups, and so must be rare."""


class AdapterPrefetcher:
    """Holds the adapters of the next batch in line, and says which sequences can start."""

    def __init__(
        self, policy: Policy, queue: SchedulerQueue, residency: Residency, rows: int
    ) -> None:
        self._policy = policy
        self._queue = queue
        self._residency = residency
        self._rows = rows
        self._held: dict[str, None] = {}
        self._pins_wait = False
        self._blocked: Sequence | None = None
        """The first in line, if its adapter has no room."""

    def fetch(self) -> dict[Sequence, AdapterError]:
        """Order the uploads that are due. Return the sequences whose adapter can never fit."""
        residency = self._residency
        self._blocked = None
        self._pins_wait = not self._hold_pins()
        if residency.has_all_wanted():
            self._release_all()
            return {}

        adapters: dict[str, Adapter] = {}
        refused: dict[Sequence, AdapterError] = {}
        for place, sequence in enumerate(self._next_batch()):
            adapter = sequence.request.adapter
            if adapter is None or adapter.ref.digest in adapters:
                continue
            try:
                residency.check_fits(adapter)
            except AdapterError as error:
                refused[sequence] = error
                continue
            adapters[adapter.ref.digest] = adapter
            if place == 0 and not self._pins_wait and not self._hold_first(adapter):
                sequence.steps_blocked += 1
                self._blocked = sequence
                return {}
        if not self._pins_wait:
            self._hold_in_order(adapters)
        return refused

    def startable(self) -> Iterator[Sequence]:
        """Yield the next waiting sequences whose adapters are on the device.

        Behind one that has been passed for too long, only those go on that keep no room from it.
        """
        is_room_reserved = self._pins_wait
        if self._blocked:
            is_room_reserved = self._blocked.steps_blocked > PATIENCE
            if not self._usable_adapters(is_room_reserved):
                return  # as in most steps while the arena is full, which so need no search
        has_passed_any = False
        for sequence in self._next_batch():
            if self._is_usable(sequence.digest, is_room_reserved):
                yield sequence
            else:
                has_passed_any = True
                is_room_reserved = is_room_reserved or sequence.steps_blocked > PATIENCE
        if has_passed_any:
            yield from self._beyond_next_batch(is_room_reserved)

    def victims(self) -> list[Sequence]:
        """Return the sequences of an adapter with which one tenant keeps another out of the arena.

        The caller must preempt them. A tenant keeps its last adapter.
        """
        blocked = self._blocked
        if blocked is None or not blocked.request.tenant:
            return []
        running = self._queue.running
        first = min(running, key=BY_ORDER, default=blocked)  # it is never preempted
        holders = [each for each in running if self._takes_room(each)]
        candidates = [each for each in holders if each.digest != first.digest]
        victim = self._policy.victim_for(blocked, candidates)
        if victim is None:
            return []
        own = [each for each in holders if each.request.tenant == victim.request.tenant]
        users = [each for each in holders if each.digest == victim.digest]
        if not set(users) < set(own):
            return []
        blocked.steps_blocked = PATIENCE + 1  # so that they do not pass it and take the room back
        return [each for each in users if each.num_tokens < each.max_length]

    def release(self, digest: str) -> None:
        """Let go of an adapter, if it is held for the next batch."""
        if digest in self._held:
            del self._held[digest]
            self._residency.release(digest)

    def _hold_pins(self) -> bool:
        if self._residency.place_pins():
            return True
        self._release_all()
        return self._residency.place_pins()

    def _next_batch(self) -> Iterator[Sequence]:
        if not self._queue.waiting:
            return
        # Only the first is sure to get room, and a group that is being served may never be first.
        waiter = self._queue.longest_waiter
        if waiter.num_passes > _MOST_PASSING_BATCHES * self._rows:
            yield waiter
        yield from self._policy.order(self._rows)

    def _is_usable(self, digest: str | None, is_room_reserved: bool) -> bool:
        if digest is None:
            return True
        if is_room_reserved and not self._residency.is_held_by_pin(digest):
            return False
        return self._residency.is_ready(digest)

    def _usable_adapters(self, is_room_reserved: bool) -> list[str | None]:
        """Return the digests with which some waiting sequence could start now."""
        wanted = self._queue.waiting_by_adapter.keys()
        placed = self._residency.placed_among(wanted) | (wanted & {None})
        return [digest for digest in placed if self._is_usable(digest, is_room_reserved)]

    def _beyond_next_batch(self, is_room_reserved: bool) -> list[Sequence]:
        """Return sequences for the rows that the next batch leaves idle. Adapters take turns."""
        ranks = {}
        for digest in self._usable_adapters(is_room_reserved):
            alike = islice(self._queue.waiting_by_adapter[digest], self._rows)
            for turn, sequence in enumerate(alike):
                ranks[sequence] = (turn, self._policy.service(sequence), sequence.order)
        return sorted(ranks, key=ranks.__getitem__)

    def _hold_first(self, adapter: Adapter) -> bool:
        """Hold the adapter of the first in line, which may take the others' room."""
        if self._hold(adapter):
            return True
        self._release_all()
        return self._hold(adapter)

    def _hold_in_order(self, adapters: dict[str, Adapter]) -> None:
        """Hold these adapters and no others, until one has no room."""
        for digest in [digest for digest in self._held if digest not in adapters]:
            self.release(digest)
        for adapter in adapters.values():
            if not self._hold(adapter):
                return

    def _hold(self, adapter: Adapter) -> bool:
        digest = adapter.ref.digest
        if digest not in self._held:
            if not self._residency.hold(adapter):
                return False
            self._held[digest] = None
        return True

    def _release_all(self) -> None:
        for digest in reversed(list(self._held)):  # so that the last in line is evicted first
            self.release(digest)

    def _takes_room(self, sequence: Sequence) -> bool:
        """Return whether the sequence keeps room in the arena that could be freed."""
        return sequence.digest is not None and not self._residency.is_held_by_pin(sequence.digest)
