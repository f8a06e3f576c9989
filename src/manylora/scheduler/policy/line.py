"""Sequences that wait one behind the other."""

from bisect import bisect_left, bisect_right, insort

from manylora.scheduler.sequence import BY_ORDER, Sequence


class Line(list[Sequence]):
    """Waiting sequences, sorted by priority and then by arrival."""

    def add(self, sequence: Sequence) -> None:
        if self and sequence.order < self[-1].order:
            insort(self, sequence, key=BY_ORDER)
        else:
            self.append(sequence)

    def discard(self, sequence: Sequence) -> None:
        if self[0] is sequence:
            del self[0]
        else:
            del self[bisect_left(self, sequence.order, key=BY_ORDER)]

    def after(self, sequence: Sequence) -> Sequence | None:
        """Return the one that follows a sequence, which need not be in the line any more."""
        index = bisect_right(self, sequence.order, key=BY_ORDER)
        return self[index] if index < len(self) else None
