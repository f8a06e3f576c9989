"""Drafts from the model's own head, which the runner makes at the end of a step."""

from manylora.scheduler.drafts.proposals import Acceptance, Proposal, Source
from manylora.scheduler.sequence import Sequence

HEAD = Source("head", prior=0.7, weight=12)
"""It is scored only when it is asked, so a few misses must not silence it."""
_LEAST_GAIN = 0.25
"""A guess must gain a sequence this many tokens: it reads the whole vocabulary's weights."""
_FIXED_COST = 0.4
"""All guesses together must gain this much more, since the next step waits for them."""
_STEPS_BETWEEN_TRIALS = 32
"""A head that does not pay guesses one token this rarely, to be noticed when it would."""


class HeadProposer:
    def __init__(self, most: int, acceptance: Acceptance) -> None:
        self._most = most
        self._acceptance = acceptance
        self._latest: dict[Sequence, Proposal] = {}
        self._idle_steps = 0

    def keep(self, sequence: Sequence, tokens: list[int]) -> None:
        """Keep guesses for what follows the tokens that the sequence is about to commit."""
        self._latest[sequence] = Proposal(sequence.num_tokens, tokens, HEAD)

    def propose(self, sequence: Sequence, most: int) -> Proposal | None:
        proposal = self._latest.pop(sequence, None)
        if proposal is None or proposal.start != len(sequence.tokens):
            return None
        return proposal._replace(tokens=proposal.tokens[:most])

    def finish(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)

    def count_wanted(self, other_rates: dict[Sequence, float]) -> int:
        """Return how many guesses pay, given each sequence's rate with its other drafts."""
        rates = []
        for sequence, other_rate in other_rates.items():
            rate = self._acceptance.rate(sequence, HEAD)
            if rate >= other_rate:
                rates.append(rate)
        least = _LEAST_GAIN * len(other_rates)
        gains = [sum(rate**count for rate in rates) for count in range(1, self._most + 1)]
        wanted = sum(gain >= least for gain in gains)
        if sum(gains[:wanted]) < wanted * least + _FIXED_COST * len(other_rates):
            wanted = 0
        self._idle_steps = 0 if wanted else self._idle_steps + 1
        if self._idle_steps == _STEPS_BETWEEN_TRIALS:
            self._idle_steps = 0
            return 1
        return wanted
