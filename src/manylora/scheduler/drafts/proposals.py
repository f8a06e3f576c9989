"""What sources of draft tokens propose, and how often each has been right."""

from collections import OrderedDict
from typing import NamedTuple, Protocol

from manylora.scheduler.sequence import Sequence

_KEPT_SHARE = 0.98
"""Each token that is seen leaves this much weight to the earlier ones."""
_MOST_RATES = 2**14


class Source(NamedTuple):
    name: str
    prior: float
    """The chance that a token is right, until some have been seen. It also tells sources apart."""
    weight: int = 2
    """The prior weighs as much as this many tokens that were seen."""


class Proposal(NamedTuple):
    start: int
    """The position of the first token."""
    tokens: list[int]
    source: Source
    forced: frozenset[int] = frozenset()
    """The indices of the tokens that a grammar makes sure of, if those before are right."""


class Proposer(Protocol):
    def propose(self, sequence: Sequence, most: int) -> Proposal | None:
        """Guess up to `most` tokens after the sequence's committed ones."""

    def finish(self, sequence: Sequence) -> None:
        """Hear that the sequence has ended."""


class Acceptance:
    """Each source's recent share of right tokens, for each owner.

    A proposal is scored by what the sequence goes on to write, whether or not it was verified. So a
    poor source costs no step, and is noticed when it gets better.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[tuple, tuple[float, float]] = OrderedDict()

    def rate(self, sequence: Sequence, source: Source) -> float:
        right, seen = self._counts.get((owner_of(sequence), source), (0.0, 0.0))
        return (right + source.weight * source.prior) / (seen + source.weight)

    def chances(self, sequence: Sequence, proposal: Proposal, num_given: int) -> list[float]:
        """Return each token's chance to be right with all before it, given the first few."""
        rate = self.rate(sequence, proposal.source)
        chances = []
        chance = 1.0
        for index in range(len(proposal.tokens)):
            if index >= num_given and index not in proposal.forced:
                chance *= rate
            chances.append(chance)
        return chances

    def score(self, sequence: Sequence, proposal: Proposal) -> None:
        key = owner_of(sequence), proposal.source
        right, seen = self._counts.pop(key, (0.0, 0.0))
        written = sequence.tokens[proposal.start : proposal.start + len(proposal.tokens)]
        for index, token in enumerate(written):
            is_right = token == proposal.tokens[index]
            if index not in proposal.forced:
                right = _KEPT_SHARE * right + is_right
                seen = _KEPT_SHARE * seen + 1
            if not is_right:
                break
        self._counts[key] = right, seen
        if len(self._counts) > _MOST_RATES:
            self._counts.popitem(last=False)


def owner_of(sequence: Sequence) -> tuple:
    """Return who may learn from a sequence. Timing would tell other tenants and salts of it."""
    return sequence.digest, sequence.request.tenant, sequence.request.cache_salt
