"""Speculative decoding. A guess joins a decoding step as one more span of one token, in its
sequence's row.

The runner samples after each as it always does, with the draw that belongs to that position. A
guess stands if it equals the token sampled before it, so the output is what it would have been
without guesses.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from manylora.config.engine import Speculation
from manylora.scheduler.cache.manager import Cache
from manylora.scheduler.drafts.lookup import Drafter
from manylora.scheduler.plan import Limits, Result
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.step import Step

_FIRST_GUESSES = 3
_LONGEST_PAUSE = 64
"""In steps. Guesses that fail then cost about one step in a hundred."""
_SEARCHES_EACH_PAUSE, _LONGEST_SEARCH_PAUSE = 4, 7
"""Searches that find nothing grow rarer too: on a small model, the host's time is the step's."""


class Speculator:
    def __init__(self, settings: Speculation, limits: Limits, cache: Cache) -> None:
        self._most, self._cache, self._drafter = settings.tokens, cache, Drafter(settings)
        self._spans = min(limits.max_speculative_batch, limits.rows, limits.step_tokens)
        self._lengths: dict[Sequence, int] = {}
        self._pause = self._paused = self._fruitless = 0
        self.guessed = self.accepted = 0

    def widen(self, step: Step) -> Step:
        """The step with guesses in it, if it only decodes and has room for them."""
        plan, sequences = step.plan, step.ending
        if (
            len(plan.token_ids) > len(sequences)
            or plan.scorings
            or 2 * len(sequences) > self._spans
        ):
            return step
        if self._paused:
            self._paused -= 1
            return step
        drafts = [
            self._draft(sequence, self._spans // len(sequences) - 1) for sequence in sequences
        ]
        self._fruitless = 0 if any(drafts) else self._fruitless + 1
        if self._fruitless:
            self._paused = min(self._fruitless // _SEARCHES_EACH_PAUSE, _LONGEST_SEARCH_PAUSE)
            return step
        plan.cache.pages.update(self._cache.take_changes().pages)
        sizes = np.array([1 + len(draft) for draft in drafts])
        stops = np.cumsum(sizes)
        ahead = np.arange(stops[-1]) - np.repeat(stops - sizes, sizes)
        ids = [
            token
            for first, draft in zip(plan.token_ids.tolist(), drafts, strict=True)
            for token in (first, *draft)
        ]
        wide = replace(
            plan,
            token_ids=np.array(ids, np.int32),
            rows=np.repeat(plan.rows, sizes),
            starts=np.repeat(plan.starts, sizes) + ahead,
            counts=np.ones_like(ahead),
            groups=[(digest, int(stops[stop - 1])) for digest, stop in plan.groups],
            ending=np.arange(len(ahead)),
        )
        ending = [
            sequence for sequence, size in zip(sequences, sizes, strict=True) for _ in range(size)
        ]
        return Step(wide, ending, [], dict(zip(sequences, drafts, strict=True)))

    def verify(self, step: Step, result: Result) -> Iterator[int]:
        """The places in the result that count.

        The caller commits each before it asks for the next.
        """
        first = gained = 0
        for sequence, draft in step.drafts.items():
            yield first
            right = 0
            while (
                right < len(draft)
                and not sequence.finished
                and result.tokens[first + right] == [draft[right]]
            ):
                right += 1
                sequence.launched += 1
                sequence.length += 1
                yield first + right
            if draft and not sequence.finished:
                self._lengths[sequence] = 2 * right if right == len(draft) else right + 2
            first, gained = first + 1 + len(draft), gained + right
            self.guessed += len(draft)
        self.accepted += gained
        # A step with guesses cannot overlap the next, which every sequence in it pays for.
        self._pause = (
            0 if 4 * gained >= len(step.drafts) else min(max(1, 4 * self._pause), _LONGEST_PAUSE)
        )
        self._paused = self._pause

    def finish(self, sequence: Sequence) -> None:
        self._lengths.pop(sequence, None)
        self._drafter.remember(sequence)

    def _draft(self, sequence: Sequence, room: int) -> list[int]:
        """Masks and penalties depend on the tokens before, so guesses stop short of them."""
        # A token that only the device knows is guessed too.
        in_flight = sequence.launched - len(sequence.tokens)
        most = min(
            self._most,
            room,
            self._lengths.get(sequence, _FIRST_GUESSES),
            sequence.limit - sequence.length,
            sequence.num_free_tokens - in_flight - 1,
        )
        if most < 1:
            return []
        draft = self._drafter.draft(sequence, most + in_flight)[in_flight:]
        return draft[
            : self._cache.reserve(sequence, sequence.launched + len(draft)) - sequence.launched
        ]
