"""The queues among which the engine is shared, and the order in which they are served.

There is a fair queue for each tenant, or else each fairness id from a gateway, or else each
adapter. A queue's service is the tokens that have been computed for it, divided by its weight.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manylora.scheduler.sequence import Sequence

BY_ORDER = attrgetter("order")


class RequestQueue(list["Sequence"]):
    """Waiting sequences, sorted by priority and then by arrival."""

    num_prompt_tokens = 0

    def add(self, sequence: "Sequence") -> None:
        if self and sequence.order < self[-1].order:
            insort(self, sequence, key=BY_ORDER)
        else:
            self.append(sequence)
        self.num_prompt_tokens += sequence.num_prompt_tokens

    def discard(self, sequence: "Sequence") -> None:
        if self[0] is sequence:
            del self[0]
        else:
            del self[bisect_left(self, sequence.order, key=BY_ORDER)]
        self.num_prompt_tokens -= sequence.num_prompt_tokens


@dataclass(eq=False, slots=True)
class FairQueue:
    """The unfinished requests of one tenant, fairness id or adapter."""

    key: object = None
    is_tenant: bool = False
    weight: float = 1.0
    served: float = 0.0
    """Its service so far."""
    waiting_for_adapter: RequestQueue = field(default_factory=RequestQueue)
    """The waiting sequences whose adapters have not been given room in the arena for them."""
    ready: RequestQueue = field(default_factory=RequestQueue)
    """The waiting sequences that hold their adapters, whose uploads may still be under way."""
    num_running: int = 0

    @property
    def row_share(self) -> float:
        """The rows that it holds, divided by its weight."""
        return self.num_running / self.weight

    @property
    def num_waiting(self) -> int:
        return len(self.waiting_for_adapter) + len(self.ready)

    def outward_priority(self, sequence: "Sequence") -> int:
        """Return the priority that counts against other queues. A tenant's counts only within."""
        return 0 if self.is_tenant else sequence.order[0]


def service_after_prefill(sequence: "Sequence") -> float:
    """Return the service that its queue will have had once the rest of its prompt is computed."""
    queue = sequence.fair_queue
    return queue.served + (sequence.num_tokens - sequence.num_scheduled) / queue.weight


def merge_fairly(
    queues: Iterable[tuple[RequestQueue, float]], is_wanted: Callable[["Sequence"], bool]
) -> Iterator["Sequence"]:
    """Merge queues, each given with its service, as if each sequence were served when yielded.

    A queue ends at its first sequence that is not wanted. The caller may take the yielded sequence
    out of its queue.
    """
    heap = []
    for queue, served in queues:
        head = queue[0]
        if is_wanted(head):
            heap.append((head.fair_queue.outward_priority(head), served, head.order, 0, queue))
    if len(heap) == 1:
        only_queue = heap[0][-1]
        yield from takewhile(is_wanted, only_queue.copy())
        return

    heapq.heapify(heap)
    while heap:
        _, served, _, index, queue = heapq.heappop(heap)
        while index < len(queue) and is_wanted(queue[index]):
            sequence = queue[index]
            rank = (sequence.fair_queue.outward_priority(sequence), served, sequence.order)
            if heap and rank > heap[0][:3]:
                heapq.heappush(heap, (*rank, index, queue))
                break
            yield sequence
            served += sequence.num_tokens / sequence.fair_queue.weight
            if index < len(queue) and queue[index] is sequence:  # the caller left it there
                index += 1
