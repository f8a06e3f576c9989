from collections.abc import Mapping
from dataclasses import dataclass, field

from manylora.scheduler.plan import Plan
from manylora.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Step:
    """A plan, and the sequences that its result belongs to."""

    plan: Plan
    ending: list[Sequence]
    scored: list[Sequence]
    drafts: Mapping[Sequence, list[int]] = field(default_factory=dict)
    """If it has any, lengths are unknown until it is committed, and no other step may be planned
    before that.
    """
