"""Continuous batching, with chunked prefill, prefix caching and preemption.

A request waits for room for its adapter, then for a row and pages, and then runs. There are no
prefill and decode phases: each step lets `num_scheduled` catch up with `num_tokens`.

A plan is made while the step before it is still in flight, so planning never reads a sampled token.
Memory is handed on as soon as its owner finishes, because the runner orders each use after the
steps that were launched before it.
"""

import itertools
import random
import time
from collections.abc import Iterator

import numpy as np

from manylora.config.engine import PAGE_TOKENS, Speculation
from manylora.errors import ManyloraError
from manylora.protocol import FinishReason, Request, Stats, Update
from manylora.scheduler.budget import StepBudget
from manylora.scheduler.cache.manager import CacheAdmission, CacheManager
from manylora.scheduler.commit import Committer
from manylora.scheduler.drafts.speculator import FollowGrammars, Speculator
from manylora.scheduler.plan import Limits, Readout, Result
from manylora.scheduler.policy.fair_share import FairShare
from manylora.scheduler.policy.first_come import FirstCome
from manylora.scheduler.policy.interface import Policy
from manylora.scheduler.prefetch import AdapterPrefetcher
from manylora.scheduler.queue import SchedulerQueue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sampling import SamplingInputs, SamplingTable
from manylora.scheduler.sequence import NO_ROW, Sequence, Span, TokenConstraint
from manylora.scheduler.spans import fits_whole, take_span
from manylora.scheduler.step import NO_DRAFTS, ScheduledStep, build_step

_LONG_STEP_TOKENS = 4096
"""A step of this many tokens counts as long, on a device with no measured prefill budget."""


class Scheduler:
    """Makes each step with `plan`, and takes in its result with `commit`."""

    def __init__(
        self,
        limits: Limits,
        seed: int = 0,
        fair: bool = False,
        speculation: Speculation | None = None,
        follow_grammars: FollowGrammars | None = None,
    ) -> None:
        self.cache = CacheManager(limits)
        self.residency = Residency(limits.adapter_bytes)
        self._limits = limits
        self._policy: Policy = FairShare(limits) if fair else FirstCome()
        self._queue = SchedulerQueue(self._policy)
        self._prefetcher = AdapterPrefetcher(self._policy, self._queue, self.residency, limits.rows)
        self._speculator: Speculator | None = None
        if speculation and limits.max_speculative_batch:
            self._speculator = Speculator(speculation, limits, self.cache, follow_grammars)
        self._sampling: SamplingTable | None = None
        if limits.readout is Readout.LAST_TOKEN:
            self._sampling = SamplingTable(limits.rows)

        self._seeds = random.Random(seed)
        self._arrivals = itertools.count()
        self._sequences: dict[str, Sequence] = {}
        self._free_rows = list(reversed(range(limits.rows)))
        if not limits.keeps_state:
            # Nothing is kept in a row, so the step in flight takes none from the next.
            self._free_rows *= 2
        self._updates: list[Update] = []
        self._committer = Committer(
            self.cache, self._speculator, self._finish, self._updates.append
        )
        self._just_preempted: set[Sequence] = set()
        """These do not start again in the same plan."""

        self._num_preemptions = 0
        self._num_prefix_queries = 0
        self._num_prefix_hits = 0
        self._num_steps = 0
        self._num_step_tokens = 0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._sequences

    def add(self, request: Request, matcher: TokenConstraint | None = None) -> None:
        """Queue a request. One that has a grammar comes with its matcher."""
        seed = self._seeds.getrandbits(64)
        sequence = Sequence(request, next(self._arrivals), seed, self._limits.images)
        sequence.matcher = matcher
        self._sequences[request.id] = sequence
        self._queue.add(sequence)
        if sequence.digest:
            self.residency.want(sequence.digest)

    def abort(self, request_id: str) -> None:
        """End a request, unless it has finished already."""
        if request_id in self._sequences:
            self._finish(self._sequences[request_id], "abort")

    def fail_adapter(self, digest: str, error: ManyloraError) -> None:
        """End the requests that waited for an adapter whose upload has failed."""
        for sequence in list(self._queue.waiting_by_adapter.get(digest, ())):
            self._finish(sequence, "error", error=error)
        self._prefetcher.release(digest)
        self.residency.failed(digest)

    def take_updates(self) -> list[Update]:
        """Return what requests have produced since the last call."""
        updates = self._updates.copy()
        self._updates.clear()
        return updates

    def stats(self) -> Stats:
        speculator = self._speculator
        return Stats(
            running=len(self._queue.running),
            waiting=len(self._queue.waiting),
            kv_usage=self.cache.usage,
            adapter_bytes=self.residency.used,
            preemptions=self._num_preemptions,
            prefix_queries=self._num_prefix_queries,
            prefix_hits=self._num_prefix_hits,
            steps=self._num_steps,
            step_tokens=self._num_step_tokens,
            drafted=speculator.num_drafted if speculator else 0,
            accepted=speculator.num_accepted if speculator else 0,
        )

    def plan(self) -> ScheduledStep | None:
        """Return the next step, which the caller must launch, or None if nothing can run.

        At most one earlier step may be uncommitted.
        """
        self._just_preempted.clear()
        self._prefetch_adapters()
        self._grow_running()

        decoding, prefilling = self._running_with_work()
        budget = self._prompt_budget(decoding)
        allowed = budget.tokens  # a segment that must stay unbroken may overrun this
        prompts = self._schedule_prompts(prefilling, budget)
        room = self._limits.step_tokens - min(sum(count for _, count in prompts), allowed)
        decodes = self._schedule_decodes(decoding, room)
        if not decodes and not prompts:
            return None

        drafts = NO_DRAFTS
        if self._speculator and not prompts:
            decodes, drafts = self._speculator.add_drafts(decodes)
        self._policy.charge(decodes, prompts)
        changes = self.cache.take_changes()
        step = build_step(decodes + prompts, drafts, self.residency.offset, changes, self._limits)
        self._num_steps += 1
        self._num_step_tokens += len(step.plan.token_ids)
        return step

    def sampling_inputs(self, step: ScheduledStep) -> SamplingInputs | None:
        """Return how to sample the step's tokens, or None if it samples none.

        Penalties and grammars read the tokens before, so the step before must be committed.
        """
        if self._sampling is None or not step.ending:
            return None
        return self._sampling.gather(step)

    def commit(self, step: ScheduledStep, result: Result) -> None:
        """Take in the result of a step that `plan` returned."""
        self._committer.commit(step, result)

    def delays_next_plan(self, step: ScheduledStep) -> bool:
        """Return whether the next step should be planned only as this one nears its end.

        A second step that is queued behind a long one would double a quiet tenant's wait.
        """
        if not self._policy.has_tenants:
            return False
        plan = step.plan
        if plan.early_encoding:
            return True
        budget = self._limits.prefill_budget
        if budget is None:
            return len(plan.token_ids) >= _LONG_STEP_TOKENS
        cost_per_token = 1 + (plan.starts + plan.counts / 2) / budget.context
        return bool(plan.counts @ cost_per_token >= budget.tokens / 2)

    def _prefetch_adapters(self) -> None:
        for sequence, error in self._prefetcher.fetch().items():
            self._finish(sequence, "error", error=error)
        for sequence in self._prefetcher.victims():
            self._preempt(sequence)

    def _grow_running(self) -> None:
        """Give running sequences the pages for their next span, preempting if need be."""
        growing = [
            sequence
            for sequence in self._queue.running
            if sequence.num_allocated < sequence.num_tokens < sequence.max_length
        ]
        for sequence in growing:
            # The victim may be this very sequence. One that runs alone always has room.
            while sequence.row != NO_ROW and not self.cache.grow(sequence):
                self._preempt(self._policy.victim(self._queue.preemptible()))

    def _running_with_work(self) -> tuple[list[Sequence], list[Sequence]]:
        """Return the running sequences with one token to compute, and those with more."""
        decoding = []
        prefilling = []
        for sequence in self._queue.running:
            if sequence.num_tokens == sequence.max_length:
                continue  # its last token is in flight
            if sequence.num_tokens - sequence.num_scheduled > 1:
                prefilling.append(sequence)
            else:
                decoding.append(sequence)
        return decoding, prefilling

    def _prompt_budget(self, decoding: list[Sequence]) -> StepBudget:
        """Prompts get what decoding leaves, and at least half of the step."""
        step_tokens = self._limits.step_tokens
        tokens = max(step_tokens - len(decoding), step_tokens // 2)
        has_streams = any(sequence.request.stream for sequence in decoding)
        others_wait = self._policy.has_tenants or (has_streams and self._limits.paces_streams)
        if others_wait and self._limits.keeps_state:
            return StepBudget(tokens, self._limits.prefill_budget)
        return StepBudget(tokens)

    def _schedule_prompts(self, prefilling: list[Sequence], budget: StepBudget) -> list[Span]:
        """Spend the budget on the prompts of the least served, starting waiting ones as they come.

        Nothing passes a sequence that lacks a row or pages, so a long prompt cannot starve.
        """
        service = self._policy.service
        spans: list[Span] = []
        waiting = self._prefetcher.startable()
        head = next(waiting, None)
        while budget:
            if head and all(service(head) < service(each) for each in prefilling):
                admission = self._start_in_step(head, spans, budget)
                if admission is CacheAdmission.ADMITTED:
                    prefilling.append(head)
                prefilling = [each for each in prefilling if each.row != NO_ROW]
                head = None if admission is CacheAdmission.FULL else next(waiting, None)
                if admission is CacheAdmission.LATER:
                    continue
            sequence = min(prefilling, key=service, default=None)
            if sequence is None or not self._policy.may_join(sequence, spans):
                break
            prefilling.remove(sequence)
            spans.append(self._next_chunk(sequence, budget))
        return spans

    def _start_in_step(
        self, sequence: Sequence, spans: list[Span], budget: StepBudget
    ) -> CacheAdmission:
        """Start a sequence beside these spans, preempting the victims that the policy names."""
        # A preempted sequence recomputes its tokens, so they must all be known.
        if sequence.num_in_flight or sequence in self._just_preempted:
            return CacheAdmission.FULL
        if not self._policy.may_join(sequence, spans):
            return CacheAdmission.FULL
        if not self._limits.keeps_state:  # each input must run whole, in one step
            fits = fits_whole(sequence, spans, budget, self._limits)
            return self._start(sequence) if fits else CacheAdmission.FULL

        while True:
            admission = self._start(sequence)
            if admission is not CacheAdmission.FULL:
                return admission
            victim = self._policy.victim_for(sequence, self._can_give_way(spans))
            if victim is None:
                return admission
            self._preempt(victim)

    def _can_give_way(self, spans: list[Span]) -> Iterator[Sequence]:
        planned = {sequence for sequence, _ in spans}
        for sequence in self._queue.preemptible():
            # One whose last token is in flight frees its row by itself.
            if sequence.num_tokens < sequence.max_length and sequence not in planned:
                yield sequence

    def _schedule_decodes(self, decoding: list[Sequence], room: int) -> list[Span]:
        if self._just_preempted:
            decoding = [sequence for sequence in decoding if sequence.row != NO_ROW]
        if len(decoding) > room:
            decoding = sorted(decoding, key=self._policy.service)
        spans = []
        for sequence in decoding[:room]:
            spans.append((sequence, 1))
            if sequence.num_tokens >= (sequence.num_cached_pages + 1) * PAGE_TOKENS:
                self.cache.cache_full_pages(sequence, sequence.num_tokens)
        return spans

    def _next_chunk(self, sequence: Sequence, budget: StepBudget) -> Span:
        """Return the longest span that the sequence's pages, its segment and the budget allow."""
        start = sequence.num_scheduled
        if sequence.num_unscored:
            budget.spend_on_logprobs(sequence.num_unscored)
        count = take_span(sequence, budget, self._queue.running)
        if start + count >= (sequence.num_cached_pages + 1) * PAGE_TOKENS:
            self.cache.cache_full_pages(sequence, start + count)
        return sequence, count

    def _start(self, sequence: Sequence) -> CacheAdmission:
        """Give a waiting sequence a row and its pages, if both are free."""
        if not self._free_rows:
            return CacheAdmission.FULL
        admission = self.cache.admit(sequence, self._free_rows[-1])
        if admission is not CacheAdmission.ADMITTED:
            return admission
        if sequence.queued_since is not None:  # a restart after preemption does not count
            sequence.queued_seconds = time.monotonic() - sequence.queued_since
            sequence.queued_since = None
            sequence.cached_tokens = sequence.num_scheduled
            self._num_prefix_hits += sequence.num_scheduled
            if self.cache.reuses_prefixes:
                self._num_prefix_queries += sequence.num_tokens
        sequence.row = self._free_rows.pop()
        if sequence.request.adapter:
            self.residency.hold(sequence.request.adapter)
        if self._sampling:
            self._sampling.add(sequence)
        self._queue.start(sequence)
        return admission

    def _preempt(self, sequence: Sequence) -> None:
        """Send a running sequence back to wait. It later recomputes what is no longer cached."""
        self._queue.requeue(sequence)
        self._free_memory(sequence)
        self._just_preempted.add(sequence)
        self._num_preemptions += 1

    def _free_memory(self, sequence: Sequence) -> None:
        self._free_rows.append(sequence.row)
        self.cache.release(sequence)
        if sequence.digest:
            self.residency.release(sequence.digest)
        if self._sampling:
            self._sampling.remove(sequence)
        sequence.row = NO_ROW
        sequence.share_paid = 0.0

    def _finish(
        self,
        sequence: Sequence,
        reason: FinishReason,
        pooled: np.ndarray | None = None,
        error: ManyloraError | None = None,
    ) -> None:
        sequence.finished = True
        del self._sequences[sequence.request.id]
        self._queue.remove(sequence)
        if sequence.row != NO_ROW:
            if not error:
                self.cache.cache_full_pages(sequence, sequence.num_scheduled)
            self._free_memory(sequence)
        if self._speculator:
            self._speculator.finish(sequence)
        if sequence.digest:
            self.residency.unwant(sequence.digest)
        self._updates.append(sequence.take_update(reason, pooled, error))
