"""Which drafts a step verifies, and whether the next step is planned before they are settled.

A plan that overlaps a step assumes that all its drafts stand. Where one does not, that sequence's
next span is void, and it alone loses a step. A plan that waits costs every sequence a little.
"""

from typing import NamedTuple

from manylora.scheduler.sequence import Sequence

_COST_OF_WAITING = 0.2
"""The share of a step for which a GPU idles meanwhile: less on a large model, more on a small."""
_LEAST_GAIN = 0.1
"""A step with drafts runs other kernels, so it must expect this many more tokens a sequence."""


class Candidate(NamedTuple):
    """The tokens that a sequence's span could end with."""

    tokens: list[int]
    gain: float
    """How many of them are expected to stand."""
    chance_to_go_on: float
    """That all stand and the token after them is as proposed, so that later drafts can too."""

    @property
    def gain_if_overlapped(self) -> float:
        return (1 + self.gain) / (2 - self.chance_to_go_on) - 1


def choose(candidates: dict[Sequence, Candidate], count: int) -> tuple[list[Sequence], bool]:
    """Return which of a step's `count` sequences draft, and whether the next plan waits."""
    worth_the_risk = [key for key, each in candidates.items() if each.gain_if_overlapped > 0]
    if_overlapped = sum(candidates[sequence].gain_if_overlapped for sequence in worth_the_risk)
    if_awaited = 0.0
    if 2 * len(candidates) >= count:  # a few sequences never make the others wait
        num_tokens = count + sum(each.gain for each in candidates.values())
        if_awaited = num_tokens / (1 + _COST_OF_WAITING) - count

    if max(if_overlapped, if_awaited) < _LEAST_GAIN * count:
        return [], False
    if if_awaited > if_overlapped:
        return list(candidates), True
    return worth_the_risk, False
