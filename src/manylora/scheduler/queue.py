"""The waiting and the running sequences, and the two rules that no policy can override.

The first running sequence, by priority and then arrival, is never preempted. And a sequence that
has given way too often becomes the most urgent. So every request in time is first, and then ends.
"""

from collections import OrderedDict
from collections.abc import Iterator

from manylora.scheduler.policy.interface import Policy
from manylora.scheduler.sequence import BY_ORDER, Sequence

MOST_SETBACKS = 16
"""How often a sequence may be preempted, or be passed by more urgent ones as the longest waiter."""

_MOST_URGENT = -(2**64)
"""This is beyond the priorities that requests may have."""


class SchedulerQueue:
    """Moves sequences between `waiting` and `running`, and keeps the policy informed."""

    def __init__(self, policy: Policy) -> None:
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        """The longest waiter comes first. The order in which they start is the policy's."""
        self.waiting_by_adapter: dict[str | None, dict[Sequence, None]] = {}
        """The same sequences by their digest, which is None for the base model."""
        self._policy = policy

    @property
    def longest_waiter(self) -> Sequence:
        return next(iter(self.waiting))

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting_by_adapter.setdefault(sequence.digest, {})[sequence] = None
        self._policy.enqueue(sequence)

    def start(self, sequence: Sequence) -> None:
        """Move a sequence that has got its pages to `running`."""
        longest_waiter = self.longest_waiter
        self._policy.on_start(sequence)
        self._stop_waiting(sequence)
        self.running.append(sequence)
        sequence.num_passes = 0
        if sequence.order[0] < longest_waiter.order[0]:
            self._count_setback(longest_waiter)
        elif sequence.is_behind(longest_waiter):
            longest_waiter.num_passes += 1

    def requeue(self, sequence: Sequence) -> None:
        """Make a running sequence wait again. It must still have its pages."""
        self.running.remove(sequence)
        self._policy.on_stop(sequence)
        self.add(sequence)
        self._count_setback(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that has finished. If it was running, it must still have its pages."""
        if sequence in self.waiting:
            self._stop_waiting(sequence)
        else:
            self.running.remove(sequence)
            self._policy.on_stop(sequence)

    def preemptible(self) -> Iterator[Sequence]:
        """Yield every running sequence but the first."""
        first = min(self.running, key=BY_ORDER, default=None)
        yield from [sequence for sequence in self.running if sequence is not first]

    def _stop_waiting(self, sequence: Sequence) -> None:
        self._policy.dequeue(sequence)
        del self.waiting[sequence]
        alike = self.waiting_by_adapter[sequence.digest]
        del alike[sequence]
        if not alike:
            del self.waiting_by_adapter[sequence.digest]

    def _count_setback(self, sequence: Sequence) -> None:
        sequence.num_setbacks += 1
        if sequence.num_setbacks == MOST_SETBACKS:
            self._policy.dequeue(sequence)
            sequence.order = (_MOST_URGENT, sequence.order[1])
            self._policy.enqueue(sequence)
