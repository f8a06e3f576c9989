"""Turns the spans that the scheduler has chosen into a plan for the runner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, cast

import numpy as np

from manylora.protocol import Pooling, PromptImage
from manylora.scheduler.plan import (
    LAST_SAMPLED,
    CacheChanges,
    EarlyEncoding,
    Limits,
    Plan,
    PlannedImage,
    Readout,
    Scoring,
)
from manylora.scheduler.sequence import Sequence, Span


class Drafts(NamedTuple):
    """What speculation adds to a step that only decodes."""

    tokens: Mapping[Sequence, list[int]] = MappingProxyType({})
    num_from_head: int = 0
    """How many tokens the head is to guess for the next step."""
    is_awaited: bool = False
    """Whether the next step is planned only from this one's result."""
    first_kept: int = 0
    """See `Plan.first_kept`."""


NO_DRAFTS = Drafts()


@dataclass(frozen=True)
class ScheduledStep:
    """A plan, and the sequences that its result belongs to."""

    plan: Plan
    ending: list[Sequence]
    """The sequence of each of the plan's ending spans."""
    scored: list[Sequence]
    """The sequence of each of the plan's scorings."""
    drafts: Drafts = NO_DRAFTS

    def valid_endings(self) -> list[int]:
        """Return the indices in `ending` whose tokens count, once the step before is committed.

        A span that starts past its sequence's tokens is void: it followed a rejected draft.
        """
        starts = self.plan.starts[self.plan.ending].tolist()
        return [
            index
            for index, sequence in enumerate(self.ending)
            if not sequence.finished and starts[index] < len(sequence.tokens)
        ]


def build_step(
    spans: list[Span],
    drafts: Drafts,
    arena_offset: Callable[[str], int],
    changes: CacheChanges,
    limits: Limits,
) -> ScheduledStep:
    """Lay the spans out as one flat batch, and count their tokens as scheduled."""
    readout = limits.readout
    early_encoding = None
    if not spans[-1][1]:  # an empty span has used up the budget, so it comes last
        early_encoding = _plan_early_encoding(spans[-1][0])
        spans = spans[:-1]
    spans, groups = _order_by_adapter(spans, arena_offset)
    starts = np.array([sequence.num_scheduled for sequence, _ in spans])
    counts = [count for _, count in spans]
    token_ids = np.full(sum(counts), LAST_SAMPLED, np.int32)
    token_view = token_ids.view(np.uint32).data  # quicker to fill than the array itself

    ending_spans = []
    to_score = []
    images: list[PlannedImage] = []
    rotary_shifts = {}
    offset = 0  # of the span in the flat batch
    for index, (sequence, count) in enumerate(spans):
        start = sequence.num_scheduled
        stop = start + count
        if sequence in drafts.tokens:
            sequence.num_tokens = stop
            token_ids[offset + 1 : offset + count] = drafts.tokens[sequence]
        sequence.num_scheduled = stop
        if start < len(sequence.tokens):
            known = sequence.tokens[start:stop]
            token_view[offset : offset + len(known)] = known
            if sequence.num_unscored:
                to_score.append((sequence, start, offset))
        if sequence.request.images:
            rotary_shifts[sequence.row] = _plan_images(sequence, start, stop, images)
        if stop == sequence.num_tokens:
            sequence.num_tokens += 1
            ending_spans.append(index)
        offset += count

    span_counts = np.array(counts, np.int64)
    ending = np.array(ending_spans, np.int64)
    scored, scorings, scored_indices = _plan_scorings(to_score, len(ending))
    pooling: list[Pooling] = []
    if readout is not Readout.LAST_TOKEN:
        pooling = cast(list[Pooling], [sequence.request.params for sequence, _ in spans])
    logit_indices = None
    if not drafts.tokens:
        logit_indices = _logit_indices(readout, offset, span_counts, ending, scored_indices)
    plan = Plan(
        token_ids=token_ids,
        rows=np.array([sequence.row for sequence, _ in spans]),
        starts=starts,
        counts=span_counts,
        groups=groups,
        ending=ending,
        logit_indices=logit_indices,
        cache=changes,
        scorings=scorings,
        pooling=pooling,
        images=images,
        early_encoding=early_encoding,
        rotary_shifts=rotary_shifts,
        verifies=bool(drafts.tokens),
        first_kept=drafts.first_kept,
        num_head_drafts=drafts.num_from_head,
        following_tokens=_following_tokens(spans) if limits.looks_ahead else None,
    )
    return ScheduledStep(plan, [spans[index][0] for index in ending_spans], scored, drafts)


def _following_tokens(spans: list[Span]) -> np.ndarray:
    tokens = np.full(len(spans), LAST_SAMPLED, np.int32)
    for index, (sequence, _) in enumerate(spans):
        if sequence.num_scheduled < len(sequence.tokens):
            tokens[index] = sequence.tokens[sequence.num_scheduled]
    return tokens


def _order_by_adapter(
    spans: list[Span], arena_offset: Callable[[str], int]
) -> tuple[list[Span], list[tuple[str | None, int]]]:
    """Return the spans and `Plan.groups`: the base model first, then adapters in arena order."""
    by_adapter: dict[str | None, list[Span]] = {}
    for span in spans:
        sequence = span[0]
        segment = sequence.segments[-1]  # where nearly every span is, which saves a call
        if sequence.num_scheduled < segment.start:
            segment = sequence.segment_at(sequence.num_scheduled)
        by_adapter.setdefault(segment.digest, []).append(span)

    ordered: list[Span] = []
    groups = []
    for digest in sorted(by_adapter, key=lambda digest: arena_offset(digest) if digest else -1):
        ordered += by_adapter[digest]
        groups.append((digest, len(ordered)))
    return ordered, groups


def _plan_images(sequence: Sequence, start: int, stop: int, planned: list[PlannedImage]) -> int:
    """Add the images that a span reaches to `planned`. Return the rotary shift of earlier ones."""
    rotary_shift = 0
    for segment in sequence.segments:
        if segment.image is None:
            continue
        if segment.image.stop <= start:
            rotary_shift += segment.rotary_shift
        elif segment.start < stop:
            planned.append(_planned(sequence, segment.image))
    return rotary_shift


def _plan_early_encoding(sequence: Sequence) -> EarlyEncoding:
    segment = sequence.segment_at(sequence.num_scheduled)
    assert segment.image
    return EarlyEncoding(_planned(sequence, segment.image), segment.digest, sequence.share_paid)


def _planned(sequence: Sequence, image: PromptImage) -> PlannedImage:
    request = sequence.request
    return PlannedImage(sequence.row, image, (request.tenant, request.cache_salt))


def _plan_scorings(
    to_score: list[tuple[Sequence, int, int]], first: int
) -> tuple[list[Sequence], list[Scoring], list[np.ndarray]]:
    """Plan the prompt logprobs of spans, each given as its sequence, start and batch offset.

    Returns the sequences that get some, their scorings, and the tokens of the flat batch that
    each scoring reads. Those will follow `first` others in `Plan.logit_indices`.
    """
    scored = []
    scorings = []
    indices = []
    for sequence, start, offset in to_score:
        # After a preemption, the span's first logprobs may be known already.
        num_scored = sequence.num_prompt_tokens - 1 - sequence.num_unscored
        stop = min(sequence.num_scheduled + 1, sequence.num_prompt_tokens)
        targets = np.array(sequence.tokens[num_scored + 1 : stop], np.int32)
        if not len(targets):
            continue
        sequence.num_unscored -= len(targets)
        top = sequence.sampling.prompt_logprobs or 0
        scored.append(sequence)
        scorings.append(Scoring(first, targets, top, sequence.segment_at(start).digest))
        indices.append(offset + num_scored - start + np.arange(len(targets)))
        first += len(targets)
    return scored, scorings, indices


def _logit_indices(
    readout: Readout,
    num_tokens: int,
    counts: np.ndarray,
    ending: np.ndarray,
    scored_indices: list[np.ndarray],
) -> np.ndarray | None:
    if readout is Readout.ALL_TOKENS:
        return None
    if readout is Readout.FIRST_TOKEN:
        return np.cumsum(counts) - counts
    if len(ending) == num_tokens and not scored_indices:
        return None  # every token is decoded
    last_tokens = np.cumsum(counts)[ending] - 1
    return np.concatenate([last_tokens, *scored_indices])
