"""How far a prompt advances in a step, given its segments and what is left of the budget."""

from collections.abc import Iterable

from manylora.scheduler.budget import StepBudget
from manylora.scheduler.plan import Limits
from manylora.scheduler.segments import Segment, cut_span
from manylora.scheduler.sequence import Sequence, Span


def take_span(sequence: Sequence, budget: StepBudget, running: Iterable[Sequence]) -> int:
    """Spend the budget on the sequence's next span, and return how many tokens that has.

    A span has one adapter, and pays for each segment that it starts. It is empty only if the step's
    time went into a segment that costs more than a whole step.
    """
    start = sequence.num_scheduled
    stop = min(sequence.num_tokens, sequence.num_allocated)
    digest = sequence.segment_at(start).digest
    position = start
    for segment in sequence.segments:
        if not start <= segment.start < stop:
            continue
        if budget and segment.start > position:
            position += budget.take(segment.start - position, position)
        is_other_adapter = segment.digest != digest
        is_stopped = not budget or segment.start > position or is_other_adapter
        if position > start and is_stopped:
            stop = position
            break
        if segment.cost:
            # What it still costs would hold up the streams, so it waits for a later step.
            if segment.cost * (1 - sequence.share_paid) > budget.step_time:
                if position == start:
                    _pay_in_part(sequence, segment, budget, running)
                stop = position
                break
            # The first token goes with the cost, so that no later step pays it again.
            position += budget.take(1, position)
            budget.spend(segment.cost * (1 - sequence.share_paid))
            sequence.share_paid = 0.0
    if budget and position < stop:
        position += budget.take(stop - position, position)
    return cut_span(sequence.segments, start, position) - start


def fits_whole(sequence: Sequence, spans: list[Span], budget: StepBudget, limits: Limits) -> bool:
    """Return whether all of a sequence fits in a step beside these spans."""
    if sequence.num_tokens > budget.tokens or len(spans) >= limits.rows:
        return False
    own = sequence.request.images
    others = (image for each, _ in spans for image in each.request.images)
    return not own or limits.images.fit_in_step([*own, *others])


def _pay_in_part(
    sequence: Sequence, segment: Segment, budget: StepBudget, running: Iterable[Sequence]
) -> None:
    """Put the rest of the step's time toward a segment's cost.

    The runner keeps one image half encoded, so any other sequence must begin paying again.
    """
    for other in running:
        if other is not sequence:
            other.share_paid = 0.0
    sequence.share_paid += budget.time / segment.cost
    budget.spend(budget.time)
