"""A flow is one party to fair scheduling: a tenant, or else a gateway's fairness id, or else an
adapter.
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

ORDER = attrgetter("order")


class RequestQueue(list["Sequence"]):
    """Waiting sequences, the most urgent first."""

    tokens = 0

    def add(self, sequence: "Sequence") -> None:
        if self and sequence.order < self[-1].order:
            insort(self, sequence, key=ORDER)
        else:
            self.append(sequence)
        self.tokens += sequence.prompt_length

    def discard(self, sequence: "Sequence") -> None:
        del self[0 if self[0] is sequence else bisect_left(self, sequence.order, key=ORDER)]
        self.tokens -= sequence.prompt_length


@dataclass(eq=False, slots=True)
class FairQueue:
    key: object = None
    is_tenant: bool = False
    weight: float = 1.0
    served: float = 0.0
    """Tokens computed for it, divided by its weight."""
    cold: RequestQueue = field(default_factory=RequestQueue)
    warm: RequestQueue = field(default_factory=RequestQueue)
    """These hold their adapters, which may still be on the way."""
    running: int = 0

    @property
    def share(self) -> float:
        """Its rows, divided by its weight."""
        return self.running / self.weight

    def band(self, sequence: "Sequence") -> int:
        """The priority that counts against other flows. A tenant's counts only within it."""
        return 0 if self.is_tenant else sequence.order[0]


def service_after(sequence: "Sequence") -> float:
    """What its flow will have been served, once the rest of its prompt is computed."""
    return sequence.flow.served + (sequence.length - sequence.launched) / sequence.flow.weight


def in_turn(
    lines: Iterable[tuple[RequestQueue, float]], wanted: Callable[["Sequence"], bool]
) -> Iterator["Sequence"]:
    """Merge lines, each given with its flow's service so far, as if every sequence were served when
    it is yielded.

    A line ends at its first sequence that is not wanted. The caller may take the yielded sequence
    out of its line.
    """
    heap = [
        (line[0].flow.band(line[0]), served, line[0].order, 0, line)
        for line, served in lines
        if wanted(line[0])
    ]
    if len(heap) == 1:
        yield from takewhile(wanted, heap.pop()[-1].copy())
    heapq.heapify(heap)
    while heap:
        _, served, _, place, line = heapq.heappop(heap)
        while place < len(line) and wanted(sequence := line[place]):
            if (
                heap
                and (rank := (sequence.flow.band(sequence), served, sequence.order)) > heap[0][:3]
            ):
                heapq.heappush(heap, (*rank, place, line))
                break
            yield sequence
            served += sequence.length / sequence.flow.weight
            place += place < len(line) and line[place] is sequence
