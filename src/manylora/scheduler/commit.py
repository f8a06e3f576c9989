"""Gives a step's result to its sequences, and finds those that it has ended."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from manylora.errors import ErrorText, ManyloraError, Name, NumericalError
from manylora.protocol import FinishReason, Logprobs, Update
from manylora.scheduler.cache.manager import CacheManager
from manylora.scheduler.drafts.speculator import Speculator
from manylora.scheduler.plan import NOT_FINITE, Result
from manylora.scheduler.sequence import Sequence
from manylora.scheduler.step import ScheduledStep


class Finish(Protocol):
    """Ends a sequence: frees what it holds, and reports its last update."""

    def __call__(
        self,
        sequence: Sequence,
        reason: FinishReason,
        pooled: np.ndarray | None = None,
        error: ManyloraError | None = None,
    ) -> None: ...


class Committer:
    """Calls `finish` for each sequence that a step ends, and `report` for a stream's new tokens."""

    def __init__(
        self,
        cache: CacheManager,
        speculator: Speculator | None,
        finish: Finish,
        report: Callable[[Update], None],
    ) -> None:
        self._cache = cache
        self._speculator = speculator
        self._finish = finish
        self._report = report

    def commit(self, step: ScheduledStep, result: Result) -> None:
        """Take in a step's result. A sequence that has finished since the launch is passed over."""
        self._commit_prompt_logprobs(step, result)
        self._commit_pooled(step, result)
        self._commit_tokens(step, result)

    def _commit_prompt_logprobs(self, step: ScheduledStep, result: Result) -> None:
        for sequence, logprobs in zip(step.scored, result.prompt_logprobs, strict=True):
            if sequence.finished or sequence.prompt_logprobs is None:
                continue
            sequence.prompt_logprobs += logprobs
            if any(math.isnan(entry.logprob) for entry in logprobs):
                self._fail_non_finite(sequence)

    def _commit_pooled(self, step: ScheduledStep, result: Result) -> None:
        for sequence, pooled in zip(step.ending, result.pooled, strict=False):
            if sequence.finished:
                continue
            if math.isfinite(pooled[0]):
                self._finish(sequence, "stop", pooled=pooled)
            else:
                self._fail_non_finite(sequence)

    def _commit_tokens(self, step: ScheduledStep, result: Result) -> None:
        if not result.tokens:
            return
        valid = step.valid_endings()
        if self._speculator:
            self._speculator.commit(step, result, valid)
        for index in valid:
            logprobs = result.logprobs.get(index, ())
            self._append_tokens(step.ending[index], result.tokens[index], logprobs)

    def _append_tokens(
        self, sequence: Sequence, tokens: list[int], logprobs: Iterable[Logprobs]
    ) -> None:
        unread = iter(logprobs)
        for token in tokens:
            if token == NOT_FINITE:
                self._fail_non_finite(sequence)
                return
            sequence.tokens.append(token)
            if sequence.logprobs is not None:
                sequence.logprobs.append(next(unread))
            if sequence.matcher:  # first, since a token drawn at a dead end must not end it well
                try:
                    sequence.matcher.accept(token)
                except ManyloraError as error:
                    self._finish(sequence, "error", error=error)
                    return
            if token in sequence.sampling.stop_token_ids:
                self._finish(sequence, "stop")
                return
            if len(sequence.tokens) == sequence.max_length:
                self._finish(sequence, "length")
                return
        if sequence.request.stream:
            self._report(sequence.take_update())

    def _fail_non_finite(self, sequence: Sequence) -> None:
        adapter = sequence.request.adapter
        culprit = ErrorText("Adapter ", Name(adapter.ref.name)) if adapter else "The base model"
        error = NumericalError(
            ErrorText(
                culprit,
                " gave no finite output for this request. Either its activations overflowed "
                "(try --dtype bfloat16 or float32, and check that training did not diverge), or "
                "the request's own constraints rule out every token.",
            )
        )
        self._cache.forget(sequence)  # its keys and values may not be finite either
        self._finish(sequence, "error", error=error)
