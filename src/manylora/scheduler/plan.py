"""The plain data that passes between the scheduler and the runner."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from manylora.config.engine import PAGE_TOKENS
from manylora.protocol import Adapter, Logprobs, Pooling, PromptImage

TYPICAL_LENGTH = 4096
"""Memory is divided among the pools so that sequences of this length fill them all at once."""
LAST_SAMPLED = -1
"""Stands for the token that a request sampled last, while only the device knows it."""
NOT_FINITE = -1
"""Stands for a sampled token when the request's logits were unusable."""


class Pool(NamedTuple):
    """Describes the pages of a group of like layers, as a KV cache group does in vLLM."""

    pages: int
    window: int | None = None
    """How far back its layers attend, if they have a sliding window."""
    recurrent: bool = False
    """Whether a page is one sequence's whole recurrent state, rather than keys and values."""

    @property
    def longest_span(self) -> int:
        """The most tokens that fit beside a window. Either end may take up part of a page."""
        return (self.pages - 2) * PAGE_TOKENS - (self.window or 0)

    @property
    def slides(self) -> bool:
        """Whether the pool holds a whole window, and so a sequence of any length."""
        return self.window is not None and self.longest_span >= PAGE_TOKENS

    def first_page(self, position: int) -> int:
        """Return the index of the oldest page that a token at this position attends to."""
        if self.window is None:
            return 0
        return max(position - self.window, 0) // PAGE_TOKENS

    def pages_for(self, length: int) -> int:
        """Return how many pages one sequence of this length needs."""
        if self.recurrent:
            return 2  # its state and one snapshot
        if self.window is not None:
            length = min(length, self.window + 3 * PAGE_TOKENS)
        return math.ceil(length / PAGE_TOKENS)


class PrefillBudget(NamedTuple):
    """The prefill work that keeps running streams waiting for about a tenth of a second."""

    tokens: float
    """How many tokens that is at the start of a prompt."""
    context: float
    """The position at which attention makes a token cost twice as much."""


class ImageRules(NamedTuple):
    """What the scheduler must know of a model's images."""

    two_way: bool = False
    """Whether an image's tokens see each other, so that no span may end inside one."""
    grid_merge: int = 0
    """For M-RoPE: the side of a feature, in patches. 0 if positions are plain."""
    feature_cost: float = 0.0
    pair_cost: float = 0.0
    """The tower's time for each feature, and for each pair of them, in tokens of a prompt."""
    step_features: float = math.inf
    """The most features in a step of inputs that run whole."""

    def fit_in_step(self, images: Iterable[PromptImage]) -> bool:
        return sum(image.num_features for image in images) <= self.step_features

    def cost(self, image: PromptImage) -> float:
        count = image.num_features
        return count * (self.feature_cost + count * self.pair_cost)

    def grid(self, image: PromptImage) -> tuple[int, int]:
        """Return an image's rows and columns of features, under M-RoPE."""
        _, rows, columns = image.arrays["image_grid_thw"][0].tolist()
        return rows // self.grid_merge, columns // self.grid_merge

    def rotary_shift(self, image: PromptImage) -> int:
        """Return how an image moves later tokens' rotary positions: it takes up its longer side."""
        if not self.grid_merge:
            return 0
        return max(self.grid(image)) - image.num_features


PLAIN_IMAGES = ImageRules()


class Readout(enum.Enum):
    """Which of a sequence's hidden states the task reads."""

    LAST_TOKEN = enum.auto()
    """Generation samples the next token from the last one's state."""
    FIRST_TOKEN = enum.auto()
    """An encoder's classifier reads only the first token."""
    ALL_TOKENS = enum.auto()
    """Other pooling may read any token."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the runner has room for, and what its task needs from a plan."""

    rows: int
    """The most running sequences. Each has a stable row in the device's tables."""
    step_tokens: int
    """The most tokens in a step."""
    length: int = 0
    """The most tokens in a sequence."""
    readout: Readout = Readout.LAST_TOKEN
    pools: tuple[Pool, ...] = ()
    """The pools of the KV cache. A recurrent pool comes last."""
    prefill_budget: PrefillBudget | None = None
    paces_streams: bool = True
    """Whether that budget bounds a step while requests stream. With tenants, it always does."""
    max_speculative_batch: int = 0
    """A decoding step of this many tokens takes up to twice as long as one of a single token.

    It is 0 if the runner takes no drafts.
    """
    has_draft_head: bool = False
    looks_ahead: bool = False
    """Whether a token's entry in the cache also depends on the next token, as a draft head's does.
    """
    adapter_bytes: int = 0
    prefix_caching: bool = True
    images: ImageRules = PLAIN_IMAGES

    @property
    def keeps_state(self) -> bool:
        """Whether sequences outlive a step. If not, each input runs whole in one step."""
        return bool(self.pools)


class Replay(NamedTuple):
    """Tokens that a recurrent state must take again, from before its drafts."""

    row: int
    start: int
    num_tokens: int
    first_kept: int
    """Where their inputs begin among those that recurrent layers have kept."""


class CacheChanges(NamedTuple):
    """What the runner must do to the KV cache before a step, in this order."""

    pages: dict[tuple[int, int, int], int]
    """New entries of the page tables, by pool, row and index."""
    replays: list[Replay]
    copies: list[tuple[int, int]]
    """The source and destination pages of recurrent states to copy, in order."""


class Scoring(NamedTuple):
    """A run of prompt tokens that need logprobs."""

    first: int
    """Where the hidden states that predict them begin, among those that the plan asks for."""
    targets: np.ndarray
    """The ids of the tokens."""
    top: int
    """How many of the likeliest tokens to report at each position."""
    digest: str | None


class PlannedImage(NamedTuple):
    """An image of which a step computes some or all tokens."""

    row: int
    image: PromptImage
    owner: tuple[str, str]
    """The tenant and the cache salt. Encodings are shared only within them."""


class EarlyEncoding(NamedTuple):
    """An image so large that the tower works on it for some steps before any of its tokens run."""

    planned: PlannedImage
    digest: str | None
    share: float
    """How much of that work should be done when this step ends."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One step's input: a span of tokens for each request, ordered by adapter."""

    token_ids: np.ndarray
    """The tokens of all spans, as one flat batch."""
    rows: np.ndarray
    """Each span's row in the device's tables."""
    starts: np.ndarray
    """The position of each span's first token in its sequence."""
    counts: np.ndarray
    """How many tokens each span has."""
    groups: Sequence[tuple[str | None, int]]
    """Each adapter's digest, and the index of the span before which its spans stop."""
    ending: np.ndarray
    """The spans that reach the end of their sequence, and so give a token or a pooled result."""
    logit_indices: np.ndarray | None
    """The tokens of the flat batch whose hidden states are wanted. None means all, in order.

    One for each ending span comes first, and then those of the scorings.
    """
    cache: CacheChanges
    scorings: Sequence[Scoring] = ()
    pooling: Sequence[Pooling] = ()
    """Each span's settings, if the task pools."""
    images: Sequence[PlannedImage] = ()
    """In the order of their tokens in the flat batch."""
    early_encoding: EarlyEncoding | None = None
    """A step that has this may have no span at all."""
    rotary_shifts: Mapping[int, int] = field(default_factory=dict)
    """By row, what the images that end before its span add to its rotary positions."""
    verifies: bool = False
    """Every span ends, and all but its first token are drafts. Each token gives logits."""
    first_kept: int = 0
    """Where recurrent layers keep such a step's inputs. Steps alternate between two places, since
    the next one may run before the replays of this one."""
    num_head_drafts: int = 0
    """How many tokens the draft head guesses after each span. Every span then ends."""
    following_tokens: np.ndarray | None = None
    """The token after each span, or LAST_SAMPLED, if the cache looks ahead."""

    @property
    def involves_images(self) -> bool:
        return bool(self.images or self.early_encoding or self.rotary_shifts)


@dataclass(frozen=True, kw_only=True)
class Result:
    """One step's output, in the order of the plan's `ending`."""

    tokens: Sequence[list[int]] = ()
    """The drafts that stood, and then one more token."""
    logprobs: Mapping[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: Sequence[list[Logprobs]] = ()
    """These follow the plan's `scorings` instead."""
    pooled: Sequence[np.ndarray] = ()
    """A vector that has overflowed is NaN throughout."""
    head_drafts: Sequence[list[int]] = ()
    """What the draft head expects after `tokens`."""


class ArenaUpload(NamedTuple):
    """Copy an adapter into the arena, at this offset in bytes."""

    adapter: Adapter
    offset: int


class Move(NamedTuple):
    """Slide an adapter down to a lower offset in the arena, to join free space."""

    digest: str
    offset: int


class Evict(NamedTuple):
    """Take an adapter out of the arena."""

    digest: str
    forget: bool
    """Whether to drop the host's copy too."""


Transfer = ArenaUpload | Move | Evict
