import hashlib
import time
from array import array
from functools import cached_property
from typing import Protocol

import numpy as np

from manylora.config.engine import PAGE_TOKENS
from manylora.errors import ManyloraError
from manylora.protocol import FinishReason, Logprobs, Request, Sampling, Update
from manylora.scheduler.fair_queue import FairQueue

_POOLING = Sampling(max_tokens=1)


class Matcher(Protocol):
    """The state of a grammar or a thinking budget."""

    @property
    def num_free_tokens(self) -> int: ...

    def accept(self, token: int) -> None: ...


class Sequence:
    """A request's progress. `tokens` is confirmed; `length` and `launched` also count the steps in
    flight.
    """

    flow: FairQueue
    """Set by the queue."""

    def __init__(self, request: Request, arrival: int, seed: int) -> None:
        self.request = request
        self.sampling = sampling = (
            request.params if isinstance(request.params, Sampling) else _POOLING
        )
        self.digest = request.adapter.ref.digest if request.adapter else None
        self.order = (request.priority, arrival)
        """Waiting may improve the priority."""
        self.seed = (seed if sampling.seed is None else sampling.seed) % 2**64
        self.matcher: Matcher | None = None
        self._reads_history = bool(
            sampling.min_tokens
            or sampling.bad_words
            or (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            != (1, 0, 0)
        )
        self.shapes_logits = bool(
            self._reads_history
            or sampling.logit_bias
            or sampling.grammar
            or sampling.allowed_token_ids is not None
        )

        self.suppressed = (
            array("q", sampling.suppressed_tokens).tobytes() if sampling.suppressed_tokens else b""
        )
        """As int64. Bytes keep their hash, so that rows are grouped by them cheaply."""

        self.tokens = array("I", request.token_ids)  # unsigned, because that converts twice as fast
        self.length = len(self.tokens)
        self.prompt_length = self.length - request.generated
        self.limit = self.prompt_length + max(1, sampling.max_tokens)
        self.adapter_from = (
            self._find(request.adapter.invocation)
            if request.adapter and request.adapter.invocation
            else 0
        )
        """Earlier positions are the base model's."""
        self.launched = 0
        """Tokens whose keys and values a launched step computes."""
        self.unscored = 0 if sampling.prompt_logprobs is None else self.length - 1
        """Prompt logprobs that no step has been launched for."""

        self.row = -1
        self.covered = 0
        """The position up to which spans may go before the cache has to grow."""
        self.published = 0
        """Pages offered to the prefix cache."""
        self.warm = False
        """Whether it holds its adapter, if it has one."""
        self.waited = 0
        """Steps spent at the head of the queue without room for its adapter."""
        self.finished = False

        self.logprobs: list[Logprobs] | None = None if sampling.logprobs is None else []
        self.prompt_logprobs: list[Logprobs] | None = (
            None if sampling.prompt_logprobs is None else []
        )
        self.cached_tokens = 0
        self.queued_seconds = 0.0
        self.arrived: float | None = time.monotonic()
        self._reported = self.length
        self._hashes: list[bytes] = []

    def _find(self, invocation: tuple[int, ...]) -> int:
        """Where it last starts in the prompt, or else the end of the sequence."""
        prompt, wanted = (
            self.tokens[: self.prompt_length].tobytes(),
            array("I", invocation).tobytes(),
        )
        size, at = self.tokens.itemsize, prompt.rfind(wanted)
        while at > 0 and at % size:  # these bytes straddle tokens
            at = prompt.rfind(wanted, 0, at + len(wanted) - 1)
        return self.limit if at < 0 else at // size

    @property
    def num_free_tokens(self) -> int:
        """How many tokens can be sampled after `tokens` without knowing the ones between."""
        if self._reads_history:
            return 0
        return self.matcher.num_free_tokens if self.matcher else self.limit

    # Lists that may be as long as the vocabulary become arrays once, not at every step.

    @cached_property
    def logit_bias(self) -> tuple[np.ndarray, np.ndarray]:
        bias = self.sampling.logit_bias
        return np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    @cached_property
    def stop_tokens(self) -> np.ndarray:
        return np.fromiter(self.sampling.stop_token_ids, np.int64)

    @cached_property
    def allowed_tokens(self) -> np.ndarray:
        """One bit a token, as far as the last that is allowed."""
        tokens = np.array(self.sampling.allowed_token_ids, np.int64)
        return np.packbits(np.bincount(tokens) > 0, bitorder="little")

    def page_hash(self, index: int) -> bytes:
        """Names a full page by every token up to its end, and by the adapter's content if that
        reaches into it.
        """
        hashes = self._hashes
        while (page := len(hashes)) <= index:
            before = hashes[-1] if hashes else ascii(self.request.cache_salt).encode()
            if self.digest and page == self.adapter_from // PAGE_TOKENS:
                before = hashlib.sha256(
                    before + f"{self.digest} {self.adapter_from}".encode()
                ).digest()
            hashes.append(
                hashlib.sha256(
                    before + self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
                ).digest()
            )
        return hashes[index]

    def report(
        self,
        reason: FinishReason | None = None,
        pooled: np.ndarray | None = None,
        error: ManyloraError | None = None,
    ) -> Update:
        """Hand over what has not been reported yet."""
        tokens, self._reported = self.tokens[self._reported :].tolist(), len(self.tokens)
        logprobs, prompt_logprobs = self.logprobs, self.prompt_logprobs
        self.logprobs, self.prompt_logprobs = None if logprobs is None else [], None
        timing = self.cached_tokens, self.queued_seconds
        return Update(
            self.request.id,
            self.digest,
            tokens,
            reason,
            logprobs,
            prompt_logprobs,
            *timing,
            pooled,
            error,
        )
