"""The scheduler's record of one request."""

import hashlib
import time
from array import array
from collections.abc import Iterator
from operator import attrgetter
from typing import Protocol

import numpy as np

from manylora.config.engine import PAGE_TOKENS
from manylora.errors import ManyloraError
from manylora.protocol import FinishReason, Logprobs, Request, Sampling, Update
from manylora.scheduler.plan import PLAIN_IMAGES, ImageRules
from manylora.scheduler.segments import Segment, find_segments, with_images

NO_ROW = -1
"""The row of a sequence that is not running."""

BY_ORDER = attrgetter("order")

_ONE_RESULT = Sampling(max_tokens=1)
"""A pooling request is scheduled like one that generates a single token."""


class TokenConstraint(Protocol):
    """The state of a sequence's grammar or thinking budget, as far as the scheduler needs it."""

    @property
    def num_free_tokens(self) -> int:
        """How many of the next tokens are sure not to be forced by the thinking budget."""

    def accept(self, token: int) -> None:
        """Advance by a sampled token, or raise if the grammar has reached a dead end."""


class Sequence:
    """A request's progress.

    `tokens` holds only what has been committed. `num_tokens` and `num_scheduled` run ahead of it:
    they also count the steps in flight, as if all their drafts will stand.
    """

    def __init__(
        self, request: Request, arrival: int, seed: int, image_rules: ImageRules = PLAIN_IMAGES
    ) -> None:
        sampling = request.params if isinstance(request.params, Sampling) else _ONE_RESULT
        self.request = request
        self.sampling = sampling
        self.digest = request.adapter.ref.digest if request.adapter else None
        # The tuple keeps a digest apart from a tenant of the same name.
        self.group = request.tenant or request.fairness_id or (self.digest,)
        """Whose share of a server it counts against."""
        self.order = (request.priority, arrival)
        """Lower goes first. Setbacks may improve the priority."""
        self.num_setbacks = 0
        self.num_passes = 0
        """How many later ones of its group have started while it was the longest waiter."""
        if sampling.seed is not None:
            seed = sampling.seed
        self.seed = seed % 2**64
        self.matcher: TokenConstraint | None = None

        self.tokens = array("I", request.token_ids)  # unsigned, because that converts twice as fast
        self.num_tokens = len(self.tokens)
        """The length, with the tokens that steps in flight will sample."""
        self.num_prompt_tokens = self.num_tokens - request.generated
        self.max_length = self.num_prompt_tokens + sampling.max_tokens
        by_adapter = find_segments(
            request.adapter, self.tokens, self.num_prompt_tokens, self.max_length
        )
        self.segments = with_images(by_adapter, request.images, image_rules)
        self.num_scheduled = 0
        """How many tokens are cached, or are computed by a step that has been launched."""
        self.share_paid = 0.0
        """How much of its next segment's cost earlier steps have paid."""
        self.num_unscored = 0
        """How many prompt logprobs no step has been launched for."""

        self.row = NO_ROW
        self.num_allocated = 0
        """The position up to which spans may go before the cache manager must be asked again."""
        self.num_cached_pages = 0
        """How many of its pages have been offered to the prefix cache."""
        self.steps_blocked = 0
        """How many steps it has spent first in line without room for its adapter."""
        self.finished = False

        # The logprobs that have not been reported yet, or None if none are asked for.
        self.logprobs: list[Logprobs] | None = None
        self.prompt_logprobs: list[Logprobs] | None = None
        if sampling.logprobs is not None:
            self.logprobs = []
        if sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []
            self.num_unscored = self.num_tokens - 1

        self.cached_tokens = 0
        self.queued_seconds = 0.0
        self.queued_since: float | None = time.monotonic()
        """When it arrived, or None once it has first started."""
        self._num_reported = self.num_tokens
        self._page_hashes: list[bytes] = []

    @property
    def num_in_flight(self) -> int:
        """How many of its tokens only the device knows."""
        return self.num_tokens - len(self.tokens)

    @property
    def adapter_from(self) -> int:
        """The position from which its adapter applies. It is above 0 only for an aLoRA."""
        for segment in self.segments:
            if segment.digest:
                return segment.start
        return 0

    def is_behind(self, other: "Sequence") -> bool:
        """Return whether this sequence follows another in the line of one group."""
        return self.group == other.group and self.order > other.order

    def segment_at(self, position: int) -> Segment:
        """Return the segment that the token at this position belongs to."""
        return next(segment for segment in reversed(self.segments) if segment.start <= position)

    def page_hash(self, index: int) -> bytes:
        """Return a full page's key in the prefix cache.

        It covers the cache salt, and every token and segment up to the page's end.
        """
        hashes = self._page_hashes
        while len(hashes) <= index:
            start = len(hashes) * PAGE_TOKENS
            stop = start + PAGE_TOKENS
            assert stop <= len(self.tokens)
            parent = hashes[-1] if hashes else ascii(self.request.cache_salt).encode()
            for segment in self.segments:
                if start <= segment.start < stop and segment.hash_key:
                    parent = hashlib.sha256(parent + segment.hash_key).digest()
            hashes.append(hashlib.sha256(parent + self.tokens[start:stop]).digest())
        return hashes[index]

    def page_hashes(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the hashes of a range of pages. Each is computed only once it is asked for."""
        return map(self.page_hash, range(start, stop))

    def take_update(
        self,
        reason: FinishReason | None = None,
        pooled: np.ndarray | None = None,
        error: ManyloraError | None = None,
    ) -> Update:
        """Return all that has not been reported yet, and count it as reported."""
        update = Update(
            self.request.id,
            self.digest,
            self.tokens[self._num_reported :].tolist(),
            reason,
            self.logprobs,
            self.prompt_logprobs,
            self.cached_tokens,
            self.queued_seconds,
            pooled,
            error,
        )
        self._num_reported = len(self.tokens)
        if self.logprobs is not None:
            self.logprobs = []
        self.prompt_logprobs = None
        return update


Span = tuple[Sequence, int]
"""A sequence, and how many of its tokens a step computes."""
