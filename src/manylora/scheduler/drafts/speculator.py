"""Speculative decoding: chooses the draft tokens that end a decoding step's spans.

The runner samples after every token, with the draw that belongs to that position. A draft token
stands if it equals the token sampled before it, so the output is what it would be without drafts.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from manylora.config.engine import Speculation
from manylora.scheduler.cache.manager import CacheManager
from manylora.scheduler.drafts.choice import Candidate, choose
from manylora.scheduler.drafts.head import HeadProposer
from manylora.scheduler.drafts.lookup import LookupProposer
from manylora.scheduler.drafts.proposals import Acceptance, Proposal, Proposer, Source
from manylora.scheduler.plan import Limits, Replay, Result
from manylora.scheduler.sequence import NO_ROW, Sequence, Span
from manylora.scheduler.step import NO_DRAFTS, Drafts, ScheduledStep

FollowGrammars = Callable[[list[Any], list[list[int]], int], list[tuple[list[int], frozenset[int]]]]
"""Given matchers, guesses and a length, returns the drafts that they allow, and what is forced."""

_GRAMMAR = Source("grammar", prior=0.6)
_LEAST_GUESS_RATE = 0.5
"""Under a grammar, a guess that is mostly wrong gives way to the grammar's own."""
_MOST_GRAMMARS = 8
"""Following one takes the host about 0.1 ms, so more would take longer than their drafts save."""
_LEAST_CHANCE = 0.15
"""Even where the device has room for a token, the host works for it."""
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
        self._second_place = limits.max_speculative_batch
        self._acceptance = Acceptance()
        self._head = HeadProposer(settings.head_tokens, self._acceptance)
        self._proposers: list[Proposer] = [LookupProposer(settings), self._head]
        self._has_head = limits.has_draft_head
        self._unscored: dict[Sequence, list[Proposal]] = {}
        self._latest = NO_DRAFTS
        """The latest drafts in flight."""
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
        self._fit_to_grammars(proposals, room)
        tokens, is_awaited = self._choose(proposals, room)
        num_from_head = self._ask_head(proposals, tokens, room) if self._has_head else 0
        if not tokens and not num_from_head:
            self._num_empty_searches += 1
            pause = self._num_empty_searches // _SEARCHES_PER_PAUSED_STEP
            self._steps_to_skip = min(pause, _LONGEST_SEARCH_PAUSE)
            return decodes, NO_DRAFTS

        self._num_empty_searches = 0
        if num_from_head:
            is_awaited = True  # the next drafts come with this step's result
        first_kept = 0 if self._latest.first_kept else self._second_place
        self._latest = Drafts(tokens, num_from_head, is_awaited, first_kept)
        spans = [(sequence, 1 + len(tokens.get(sequence, ()))) for sequence in sequences]
        return spans, self._latest

    def commit(self, step: ScheduledStep, result: Result, valid: list[int]) -> None:
        """Take back the drafts that did not stand, before any of the step's tokens is committed."""
        if step.drafts is NO_DRAFTS:
            return
        if step.drafts is self._latest:
            self._latest = NO_DRAFTS
        first_tokens = (step.plan.counts.cumsum() - step.plan.counts).tolist()
        for index in valid:
            sequence = step.ending[index]
            num_stood = len(result.tokens[index])
            if sequence in step.drafts.tokens:
                first_kept = step.drafts.first_kept + first_tokens[index]
                self._settle(sequence, len(step.drafts.tokens[sequence]), num_stood - 1, first_kept)
            if result.head_drafts:
                self._head.keep(sequence, result.head_drafts[index])

    def finish(self, sequence: Sequence) -> None:
        self._score(sequence)
        self._unscored.pop(sequence, None)
        for proposer in self._proposers:
            proposer.finish(sequence)

    def _settle(self, sequence: Sequence, drafted: int, accepted: int, first_kept: int) -> None:
        self.num_drafted += drafted
        self.num_accepted += accepted
        is_running = sequence.row != NO_ROW  # the next plan may have preempted it
        if accepted == drafted:
            if is_running:
                self._cache.keep_drafts(sequence)
            return
        start = len(sequence.tokens) - 1
        num_valid = 1 + accepted  # the span's first token is no draft
        sequence.num_tokens = len(sequence.tokens) + num_valid
        if is_running:
            sequence.num_scheduled = start + num_valid
            self._cache.roll_back(sequence, Replay(sequence.row, start, num_valid, first_kept))

    def _best_proposal(self, sequence: Sequence, room: int) -> Proposal:
        self._score(sequence)
        most = _proposal_length(sequence, room)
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

    def _fit_to_grammars(self, proposals: dict[Sequence, Proposal], room: int) -> None:
        """Cut proposals to what grammars allow, and add what they force."""
        constrained = [each for each in proposals if each.matcher and _has_grammar(each)]
        if not constrained or len(constrained) > _MOST_GRAMMARS or not self._follow_grammars:
            return
        for sequence in constrained:
            if self._acceptance.rate(sequence, proposals[sequence].source) < _LEAST_GUESS_RATE:
                proposals[sequence] = proposals[sequence]._replace(tokens=[])
        guesses = [proposals[each].tokens for each in constrained]
        most = max(_proposal_length(each, room) for each in constrained)
        followed = self._follow_grammars([each.matcher for each in constrained], guesses, most)
        for sequence, (tokens, forced) in zip(constrained, followed, strict=True):
            guess = proposals[sequence]
            proposal = guess._replace(tokens=tokens, forced=forced)
            if tokens[:1] != guess.tokens[:1]:
                # What ends a key is nearly sure, and what ends a string is not.
                source = Source(f"grammar {tokens[:1]}", _GRAMMAR.prior)
                proposal = proposal._replace(source=source)
                self._unscored[sequence].append(proposal)
            proposals[sequence] = proposal

    def _choose(
        self, proposals: dict[Sequence, Proposal], room: int
    ) -> tuple[dict[Sequence, list[int]], bool]:
        """Return the drafts that pay, with room reserved, and whether the next plan must wait."""
        count = len(proposals)
        # A token makes a step longer for all its sequences. This is twice what would break even.
        least = max(_LEAST_CHANCE, 2 * count / (self._most_tokens + count))
        candidates = {}
        for sequence, proposal in proposals.items():
            candidate = self._candidate(sequence, _in_vocabulary(sequence, proposal), room, least)
            if candidate:
                candidates[sequence] = candidate
        chosen, is_awaited = choose(candidates, count)
        drafts = {}
        for sequence in chosen:
            tokens = candidates[sequence].tokens
            length = self._cache.make_room_for_drafts(sequence, len(tokens))
            if length:
                drafts[sequence] = tokens[:length]
        return drafts, is_awaited

    def _candidate(
        self, sequence: Sequence, proposal: Proposal, room: int, least: float
    ) -> Candidate | None:
        """Return the tokens past those in flight that have the `least` chance, if there are any."""
        num_in_flight = sequence.num_in_flight
        drafts_in_flight = self._latest.tokens[sequence] if num_in_flight > 1 else []
        if proposal.tokens[: len(drafts_in_flight)] != drafts_in_flight:
            return None
        most = min(room, sequence.max_length - sequence.num_tokens - 1)
        if sequence.matcher:
            most = min(most, sequence.matcher.num_free_tokens - num_in_flight - 1)
        # Unless the drafts in flight stand, this span is void with any tokens.
        chances = self._acceptance.chances(sequence, proposal, num_given=len(drafts_in_flight))
        chances = chances[num_in_flight:]
        length = min(most, sum(chance >= least for chance in chances))
        if length < 1:
            return None
        tokens = proposal.tokens[num_in_flight:][:length]
        chance_to_go_on = chances[length] if length < len(chances) else 0.0
        return Candidate(tokens, sum(chances[:length]), chance_to_go_on)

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


def _proposal_length(sequence: Sequence, room: int) -> int:
    """A proposal starts with the tokens in flight, and ends with the one after the drafts."""
    return sequence.num_in_flight + room + 1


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
