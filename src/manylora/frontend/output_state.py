"""One sequence on the caller's side: the tokens, text and logprobs that the engine has sent."""

from typing import Protocol

import numpy as np

from manylora.concurrency.lockstep import Lockstep
from manylora.errors import ManyloraError, RequestError
from manylora.frontend.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestMetrics,
    SamplingMask,
)
from manylora.frontend.params import SamplingParams
from manylora.frontend.request import PromptRequest
from manylora.protocol import FinishReason, Logprobs, Update
from manylora.text.detokenizer import Detokenizer, StopScanner

MAX_MASK_TOKENS = 2**23
"""Bounds the memory that the sampling masks of one prompt's choices take together."""


class OutputListener(Protocol):
    def on_update(self, state: "OutputState", error: ManyloraError | None) -> None:
        """The sequence has new output, has finished, or has failed."""


class OutputState:
    """The state of a pooling request, which is also what generation has in common with it."""

    __slots__ = ("index", "listener", "metrics", "pooled", "request")

    def __init__(
        self, listener: OutputListener, index: int, request: PromptRequest, metrics: RequestMetrics
    ) -> None:
        self.listener: OutputListener | None = listener
        self.index = index
        """The prompt's position in its job."""
        self.request = request
        self.metrics = metrics
        self.pooled: np.ndarray | None = None

    def receive(self, update: Update, now: float) -> None:
        """Take the engine's update, and set `metrics.finish_reason` if the sequence is over.

        A stop string ends the sequence here, before the engine knows.
        """
        if update.error:
            self.fail(update.error, now)
            return
        digest = self.request.model.digest
        if update.digest != digest:
            message = (
                f"The engine computed with adapter {update.digest}, not {digest}; its answer was "
                "withheld."
            )
            self.fail(ManyloraError(message), now)
            return
        if self.metrics.last_token_time is None:
            self.metrics.cached_tokens = update.cached_tokens
            self.metrics.time_in_queue = update.queued_seconds
        try:
            reason = self._apply(update, now)
        except RequestError as error:
            self._notify("abort", error, now)
        except Exception as error:
            # An adapter's decoder may fail, and the other updates of this step must still arrive.
            self.fail(ManyloraError(f"The output could not be decoded: {error!r}"), now)
        else:
            self._notify(reason, None, now)

    def fail(self, error: ManyloraError, now: float) -> None:
        self._notify("error", error, now)

    def _apply(self, update: Update, now: float) -> FinishReason | None:
        if update.pooled is None:
            raise RequestError("The request was aborted before it had a result.")
        self.pooled = update.pooled
        self.metrics.first_token_time = now
        self.metrics.last_token_time = now
        return update.finish_reason or "stop"

    def _notify(self, reason: FinishReason | None, error: ManyloraError | None, now: float) -> None:
        listener = self.listener
        assert listener
        if reason:
            self.metrics.finish_reason = reason
            self.metrics.finished_time = now
            self.listener = None  # leaves no cycle for the garbage collector
        listener.on_update(self, error)


class GenerationState(OutputState):
    """The state of one choice of a generation request."""

    __slots__ = (
        "_cumulative_logprob",
        "_detokenizer",
        "_logprobs",
        "_mask_tokens_left",
        "_masks",
        "_num_read_pieces",
        "_num_read_tokens",
        "_params",
        "_stop_reason",
        "_stop_scanner",
        "_streams",
        "_text_pieces",
        "_token_ids",
        "has_unread",
        "prompt_logprobs",
        "raw_prompt_logprobs",
    )

    def __init__(
        self,
        listener: OutputListener,
        index: int,
        request: PromptRequest,
        metrics: RequestMetrics,
        streams: bool,
    ) -> None:
        super().__init__(listener, index, request, metrics)
        params = request.params
        assert isinstance(params, SamplingParams)
        self._params = params
        self._streams = streams
        self._detokenizer: Detokenizer | None = None
        self._stop_scanner: StopScanner | None = None
        if params.stop:
            self._stop_scanner = StopScanner(params.stop_strings, params.include_stop_str_in_output)
        self._token_ids: list[int] = []
        self._text_pieces: list[str] = []
        self._logprobs: list[PositionLogprobs] = []
        self._cumulative_logprob = 0.0
        self._masks: list[np.ndarray] = []
        self._mask_tokens_left = MAX_MASK_TOKENS // params.n
        self._stop_reason: int | str | None = None
        self._num_read_tokens = 0
        self._num_read_pieces = 0
        self.has_unread = False
        self.prompt_logprobs: list[PositionLogprobs | None] | None = None
        self.raw_prompt_logprobs: list[Logprobs] | None = None
        """The prompt's logprobs as the engine gave them, until `decode_prompt_logprobs`."""

    def decode_prompt_logprobs(self, lockstep: Lockstep) -> None:
        """Fill in `prompt_logprobs`. That takes seconds for a long prompt, so use a thread."""
        raw = self.raw_prompt_logprobs
        if raw is None:
            return
        decoded: list[PositionLogprobs | None] = [None]
        for token, logprobs in zip(self.request.prompt.token_ids[1:], raw, strict=False):
            decoded.append(self._decode_logprobs(token, logprobs))
            lockstep.give_way()
        self.prompt_logprobs = decoded
        self.raw_prompt_logprobs = None

    def read(self, delta: bool) -> CompletionOutput:
        """Return everything so far, or with `delta` what has come since the last read."""
        first_token = 0
        first_piece = 0
        if delta:
            first_token = self._num_read_tokens
            first_piece = self._num_read_pieces
        self._num_read_tokens = len(self._token_ids)
        self._num_read_pieces = len(self._text_pieces)
        self.has_unread = False

        output = CompletionOutput(
            index=self.metrics.choice,
            text="".join(self._text_pieces[first_piece:]),
            token_ids=self._token_ids[first_token:],
            finish_reason=self.metrics.finish_reason,
            stop_reason=self._stop_reason,
        )
        if self._params.logprobs is not None:
            output.logprobs = self._logprobs.copy()
            output.cumulative_logprob = self._cumulative_logprob
        if self._masks:
            masks = [mask.tolist() for mask in self._masks[first_token:]]
            output.sampling_mask = SamplingMask(masks)
        if delta:  # or the garbage collector would walk those of every running stream
            self._logprobs.clear()
        return output

    def _apply(self, update: Update, now: float) -> FinishReason | None:
        tokens = update.token_ids
        reason = update.finish_reason
        self.has_unread = True
        if self.metrics.last_token_time is None and tokens:
            self._on_first_token(update, now)
        if reason == "stop" and tokens and tokens[-1] in (self._params.stop_token_ids or ()):
            self._stop_reason = tokens[-1]

        if self._detokenizer:
            shown = tokens
            if reason == "stop" and not self._params.include_stop_str_in_output:
                shown = tokens[:-1]
            if self._stop_scanner:
                num_kept = self._detokenize_until_stop(shown, final=reason is not None)
                if num_kept is not None:
                    tokens = tokens[:num_kept]
                    reason = "stop"
            else:
                self._text_pieces.append(self._detokenizer.feed(shown, reason is not None))

        if update.logprobs:
            for token, logprobs in zip(tokens, update.logprobs, strict=False):
                self._logprobs.append(self._decode_logprobs(token, logprobs))
                self._cumulative_logprob += logprobs.logprob
                if logprobs.sampling_mask is not None:
                    self._keep_mask(logprobs.sampling_mask)
        if tokens:
            self._token_ids += tokens
            self.metrics.output_tokens = len(self._token_ids)
            self.metrics.last_token_time = now
        return reason

    def _on_first_token(self, update: Update, now: float) -> None:
        if self._streams:
            self.metrics.first_token_time = now
        tokenizer = self.request.model.text.tokenizer
        if tokenizer and self._params.detokenize:
            prompt_ids = self.request.prompt.token_ids
            self._detokenizer = Detokenizer(tokenizer, prompt_ids, self._params.skip_special_tokens)
        if update.prompt_logprobs is not None:
            self.raw_prompt_logprobs = update.prompt_logprobs

    def _detokenize_until_stop(self, tokens: list[int], final: bool) -> int | None:
        """Add text token by token. If a stop string turns up, return how many tokens were used."""
        assert self._detokenizer and self._stop_scanner
        num_rounds = len(tokens)
        if final and not tokens:
            num_rounds = 1  # to flush the text that was held back
        for num_used in range(1, num_rounds + 1):
            is_last = final and num_used == num_rounds
            text = self._detokenizer.feed(tokens[num_used - 1 : num_used], is_last)
            may_stop = len(self._token_ids) + num_used > self._params.min_tokens
            self._text_pieces.append(self._stop_scanner.feed(text, armed=may_stop, final=is_last))
            if self._stop_scanner.found:
                self._stop_reason = self._stop_scanner.found
                return num_used
        return None

    def _keep_mask(self, mask: np.ndarray) -> None:
        self._masks.append(mask)
        self._mask_tokens_left -= len(mask)
        if self._mask_tokens_left < 0:
            message = (
                f"The sampling masks of this prompt have passed {MAX_MASK_TOKENS:,} tokens. Set a "
                "lower top_k."
            )
            raise RequestError(message, "top_k")

    def _decode_logprobs(self, token: int, logprobs: Logprobs) -> PositionLogprobs:
        tokenizer = self.request.model.text.tokenizer
        text_of = tokenizer.token_text if tokenizer and self._params.detokenize else _no_text
        decoded = {token: Logprob(logprobs.logprob, logprobs.rank, text_of(token))}
        if logprobs.top_ids:
            likeliest = zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
            for rank, (other, logprob) in enumerate(likeliest, start=1):
                if other != token:
                    decoded[other] = Logprob(logprob, rank, text_of(other))
        return decoded


def _no_text(token: int, /) -> None:
    return None
