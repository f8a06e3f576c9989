"""What the scheduler tells the runner, and what comes back: plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from manylora.config.engine import PAGE_TOKENS
from manylora.protocol import Adapter, Logprobs, Pooling

TYPICAL_LENGTH = 4096
"""Memory is divided among the pools so that sequences of this length fill them all at once."""
LAST_SAMPLED = -1
"""In place of a token id: the one that the request sampled last, which only the device knows yet.
"""
NOT_FINITE = -1
"""In place of a sampled token: the request's logits were unusable."""


class Pool(NamedTuple):
    """The pages of a group of like layers."""

    pages: int
    window: int | None = None
    """How far back its layers attend."""
    recurrent: bool = False
    """A page is one sequence's whole state."""

    @property
    def longest_span(self) -> int:
        """What fits beside a window. Either end may take up part of a page."""
        return (self.pages - 2) * PAGE_TOKENS - (self.window or 0)

    @property
    def slides(self) -> bool:
        """It holds a whole window, and so a sequence of any length."""
        return self.window is not None and self.longest_span >= PAGE_TOKENS

    def first_page(self, position: int) -> int:
        """The oldest that a token at this position attends to."""
        return 0 if self.window is None else max(position - self.window, 0) // PAGE_TOKENS

    def pages_for(self, length: int) -> int:
        """What one sequence needs. A recurrent one also counts a snapshot."""
        if self.recurrent:
            return 2
        return math.ceil(
            (length if self.window is None else min(length, self.window + 3 * PAGE_TOKENS))
            / PAGE_TOKENS
        )


class PrefillBudget(NamedTuple):
    """The prompt work that keeps running streams waiting for about a tenth of a second."""

    tokens: float
    """At the start of a prompt."""
    context: float
    """The position at which a token costs twice as much."""


class CacheChanges(NamedTuple):
    """What to do before a step."""

    pages: dict[tuple[int, int, int], int]
    """New entries of the page tables, by pool, row and index."""
    copies: list[tuple[int, int]]
    """Recurrent states to copy, in order: from which page, and to which."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the runner has room for."""

    rows: int
    step_tokens: int
    length: int = 0
    """The most tokens in a sequence."""
    generates: bool = True
    """False for pooling, where each input runs whole in one step and nothing is kept."""
    pools: tuple[Pool, ...] = ()
    """A recurrent one comes last."""
    pace: PrefillBudget | None = None
    max_speculative_batch: int = 0
    """A decoding step of this many tokens takes little longer than one of a single token."""
    adapter_bytes: int = 0
    prefix_caching: bool = True


class Scoring(NamedTuple):
    """Prompt positions that need logprobs: those of `targets`, from the batch's token `first` on."""

    first: int
    targets: np.ndarray
    top: int
    digest: str | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One step: a span of tokens for each request, ordered by adapter."""

    token_ids: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    groups: Sequence[tuple[str | None, int]]
    """Each adapter's digest, and the span before which its spans stop."""
    ending: np.ndarray
    """The spans that reach the end of their sequence, and so give a token or a pooled result."""
    cache: CacheChanges
    scorings: Sequence[Scoring] = ()
    pooling: Sequence[Pooling] = ()


@dataclass(frozen=True, kw_only=True)
class Result:
    """By position in the plan's `ending`, and for prompt logprobs in its `scorings`."""

    tokens: Sequence[list[int]] = ()
    logprobs: Mapping[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: Sequence[list[Logprobs]] = ()
    pooled: Sequence[np.ndarray] = ()
    """One that has overflowed is NaN throughout."""


class Upload(NamedTuple):
    adapter: Adapter
    offset: int


class Move(NamedTuple):
    """To a lower offset."""

    digest: str
    offset: int


class Evict(NamedTuple):
    digest: str
    forget: bool
    """The host's copy goes too."""


Transfer = Upload | Move | Evict
