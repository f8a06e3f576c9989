"""What the scheduler asks of a policy."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from manylora.scheduler.sequence import Sequence, Span


class Policy(Protocol):
    """Decides who goes next and who gives way. It owns no memory, and starts nothing itself."""

    has_tenants: bool
    """Whether a tenant may arrive at any time, and must not wait for more than a step."""

    def enqueue(self, sequence: Sequence) -> None:
        """Put a sequence in line. Its `order` must not change until it is dequeued."""

    def dequeue(self, sequence: Sequence) -> None:
        """Take a sequence out of line."""

    def on_start(self, sequence: Sequence) -> None:
        """Note that a sequence has its row and pages. It is dequeued next."""

    def on_stop(self, sequence: Sequence) -> None:
        """Note that a sequence is about to give up its row and pages."""

    def order(self, limit: int) -> Iterator[Sequence]:
        """Yield up to `limit` waiting sequences, the next to start first.

        The caller may start each, and preempt others, before it asks for the next.
        """

    def service(self, sequence: Sequence) -> float:
        """Return what the sequence's group has had. The prompt with the least is computed first."""

    def may_join(self, sequence: Sequence, prompts: list[Span]) -> bool:
        """Return whether a prompt may join the others in the step that is being planned."""

    def victim(self, candidates: Iterable[Sequence]) -> Sequence:
        """Return the candidate that gives way when running sequences have run out of pages."""

    def victim_for(self, waiting: Sequence, candidates: Iterable[Sequence]) -> Sequence | None:
        """Return a candidate that must give way to a waiting sequence, if any must."""

    def charge(self, decodes: list[Span], prompts: list[Span]) -> None:
        """Account for a step that has been planned."""
