"""One sequence on the caller's side: what the engine has produced for it, as tokens, text and
logprobs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from manylora.errors import ManyloraError, RequestError
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestMetrics,
    SamplingMask,
)
from manylora.frontend.params import PoolingParams, SamplingParams
from manylora.protocol import FinishReason, Logprobs, Update
from manylora.text.detokenizer import Detokenizer, StopScanner
from manylora.text.prompts import Prompt

MAX_MASK_TOKENS = 2**23


@dataclass(slots=True)
class Entry:
    """One prompt of a call."""

    target: ModelHandle
    prompt: Prompt
    params: SamplingParams | PoolingParams
    priority: int = 0
    cache_salt: str = ""
    packed: Sequence[int] = ()
    """The prompt's ids as an array, once they are checked."""


class Listener(Protocol):
    def note(self, tracker: "OutputState", error: ManyloraError | None) -> None:
        """The sequence has news."""


class OutputState:
    """A pooling request, and the part that generation has in common with it."""

    __slots__ = ("entry", "index", "listener", "metrics", "pooled")

    def __init__(
        self, listener: Listener, index: int, entry: Entry, metrics: RequestMetrics
    ) -> None:
        self.listener: Listener | None = listener
        self.index = index
        self.entry = entry
        self.metrics = metrics
        self.pooled: np.ndarray | None = None

    def receive(self, update: Update, now: float) -> None:
        """Sets `metrics.finish_reason` when the sequence is over, which may be before the engine
        thinks so.
        """
        target, metrics = self.entry.target, self.metrics
        if update.error:
            return self.fail(update.error, now)
        if update.digest != target.digest:
            message = (
                f"The engine computed with adapter {update.digest}, not {target.digest}; its "
                "answer was withheld."
            )
            return self.fail(ManyloraError(message), now)
        if metrics.last_token_time is None:
            metrics.cached_tokens, metrics.time_in_queue = (
                update.cached_tokens,
                update.queued_seconds,
            )
        try:
            reason = self._absorb(update, now)
        except RequestError as error:
            return self._tell("abort", error, now)
        except Exception as error:  # an adapter's decoder may fail; the other updates of this step must still arrive
            return self.fail(ManyloraError(f"The output could not be decoded: {error!r}"), now)
        self._tell(reason, None, now)

    def fail(self, error: ManyloraError, now: float) -> None:
        self._tell("error", error, now)

    def _absorb(self, update: Update, now: float) -> FinishReason | None:
        if update.pooled is None:
            raise RequestError("The request was aborted before it had a result.")
        self.pooled = update.pooled
        self.metrics.first_token_time = self.metrics.last_token_time = now
        return update.finish_reason or "stop"

    def _tell(self, reason: FinishReason | None, error: ManyloraError | None, now: float) -> None:
        listener = self.listener
        assert listener
        if reason:
            self.metrics.finish_reason, self.metrics.finished_time = reason, now
            self.listener = None  # leaves no cycle for the garbage collector
        listener.note(self, error)


class TextTracker(OutputState):
    __slots__ = (
        "_detokenizer",
        "_logprobs",
        "_mask_room",
        "_masks",
        "_params",
        "_pieces",
        "_read_pieces",
        "_read_tokens",
        "_stop_reason",
        "_stops",
        "_streams",
        "_token_ids",
        "_total",
        "has_news",
        "prompt_logprobs",
        "unnamed",
    )

    def __init__(
        self, listener: Listener, index: int, entry: Entry, metrics: RequestMetrics, streams: bool
    ) -> None:
        super().__init__(listener, index, entry, metrics)
        params = entry.params
        assert isinstance(params, SamplingParams)
        self._params = params
        self._streams = streams
        self._detokenizer: Detokenizer | None = None
        self._stops = (
            StopScanner(params.stop_strings, params.include_stop_str_in_output)
            if params.stop
            else None
        )
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[PositionLogprobs] = []
        self._masks: list[np.ndarray] = []
        self._mask_room = MAX_MASK_TOKENS // params.n
        self._total = 0.0
        self._stop_reason: int | str | None = None
        self._read_tokens = self._read_pieces = 0
        self.has_news = False
        self.prompt_logprobs: list[PositionLogprobs | None] | None = None
        self.unnamed: list[Logprobs] | None = None
        """The prompt's logprobs as the engine gave them, until `name_prompt_logprobs`."""

    def name_prompt_logprobs(self) -> None:
        """This takes seconds for a long prompt, so any thread may call it."""
        if (unnamed := self.unnamed) is not None:
            self.prompt_logprobs = [
                None,
                *map(self._position, self.entry.prompt.token_ids[1:], unnamed),
            ]
            self.unnamed = None

    def read(self, delta: bool) -> CompletionOutput:
        """Everything so far, or what has come since the last read."""
        tokens, pieces = (self._read_tokens, self._read_pieces) if delta else (0, 0)
        self._read_tokens, self._read_pieces, self.has_news = (
            len(self._token_ids),
            len(self._pieces),
            False,
        )
        logprobs = None if self._params.logprobs is None else self._logprobs.copy()
        if delta:  # or the garbage collector would walk those of every running stream
            self._logprobs.clear()
        return CompletionOutput(
            self.metrics.choice,
            "".join(self._pieces[pieces:]),
            self._token_ids[tokens:],
            None if logprobs is None else self._total,
            logprobs,
            self.metrics.finish_reason,
            self._stop_reason,
            SamplingMask([mask.tolist() for mask in self._masks[tokens:]]) if self._masks else None,
        )

    def _absorb(self, update: Update, now: float) -> FinishReason | None:
        tokens, reason, metrics = update.token_ids, update.finish_reason, self.metrics
        self.has_news = True
        if metrics.last_token_time is None and tokens:
            self._begin(update, now)
        if reason == "stop" and tokens and tokens[-1] in (self._params.stop_token_ids or ()):
            self._stop_reason = tokens[-1]
        if self._detokenizer:
            hides_last = reason == "stop" and not self._params.include_stop_str_in_output
            shown = tokens[:-1] if hides_last else tokens
            if not self._stops:
                self._pieces.append(self._detokenizer.feed(shown, reason is not None))
            elif (kept := self._scan(shown, reason is not None)) is not None:
                tokens, reason = tokens[:kept], "stop"
        if update.logprobs:
            for token, position in zip(tokens, update.logprobs, strict=False):
                self._logprobs.append(self._position(token, position))
                self._total += position.logprob
                if position.sampling_mask is not None:
                    self._keep_mask(position.sampling_mask)
        if tokens:
            self._token_ids += tokens
            metrics.output_tokens, metrics.last_token_time = len(self._token_ids), now
        return reason

    def _keep_mask(self, mask: np.ndarray) -> None:
        self._masks.append(mask)
        self._mask_room -= len(mask)
        if self._mask_room < 0:
            message = (
                f"The sampling masks of this prompt have passed {MAX_MASK_TOKENS:,} tokens. Set a "
                "lower top_k."
            )
            raise RequestError(message, "top_k")

    def _begin(self, update: Update, now: float) -> None:
        tokenizer, prompt = self.entry.target.text.tokenizer, self.entry.prompt.token_ids
        self.metrics.first_token_time = now if self._streams else None
        if tokenizer and self._params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, prompt, self._params.skip_special_tokens)
        if update.prompt_logprobs is not None:
            self.unnamed = update.prompt_logprobs

    def _scan(self, tokens: list[int], final: bool) -> int | None:
        """Add text token by token.

        If a stop string turns up, return how many of the tokens were used.
        """
        assert self._detokenizer and self._stops
        for used in range(1, max(len(tokens), final) + 1):
            last = final and used >= len(tokens)
            text = self._detokenizer.feed(tokens[used - 1 : used], last)
            armed = len(self._token_ids) + used > self._params.min_tokens
            self._pieces.append(self._stops.feed(text, armed=armed, final=last))
            if self._stops.found:
                self._stop_reason = self._stops.found
                return used
        return None

    def _position(self, token: int, position: Logprobs) -> PositionLogprobs:
        tokenizer = self.entry.target.text.tokenizer
        text = tokenizer.token_text if tokenizer and self._params.detokenize else lambda _: None
        found = {token: Logprob(position.logprob, position.rank, text(token))}
        if not position.top_ids:
            return found
        for rank, (top, logprob) in enumerate(
            zip(position.top_ids, position.top_logprobs, strict=True), 1
        ):
            if top != token:
                found[top] = Logprob(logprob, rank, text(top))
        return found
