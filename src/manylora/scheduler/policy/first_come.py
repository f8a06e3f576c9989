"""The policy for a batch, whose caller waits for all of it."""

from collections.abc import Iterable, Iterator

from manylora.scheduler.policy.line import Line
from manylora.scheduler.sequence import BY_ORDER, Sequence, Span


class FirstCome:
    """Priority and then arrival decide, and a waiting sequence never preempts a running one."""

    has_tenants = False

    def __init__(self) -> None:
        self._line = Line()

    def enqueue(self, sequence: Sequence) -> None:
        self._line.add(sequence)

    def dequeue(self, sequence: Sequence) -> None:
        self._line.discard(sequence)

    def on_start(self, sequence: Sequence) -> None:
        pass

    def on_stop(self, sequence: Sequence) -> None:
        pass

    def order(self, limit: int) -> Iterator[Sequence]:
        return iter(self._line[:limit])

    def service(self, sequence: Sequence) -> float:
        return 0.0

    def may_join(self, sequence: Sequence, prompts: list[Span]) -> bool:
        return True

    def victim(self, candidates: Iterable[Sequence]) -> Sequence:
        return max(candidates, key=BY_ORDER)

    def victim_for(self, waiting: Sequence, candidates: Iterable[Sequence]) -> Sequence | None:
        return None

    def charge(self, decodes: list[Span], prompts: list[Span]) -> None:
        pass
