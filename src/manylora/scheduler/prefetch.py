"""Brings adapters into the arena a batch ahead of their requests, so no step waits for one."""

from collections.abc import Iterator
from itertools import islice

from manylora.errors import AdapterError
from manylora.scheduler.fair_queue import BY_ORDER, merge_fairly
from manylora.scheduler.policy.queue import PATIENCE, SchedulerQueue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Sequence

_LOOKAHEAD_BATCHES = 4
"""How many batches of waiting sequences one step looks through, which bounds its host time."""


class AdapterPrefetcher:
    """Moves sequences from `waiting_for_adapter` to `ready`, in the order in which they will start.

    A sequence whose adapter has no room may be passed for `PATIENCE` steps. After that it is
    starving, and no other may take room until it has had its own.
    """

    def __init__(self, queue: SchedulerQueue, residency: Residency, rows: int) -> None:
        self._queue = queue
        self._residency = residency
        self._rows = rows
        self._shut_out: Sequence | None = None
        """The next sequence of a tenant that has nothing running, for lack of adapter memory."""

    def fetch(self) -> list[tuple[Sequence, AdapterError]]:
        """Hold the adapters of the next in line. Return the sequences whose adapter cannot fit."""
        queue = self._queue
        residency = self._residency
        is_starving = not residency.place_pins()
        self._shut_out = None
        if queue.num_ready == queue.num_waiting:
            return []

        refused = []
        blocked: set[object] = set()  # the adapters that have no room, as keys of fair queues
        for sequence in self._next_in_line(blocked):
            if (sequence.digest,) in blocked:
                continue
            adapter = sequence.request.adapter
            if adapter:
                try:
                    residency.check_fits(adapter)
                except AdapterError as error:
                    refused.append((sequence, error))
                    continue
                if is_starving and not residency.is_held_by_pin(adapter.ref.digest):
                    continue
                if not residency.hold(adapter):
                    if not blocked:
                        self._note_first_blocked(sequence)
                    is_starving = sequence.steps_blocked > PATIENCE
                    blocked.add((sequence.digest,))
                    continue
            queue.set_holds_adapter(sequence, True)

        if queue.num_ready >= self._rows > len(queue.running):
            self._fill_idle_rows(is_starving)
        return refused

    def make_room(self) -> list[Sequence]:
        """Free adapters with which one tenant keeps another out of the arena.

        That tenant's waiting sequences let go at once. Returns the running sequences of one of
        its adapters, which the caller must preempt and then `release`.
        """
        shut_out = self._shut_out
        if shut_out is None:
            return []
        dominant = self._queue.dominant_queue()
        if dominant is None or not self._queue.crowds_out(dominant, shut_out.fair_queue):
            return []
        holders = [
            sequence
            for sequence in self._queue.running
            if sequence.fair_queue is dominant and self._takes_room(sequence)
        ]
        if len({sequence.digest for sequence in holders}) < 2:
            return []  # a tenant keeps its last adapter

        shut_out.steps_blocked = PATIENCE + 1  # so that nothing passes it and takes the room back
        for sequence in list(dominant.ready):
            self.release(sequence)
        digest = max(holders, key=BY_ORDER).digest
        return [
            sequence
            for sequence in holders
            if sequence.digest == digest and sequence.num_tokens < sequence.max_length
        ]

    def release(self, sequence: Sequence) -> None:
        """Make a waiting sequence let go of its adapter."""
        self._queue.set_holds_adapter(sequence, False)
        if sequence.digest:
            self._residency.release(sequence.digest)

    def _next_in_line(self, blocked: set[object]) -> Iterator[Sequence]:
        """Yield the sequences to fetch for. The caller adds to `blocked` as it goes."""

        def is_wanted(sequence: Sequence) -> bool:
            return sequence.fair_queue.key not in blocked and self._is_due(sequence)

        queues = []
        for queue in self._queue.fair_queues.values():
            if queue.waiting_for_adapter:
                served = queue.served + queue.ready.num_prompt_tokens / queue.weight
                queues.append((queue.waiting_for_adapter, served))
        return islice(merge_fairly(queues, is_wanted), _LOOKAHEAD_BATCHES * self._rows)

    def _is_due(self, sequence: Sequence) -> bool:
        """Return whether it is time to fetch a sequence's adapter.

        One batch is kept ready. More is, only so that no queue and no priority stands behind
        another's batch.
        """
        num_ready = self._queue.num_ready
        if num_ready < self._rows:
            return True
        ready = sequence.fair_queue.ready
        if ready and sequence.order[0] < ready[-1].order[0]:
            return True
        is_below_share = len(ready) * len(self._queue.fair_queues) < self._rows
        return is_below_share and num_ready < 2 * self._rows

    def _note_first_blocked(self, sequence: Sequence) -> None:
        sequence.steps_blocked += 1
        queue = sequence.fair_queue
        if queue.is_tenant and not queue.num_running and not queue.ready:
            self._shut_out = sequence

    def _fill_idle_rows(self, is_starving: bool) -> None:
        """While the next in line wait for uploads, take later ones that need none."""
        fair_queues = self._queue.fair_queues.values()
        is_on_device = self._queue.has_adapter_on_device
        num_startable = sum(is_on_device(each) for queue in fair_queues for each in queue.ready)
        num_idle = self._rows - len(self._queue.running) - num_startable
        if num_idle <= 0:
            return
        candidates = (
            sequence
            for queue in fair_queues
            for sequence in queue.waiting_for_adapter
            if is_on_device(sequence) and not (is_starving and self._takes_room(sequence))
        )
        for sequence in list(islice(candidates, num_idle)):
            if sequence.request.adapter:
                self._residency.hold(sequence.request.adapter)
            self._queue.set_holds_adapter(sequence, True)

    def _takes_room(self, sequence: Sequence) -> bool:
        """Return whether the sequence's hold keeps room in the arena that could be freed."""
        return sequence.digest is not None and not self._residency.is_held_by_pin(sequence.digest)
