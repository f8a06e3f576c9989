"""What the scheduler tells the runner, and what comes back: plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from manylora.protocol import Adapter, Logprobs, Pooling

LAST_SAMPLED = -1
"""In place of a token id: the one that the request sampled last, which only the device knows yet."""
NOT_FINITE = -1
"""In place of a sampled token: the request's logits were unusable."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the runner has room for."""

    rows: int
    step_tokens: int
    length: int = 0
    """The most tokens in a sequence."""
    pages: int = 0
    """Zero for pooling, where each input runs whole in one step."""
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
    new_pages: Sequence[tuple[int, int, int]] = ()
    """Row, index and page: what changed in the page table."""
    scorings: Sequence[Scoring] = ()
    pooling: Sequence[Pooling] = ()


@dataclass(frozen=True, kw_only=True)
class Result:
    """By position in the plan's `ending`, and for prompt logprobs in its `scorings`."""

    tokens: Sequence[list[int]] = ()
    logprobs: Mapping[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: Sequence[list[Logprobs]] = ()
    pooled: Sequence[np.ndarray] = ()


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
