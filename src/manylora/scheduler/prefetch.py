"""Brings adapters into the arena a batch ahead of their requests, so no step waits for one."""

from collections.abc import Iterator

from manylora.errors import AdapterError
from manylora.protocol import Adapter
from manylora.scheduler.policy.interface import Policy
from manylora.scheduler.queue import SchedulerQueue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import BY_ORDER, Sequence

PATIENCE = 64
"""For how many steps the first in line may be passed, while its adapter has no room."""

_LOOKAHEAD_BATCHES = 4
"""How many batches of waiting sequences a step looks through, which bounds its host time."""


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

    def fetch(self) -> list[tuple[Sequence, AdapterError]]:
        """Order the uploads that are due. Return the sequences whose adapter can never fit."""
        residency = self._residency
        self._blocked = None
        self._pins_wait = not self._hold_pins()
        if residency.has_all_wanted():
            self._release_all()
            return []

        batch = list(self._policy.order(self._rows))
        adapters: dict[str, Adapter] = {}
        refused = []
        for sequence in batch:
            adapter = sequence.request.adapter
            if adapter is None or adapter.ref.digest in adapters:
                continue
            try:
                residency.check_fits(adapter)
            except AdapterError as error:
                refused.append((sequence, error))
            else:
                adapters[adapter.ref.digest] = adapter
        if batch and not refused and not self._pins_wait:
            self._hold_in_order(batch[0], adapters)
        return refused

    def startable(self) -> Iterator[Sequence]:
        """Yield the next waiting sequences whose adapters are on the device.

        Behind one that has been passed for too long, only those go on that keep no room from it.
        """
        residency = self._residency
        is_room_reserved = self._pins_wait
        for sequence in self._policy.order(_LOOKAHEAD_BATCHES * self._rows):
            digest = sequence.digest
            if digest is None:
                yield sequence
            elif not residency.is_ready(digest):
                is_room_reserved = is_room_reserved or sequence.steps_blocked > PATIENCE
            elif not is_room_reserved or residency.is_held_by_pin(digest):
                yield sequence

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

    def _hold_in_order(self, first: Sequence, adapters: dict[str, Adapter]) -> None:
        """Hold adapters until one has no room. The first in line may take the others' room."""
        for digest in [digest for digest in self._held if digest not in adapters]:
            self.release(digest)
        adapter = first.request.adapter
        if adapter and not self._hold(adapter):
            self._release_all()
            if not self._hold(adapter):
                first.steps_blocked += 1
                self._blocked = first
                return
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
