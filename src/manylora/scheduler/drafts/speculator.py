"""Speculative decoding: chooses the draft tokens that end a decoding step's spans.

The runner samples after every token, with the draw that belongs to that position. A draft token
stands if it equals the token sampled before it, so the output is what it would be without drafts.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from manylora.config.engine import Speculation
from manylora.scheduler.cache.manager import CacheManager
from manylora.scheduler.drafts.head import HeadProposer
from manylora.scheduler.drafts.lookup import LookupProposer
from manylora.scheduler.drafts.proposals import Acceptance, Proposal, Proposer, Source
from manylora.scheduler.plan import Limits, Replay, Result
from manylora.scheduler.sequence import Sequence, Span
from manylora.scheduler.step import NO_DRAFTS, Drafts, ScheduledStep

FollowGrammars = Callable[[list[Any], list[list[int]], int], list[tuple[list[int], frozenset[int]]]]
"""Given matchers, guesses and a length, returns the drafts that they allow, and what is forced."""

_GRAMMAR = Source("grammar", prior=0.5)
_LEAST_CHANCE = 0.15
"""Even where the device has room for a token, the host works for it."""
_LEAST_GAIN = 0.25
"""The tokens that a step must expect for each sequence, since it cannot overlap the next."""
_SEARCHES_PER_PAUSED_STEP = 4
_LONGEST_SEARCH_PAUSE = 7
"""Searches that lead to no draft grow rarer: on a small model, the host's time is the step's."""


class Speculator:
    def __init__(
        self,
        settings: Speculation,
        limits: Limits,
        cache: CacheManager,
        follow_grammars: FollowGrammars | None,
    ) -> None:
        self.num_drafted = 0
        self.num_accepted = 0
        self._cache = cache
        self._follow_grammars = follow_grammars
        self._longest_draft = settings.tokens
        self._most_tokens = min(limits.max_speculative_batch, limits.step_tokens)
        self._acceptance = Acceptance()
        self._head = HeadProposer(settings.head_tokens * limits.has_draft_head, self._acceptance)
        self._proposers: list[Proposer] = [LookupProposer(settings), self._head]
        self._has_head = limits.has_draft_head
        self._unscored: dict[Sequence, list[Proposal]] = {}
        self._steps_to_skip = 0
        self._num_empty_searches = 0

    def add_drafts(self, decodes: list[Span]) -> tuple[list[Span], Drafts]:
        """Return the spans of a step that only decodes, lengthened by the drafts that pay."""
        sequences = [sequence for sequence, _ in decodes]
        room = min(self._longest_draft, self._most_tokens // len(sequences) - 1)
        if room < 1 or any(sequence.num_unscored for sequence in sequences):
            return decodes, NO_DRAFTS
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return decodes, NO_DRAFTS

        proposals = {sequence: self._best_proposal(sequence, room) for sequence in sequences}
        has_grammars = self._fit_to_grammars(proposals, room)
        tokens = self._choose(proposals, room)
        num_from_head = self._ask_head(proposals, tokens, room) if self._has_head else 0
        if tokens or num_from_head:
            self._num_empty_searches = 0
        else:
            self._num_empty_searches += 1
            pause = self._num_empty_searches // _SEARCHES_PER_PAUSED_STEP
            self._steps_to_skip = min(pause, _LONGEST_SEARCH_PAUSE)
        is_awaited = bool(tokens or num_from_head or has_grammars)
        spans = [(sequence, 1 + len(tokens.get(sequence, ()))) for sequence in sequences]
        return spans, Drafts(tokens, num_from_head, is_awaited)

    def commit(self, step: ScheduledStep, result: Result) -> None:
        """Count the drafts that stood as computed, before any of the step's tokens is committed."""
        if not step.drafts.is_awaited:
            return
        first_tokens = (step.plan.counts.cumsum() - step.plan.counts).tolist()
        for index, sequence in enumerate(step.ending):
            if sequence.finished:
                continue
            if sequence in step.drafts.tokens:
                num_drafted = len(step.drafts.tokens[sequence])
                num_accepted = len(result.tokens[index]) - 1
                self._settle(sequence, num_drafted, num_accepted, first_tokens[index])
            if result.head_drafts:
                self._head.keep(sequence, result.head_drafts[index])

    def finish(self, sequence: Sequence) -> None:
        self._score(sequence)
        self._unscored.pop(sequence, None)
        for proposer in self._proposers:
            proposer.finish(sequence)

    def _settle(self, sequence: Sequence, drafted: int, accepted: int, first_token: int) -> None:
        replay = None
        if accepted < drafted:
            replay = Replay(sequence.row, sequence.num_scheduled - 1, 1 + accepted, first_token)
        self._cache.settle_drafts(sequence, replay)
        sequence.num_scheduled += accepted
        sequence.num_tokens += accepted
        self.num_drafted += drafted
        self.num_accepted += accepted

    def _best_proposal(self, sequence: Sequence, room: int) -> Proposal:
        self._score(sequence)
        # A token that only the device knows is guessed too, and then left out.
        most = room + sequence.num_tokens - len(sequence.tokens)
        found = [proposer.propose(sequence, most) for proposer in self._proposers]
        proposals = [proposal for proposal in found if proposal and proposal.tokens]
        self._unscored.setdefault(sequence, []).extend(proposals)
        return max(
            proposals,
            key=lambda proposal: self._acceptance.rate(sequence, proposal.source),
            default=Proposal(len(sequence.tokens), [], _GRAMMAR),
        )

    def _score(self, sequence: Sequence) -> None:
        """Score the proposals whose first token the sequence has reached."""
        proposals = self._unscored.get(sequence, [])
        while proposals and proposals[0].start < len(sequence.tokens):
            self._acceptance.score(sequence, proposals.pop(0))

    def _fit_to_grammars(self, proposals: dict[Sequence, Proposal], room: int) -> bool:
        """Cut proposals to what grammars allow, and add what they force. Return if any has one."""
        constrained = [each for each in proposals if each.matcher and _has_grammar(each)]
        known = [each for each in constrained if each.num_tokens == len(each.tokens)]
        if known and self._follow_grammars:
            guesses = [proposals[each].tokens for each in known]
            followed = self._follow_grammars([each.matcher for each in known], guesses, room)
            for sequence, (tokens, forced) in zip(known, followed, strict=True):
                guess = proposals[sequence]
                proposal = guess._replace(tokens=tokens, forced=forced)
                if tokens[:1] != guess.tokens[:1]:
                    proposal = proposal._replace(source=_GRAMMAR)
                    self._unscored[sequence].append(proposal)
                proposals[sequence] = proposal
        return bool(constrained)

    def _choose(self, proposals: dict[Sequence, Proposal], room: int) -> dict[Sequence, list[int]]:
        """Return the tokens that are likely enough to pay for their place, with room reserved."""
        count = len(proposals)
        # A token makes a step longer for all its sequences. This is twice what would break even.
        least = max(_LEAST_CHANCE, 2 * count / (self._most_tokens + count))
        wanted = {}
        gain = 0.0
        for sequence, proposal in proposals.items():
            num_in_flight = sequence.num_tokens - len(sequence.tokens)
            most = min(room, sequence.max_length - sequence.num_tokens - 1)
            if sequence.matcher:
                most = min(most, sequence.matcher.num_free_tokens - num_in_flight - 1)
            all_chances = self._acceptance.chances(sequence, _in_vocabulary(sequence, proposal))
            likely = list(takewhile(lambda chance: chance >= least, all_chances))
            chances = likely[num_in_flight:][: max(most, 0)]
            wanted[sequence] = proposal.tokens[num_in_flight:][: len(chances)]
            gain += sum(chances)
        if gain < _LEAST_GAIN * count:
            return {}
        drafts = {}
        for sequence, tokens in wanted.items():
            length = self._cache.make_room_for_drafts(sequence, len(tokens))
            if length:
                drafts[sequence] = tokens[:length]
        return drafts

    def _ask_head(
        self, proposals: dict[Sequence, Proposal], drafts: dict[Sequence, list[int]], room: int
    ) -> int:
        """Return how many tokens the head is to guess after this step, with pages for them."""
        other_rates = dict.fromkeys(proposals, 0.0)
        for sequence in drafts:
            other_rates[sequence] = self._acceptance.rate(sequence, proposals[sequence].source)
        count = min(room, self._head.count_wanted(other_rates))
        for sequence in proposals:
            stop = sequence.num_tokens + len(drafts.get(sequence, ()))
            count = min(count, sequence.max_length - stop)
            if count < 1 or not self._cache.reserve(sequence, stop + count - 1):
                return 0
        return count


def _in_vocabulary(sequence: Sequence, proposal: Proposal) -> Proposal:
    """An assistant or a tokenizer may have tokens that an adapter's embedding lacks."""
    adapter = sequence.request.adapter
    if adapter is None:
        return proposal
    known = takewhile(lambda token: token < adapter.vocab_size, proposal.tokens)
    return proposal._replace(tokens=list(known))


def _has_grammar(sequence: Sequence) -> bool:
    grammar = sequence.sampling.grammar
    return bool(grammar and grammar.source)
