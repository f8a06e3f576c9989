"""Continuous batching. A request waits for room for its adapter, then for a row and pages, and then
runs.

A plan is made while the step before it is still in flight, so planning never reads a sampled token.
Memory is handed on as soon as its owner finishes: the runner orders each use after the steps
launched before it.
"""

import itertools
import math
import random
import time

import numpy as np

from manylora.config.engine import PAGE_TOKENS, Speculation
from manylora.errors import ManyloraError, NumericalError
from manylora.protocol import FinishReason, Pooling, Request, Stats, Update
from manylora.scheduler.budget import Budget
from manylora.scheduler.cache.manager import Admission, Cache
from manylora.scheduler.drafts.speculator import Speculator
from manylora.scheduler.fair_queue import service_after
from manylora.scheduler.plan import LAST_SAMPLED, NOT_FINITE, Limits, Plan, Result, Scoring
from manylora.scheduler.policy.queue import Queue
from manylora.scheduler.residency import Residency
from manylora.scheduler.sequence import Matcher, Sequence
from manylora.scheduler.step import Step

_LONG_STEP = 4096
"""In tokens, where the device's pace has not been measured."""


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        seed: int = 0,
        fair: bool = False,
        speculation: Speculation | None = None,
    ) -> None:
        self.cache = Cache(limits)
        self._speculator = Speculator(speculation, limits, self.cache) if speculation else None
        self.residency = Residency(limits.adapter_bytes)
        self._limits = limits
        self._seeds = random.Random(seed)
        self._arrivals = itertools.count()
        self._sequences: dict[str, Sequence] = {}
        self._queue = Queue(limits, self.residency, fair)
        self._rows = list(reversed(range(limits.rows)))
        # Pooling keeps nothing in a row, so the step in flight takes none from the next.
        if not limits.generates:
            self._rows *= 2
        self.is_express = False
        """Whether the last step planned is a quiet tenant's own."""
        self._updates: list[Update] = []
        self._preemptions = self._prefix_queries = self._prefix_hits = self._steps = (
            self._step_tokens
        ) = 0

    def add(self, request: Request, matcher: Matcher | None = None) -> None:
        self._sequences[request.id] = sequence = Sequence(
            request, next(self._arrivals), self._seeds.getrandbits(64)
        )
        sequence.matcher = matcher
        self._queue.add(sequence)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._sequences

    def abort(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, "abort")

    def fail_adapter(self, digest: str, error: ManyloraError) -> None:
        for sequence in self._queue.awaiting(digest):
            self._finish(sequence, "error", error=error)
        self.residency.failed(digest)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> Stats:
        return Stats(
            running=len(self._queue.running),
            waiting=len(self._queue),
            kv_usage=self.cache.usage,
            adapter_bytes=self.residency.used,
            preemptions=self._preemptions,
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
            steps=self._steps,
            step_tokens=self._step_tokens,
            guessed=self._speculator.guessed if self._speculator else 0,
            accepted=self._speculator.accepted if self._speculator else 0,
        )

    def plan(self) -> Step | None:
        """The next step, which the caller must launch.

        At most one earlier step may be uncommitted.
        """
        queue = self._queue
        for sequence, error in queue.warm_up():
            self._finish(sequence, "error", error=error)
        for sequence in queue.arena_victims():
            self._preempt(sequence)
            queue.cool(sequence)
        # Claims are listed first: one that this plan preempts has a token in flight, and cannot
        # start again yet.
        claims = queue.claims() if self._limits.generates else []
        preemptions = self._preemptions
        for sequence in [each for each in queue.running if each.covered < each.length < each.limit]:
            self._grow(sequence)
        started = [sequence for sequence in claims if self._claim(sequence)]
        started = [sequence for sequence in started if sequence.row >= 0]
        express = queue.take_express(started)
        self.is_express = bool(express)
        spans: list[tuple[Sequence, int]] = []
        budget = self._continue(express or queue.running, spans, queue.reserved_tokens())
        if preemptions == self._preemptions and not express:
            self._admit(spans, budget)
        if not spans:
            return None
        queue.charge(spans)
        step = self._launch(spans)
        return self._speculator.widen(step) if self._speculator else step

    def runs_alone(self, step: Step) -> bool:
        """Whether the next step must not be planned until this one has ended.

        Behind a long step, a second would double a quiet tenant's wait, and planning takes little
        beside it.
        """
        if step.drafts:
            return True
        if not self._queue.expects_quiet_tenant():
            return False
        if (pace := self._limits.pace) is None:
            return len(step.plan.token_ids) >= _LONG_STEP
        starts, counts = step.plan.starts, step.plan.counts
        return bool(counts @ (1 + (starts + counts / 2) / pace.context) >= pace.tokens / 2)

    def _continue(
        self, sequences: list[Sequence], spans: list[tuple[Sequence, int]], reserved: int
    ) -> Budget:
        """Decoding goes first, and then the prompts of the least served.

        Returns what is left of the step.
        """
        tokens, prompts = self._limits.step_tokens, []
        for sequence in sequences:
            if sequence.length == sequence.limit:
                continue
            if sequence.length - sequence.launched > 1:
                prompts.append(sequence)
            elif tokens > reserved:
                tokens -= 1
                spans.append((sequence, 1))
                if sequence.length >= (sequence.published + 1) * PAGE_TOKENS:
                    self.cache.publish(sequence, sequence.length)
        budget = Budget(tokens)
        if self._limits.pace and any(sequence.request.stream for sequence, _ in spans):
            budget.keep(self._limits.pace)
        for sequence in sorted(prompts, key=service_after):
            if budget:
                self._add_span(spans, sequence, budget)
        return budget

    def _admit(self, spans: list[tuple[Sequence, int]], budget: Budget) -> None:
        for sequence in self._queue.ready() if self._rows and budget else ():
            fits = self._limits.generates or (
                sequence.length <= budget.tokens and len(spans) < self._limits.rows
            )
            if not (budget and fits) or self._start(sequence) is Admission.FULL:
                break
            if sequence.row >= 0:
                self._add_span(spans, sequence, budget)

    def _add_span(
        self, spans: list[tuple[Sequence, int]], sequence: Sequence, budget: Budget
    ) -> None:
        count = min(sequence.length, sequence.covered) - sequence.launched
        if sequence.launched < sequence.adapter_from:  # a span has one adapter
            count = min(count, sequence.adapter_from - sequence.launched)
        spans.append((sequence, count := budget.take(count, sequence.launched)))
        if sequence.launched + count >= (sequence.published + 1) * PAGE_TOKENS:
            self.cache.publish(sequence, sequence.launched + count)

    def _claim(self, sequence: Sequence) -> bool:
        while (
            len(self._queue.running) >= self._limits.step_tokens
            or self._start(sequence) is Admission.FULL
        ):
            if (victim := self._queue.victim_for(sequence)) is None:
                return False
            self._preempt(victim)
        return sequence.row >= 0

    def _start(self, sequence: Sequence) -> Admission:
        """Give the sequence a row and its pages, if both are free."""
        admission = self.cache.admit(sequence, self._rows[-1]) if self._rows else Admission.FULL
        if admission is not Admission.ADMITTED:
            return admission
        if sequence.arrived is not None:
            sequence.queued_seconds, sequence.arrived = time.monotonic() - sequence.arrived, None
            sequence.cached_tokens = sequence.launched
            self._prefix_queries += sequence.length * self.cache.reuses_prefixes
            self._prefix_hits += sequence.launched
        sequence.row = self._rows.pop()
        self._queue.start(sequence)
        return admission

    def _grow(self, sequence: Sequence) -> None:
        """Get pages for the sequence's next span, preempting the least urgent, which may be itself."""
        while sequence.row >= 0 and not self.cache.grow(sequence):
            self._preempt(self._queue.least_urgent())

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._queue.requeue(sequence)
        self._preemptions += 1

    def _launch(self, spans: list[tuple[Sequence, int]]) -> Step:
        by_adapter: dict[str | None, list[tuple[Sequence, int]]] = {}
        for span in spans:
            sequence = span[0]
            digest = sequence.digest if sequence.launched >= sequence.adapter_from else None
            by_adapter.setdefault(digest, []).append(span)
        digests = sorted(
            by_adapter, key=lambda digest: self.residency.offset(digest) if digest else -1
        )
        spans = [span for digest in digests for span in by_adapter[digest]]
        starts = [sequence.launched for sequence, _ in spans]
        token_ids = np.full(sum(count for _, count in spans), LAST_SAMPLED, np.int32)
        places = token_ids.view(np.uint32).data  # quicker to fill than the array itself
        ending, scored, scorings, first = [], [], [], 0
        for index, (sequence, count) in enumerate(spans):
            start = sequence.launched
            sequence.launched = stop = start + count
            if start < len(sequence.tokens):
                known = sequence.tokens[start:stop]
                places[first : first + len(known)] = known
                if sequence.unscored and (scoring := _scoring(sequence, start, stop, first)):
                    scored.append(sequence)
                    scorings.append(scoring)
            if stop == sequence.length:
                sequence.length += 1
                ending.append(index)
            first += count
        self._steps += 1
        self._step_tokens += first
        plan = Plan(
            token_ids=token_ids,
            rows=np.array([sequence.row for sequence, _ in spans]),
            starts=np.array(starts),
            counts=np.array([count for _, count in spans]),
            groups=list(
                zip(digests, itertools.accumulate(len(by_adapter[d]) for d in digests), strict=True)
            ),
            ending=np.array(ending, np.int64),
            cache=self.cache.take_changes(),
            scorings=scorings,
            pooling=()
            if self._limits.generates
            else [p for s, _ in spans if isinstance(p := s.request.params, Pooling)],
        )
        return Step(plan, [spans[index][0] for index in ending], scored)

    def commit(self, step: Step, result: Result) -> None:
        for sequence, logprobs in zip(step.scored, result.prompt_logprobs, strict=True):
            if sequence.finished or sequence.prompt_logprobs is None:
                continue
            sequence.prompt_logprobs += logprobs
            if any(math.isnan(entry.logprob) for entry in logprobs):
                self._overflow(sequence)
        for sequence, pooled in zip(step.ending, result.pooled, strict=False):
            if not sequence.finished:
                self._finish(sequence, "stop", pooled) if math.isfinite(
                    pooled[0]
                ) else self._overflow(sequence)
        places = (
            self._speculator.verify(step, result)
            if self._speculator and step.drafts
            else range(len(result.tokens))
        )
        for index in places:
            if not (sequence := step.ending[index]).finished:
                tokens = result.tokens[index]
                if (
                    sequence.logprobs is not None
                    and sequence.sampling.max_tokens
                    and tokens[0] != NOT_FINITE
                ):
                    sequence.logprobs += result.logprobs[index]
                self._extend(sequence, tokens)

    def _extend(self, sequence: Sequence, tokens: list[int]) -> None:
        sampling = sequence.sampling
        for token in tokens:
            if token == NOT_FINITE:
                return self._overflow(sequence)
            if not sampling.max_tokens:
                return self._finish(sequence, "length")
            sequence.tokens.append(token)
            if token in sampling.stop_token_ids:
                return self._finish(sequence, "stop")
            if len(sequence.tokens) == sequence.limit:
                return self._finish(sequence, "length")
            if sequence.matcher:
                try:
                    sequence.matcher.accept(token)
                except ManyloraError as error:
                    return self._finish(sequence, "error", error=error)
        if sequence.request.stream:
            self._updates.append(sequence.report())

    def _overflow(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        error = NumericalError(
            f"{f'Adapter {adapter.ref.name!r}' if adapter else 'The base model'} gave no finite "
            "output for this request. Either its activations overflowed (try --dtype bfloat16 or "
            "float32, and check that training did not diverge), or the request's own constraints "
            "rule out every token."
        )
        self.cache.forget(sequence)
        self._finish(sequence, "error", error=error)

    def _finish(
        self,
        sequence: Sequence,
        reason: FinishReason,
        pooled: np.ndarray | None = None,
        error: ManyloraError | None = None,
    ) -> None:
        sequence.finished = True
        del self._sequences[sequence.request.id]
        if sequence.row >= 0:
            if not error:
                self.cache.publish(sequence, sequence.launched)
            self._vacate(sequence)
        if self._speculator:
            self._speculator.finish(sequence)
        self._queue.remove(sequence)
        self._updates.append(sequence.report(reason, pooled, error))

    def _vacate(self, sequence: Sequence) -> None:
        self._rows.append(sequence.row)
        self.cache.release(sequence)
        sequence.row = -1


def _scoring(sequence: Sequence, start: int, stop: int, first: int) -> Scoring | None:
    """The prompt logprobs that a span adds.

    After a preemption, its first ones may be known already.
    """
    known = sequence.prompt_length - 1 - sequence.unscored
    targets = np.array(sequence.tokens[known + 1 : min(stop + 1, sequence.prompt_length)], np.int32)
    sequence.unscored -= len(targets)
    top = sequence.sampling.prompt_logprobs or 0
    digest = sequence.digest if start >= sequence.adapter_from else None
    return Scoring(first + known - start, targets, top, digest) if len(targets) else None
