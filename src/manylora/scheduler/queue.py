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
        self._policy = policy

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self._policy.enqueue(sequence)

    def start(self, sequence: Sequence) -> None:
        """Move a sequence that has got its pages to `running`."""
        longest_waiter = next(iter(self.waiting))
        self._policy.on_start(sequence)
        self._policy.dequeue(sequence)
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.order[0] < longest_waiter.order[0]:
            self._count_setback(longest_waiter)

    def requeue(self, sequence: Sequence) -> None:
        """Make a running sequence wait again. It must still have its pages."""
        self.running.remove(sequence)
        self._policy.on_stop(sequence)
        self.add(sequence)
        self._count_setback(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence that has finished. If it was running, it must still have its pages."""
        if sequence in self.waiting:
            del self.waiting[sequence]
            self._policy.dequeue(sequence)
        else:
            self.running.remove(sequence)
            self._policy.on_stop(sequence)

    def preemptible(self) -> Iterator[Sequence]:
        """Yield every running sequence but the first."""
        first = min(self.running, key=BY_ORDER, default=None)
        yield from [sequence for sequence in self.running if sequence is not first]

    def _count_setback(self, sequence: Sequence) -> None:
        sequence.num_setbacks += 1
        if sequence.num_setbacks == MOST_SETBACKS:
            self._policy.dequeue(sequence)
            sequence.order = (_MOST_URGENT, sequence.order[1])
            self._policy.enqueue(sequence)
