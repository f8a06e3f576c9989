"""Speculative decoding. A draft token joins a decoding step as one more span, in the same row.

The runner samples after each span as it always does, with the draw that belongs to that position.
A draft token is accepted if it equals the token sampled before it, so the output is what it would
have been without drafts.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from manylora.config.engine import Speculation
from manylora.scheduler.cache.manager import CacheManager
from manylora.scheduler.drafts.lookup import Drafter
from manylora.scheduler.plan import Limits, Result
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.step import ScheduledStep

_FIRST_DRAFT_LENGTH = 3
"""A sequence's drafts start this short, and grow while they are accepted."""
_LONGEST_BACKOFF = 64
"""The most steps to pause after rejected drafts, which then cost about one step in a hundred."""
_SEARCHES_PER_PAUSED_STEP = 4
_LONGEST_SEARCH_PAUSE = 7
"""Searches that find nothing grow rarer too: on a small model, the host's time is the step's."""


class Speculator:
    """Adds draft tokens to steps, verifies them, and backs off when they do not pay."""

    def __init__(self, settings: Speculation, limits: Limits, cache: CacheManager) -> None:
        self.num_drafted = 0
        self.num_accepted = 0
        self._cache = cache
        self._drafter = Drafter(settings)
        self._max_draft_length = settings.tokens
        self._max_spans = min(limits.max_speculative_batch, limits.rows, limits.step_tokens)
        self._next_draft_length: dict[Sequence, int] = {}
        self._backoff = 0
        self._steps_to_skip = 0
        self._num_empty_searches = 0

    def add_drafts(self, step: ScheduledStep) -> ScheduledStep:
        """Return the step with draft tokens in it, if it only decodes and has room for them."""
        sequences = step.ending
        only_decodes = len(step.plan.token_ids) == len(sequences) and not step.plan.scorings
        if not sequences or not only_decodes or 2 * len(sequences) > self._max_spans:
            return step
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return step

        room = self._max_spans // len(sequences) - 1
        drafts = [self._draft(sequence, room) for sequence in sequences]
        if not any(drafts):
            self._num_empty_searches += 1
            pause = self._num_empty_searches // _SEARCHES_PER_PAUSED_STEP
            self._steps_to_skip = min(pause, _LONGEST_SEARCH_PAUSE)
            return step
        self._num_empty_searches = 0
        step.plan.cache.pages.update(self._cache.take_changes().pages)
        return _with_drafts(step, drafts)

    def verify(self, step: ScheduledStep, result: Result) -> Iterator[int]:
        """Yield the indices of the result's tokens that stand.

        The caller commits each before it asks for the next, since any may finish its sequence.
        """
        first = 0
        total_accepted = 0
        for sequence, draft in step.drafts.items():
            yield first
            num_accepted = 0
            for token in draft:
                if sequence.finished or result.tokens[first + num_accepted] != [token]:
                    break
                num_accepted += 1
                sequence.num_scheduled += 1
                sequence.num_tokens += 1
                yield first + num_accepted
            if draft and not sequence.finished:
                if num_accepted == len(draft):
                    self._next_draft_length[sequence] = 2 * num_accepted
                else:
                    self._next_draft_length[sequence] = num_accepted + 2
            first += 1 + len(draft)
            total_accepted += num_accepted
            self.num_drafted += len(draft)
        self.num_accepted += total_accepted

        # A step with drafts cannot overlap the next, which every sequence in it pays for.
        if 4 * total_accepted >= len(step.drafts):
            self._backoff = 0
        else:
            self._backoff = min(max(1, 4 * self._backoff), _LONGEST_BACKOFF)
        self._steps_to_skip = self._backoff

    def finish(self, sequence: Sequence) -> None:
        """Forget a finished sequence, but let later drafts draw on its answer."""
        self._next_draft_length.pop(sequence, None)
        self._drafter.remember(sequence)

    def _draft(self, sequence: Sequence, room: int) -> list[int]:
        """Return at most `room` draft tokens for the sequence, with pages reserved for them."""
        # A token that only the device knows is drafted too, and then left out.
        num_in_flight = sequence.num_scheduled - len(sequence.tokens)
        most = min(
            self._max_draft_length,
            room,
            self._next_draft_length.get(sequence, _FIRST_DRAFT_LENGTH),
            sequence.max_length - sequence.num_tokens,
            # Masks and penalties depend on the tokens before, so drafts stop short of them.
            sequence.num_free_tokens - num_in_flight - 1,
        )
        if most < 1:
            return []
        draft = self._drafter.draft(sequence, most + num_in_flight)[num_in_flight:]
        stop = self._cache.reserve(sequence, sequence.num_scheduled + len(draft))
        return draft[: stop - sequence.num_scheduled]


def _with_drafts(step: ScheduledStep, drafts: list[list[int]]) -> ScheduledStep:
    """Return a decoding step in which each span is followed by one span for each draft token."""
    plan = step.plan
    token_ids = []
    ending = []
    for sequence, token, draft in zip(step.ending, plan.token_ids.tolist(), drafts, strict=True):
        token_ids += [token, *draft]
        ending += [sequence] * (1 + len(draft))
    sizes = np.array([1 + len(draft) for draft in drafts])
    stops = np.cumsum(sizes)
    spans = np.arange(len(token_ids))
    tokens_ahead = spans - np.repeat(stops - sizes, sizes)
    plan = replace(
        plan,
        token_ids=np.array(token_ids, np.int32),
        rows=np.repeat(plan.rows, sizes),
        starts=np.repeat(plan.starts, sizes) + tokens_ahead,
        counts=np.ones_like(spans),
        groups=[(digest, int(stops[stop - 1])) for digest, stop in plan.groups],
        ending=spans,
        logit_indices=None,
    )
    by_sequence = dict(zip(step.ending, drafts, strict=True))
    return ScheduledStep(plan, ending, scored=[], drafts=by_sequence)
