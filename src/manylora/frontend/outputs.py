"""Results, under vLLM's names. Each one also names the adapter that produced it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manylora.frontend.params import LoRARequest
from manylora.protocol import FinishReason


class Logprob(NamedTuple):
    logprob: float
    rank: int
    decoded_token: str | None = None


PositionLogprobs = dict[int, Logprob]
"""By token id: the token at that position first, then the likeliest tokens, best first."""


@dataclass(slots=True, kw_only=True)
class RequestMetrics:
    """The counts and timings of one sequence. Times are from `time.time()`."""

    adapter_name: str | None
    adapter_digest: str | None = None
    tenant: str = ""
    prompt_tokens: int
    max_tokens: int = 0
    """The most tokens that it may generate, which is 0 for pooling."""
    n: int = 1
    choice: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    arrival_time: float
    time_in_queue: float = 0.0
    first_token_time: float | None = None
    """This stays None when the engine sent all of the tokens at the end."""
    last_token_time: float | None = None
    finished_time: float | None = None
    finish_reason: FinishReason | None = None


class TokenCounts(NamedTuple):
    """What one call has used, as the `usage` of its answer has it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class SamplingMask(NamedTuple):
    token_ids: list[list[int]]
    """For each generated token, those that it was drawn among, in ascending order."""


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: str | None = None
    """One of stop, length and abort, or None until the end."""
    stop_reason: int | str | None = None
    """The caller's stop string or stop token that ended it. None for EOS."""
    sampling_mask: SamplingMask | None = None
    """Set with `return_sampling_mask`, for a request that top_k, top_p or min_p cuts."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True, kw_only=True)
class _Output:
    request_id: str
    index: int
    """The prompt's position in its call."""
    prompt_token_ids: list[int]
    finished: bool
    num_cached_tokens: int
    adapter_name: str | None
    adapter_digest: str | None
    """The content digest of the adapter that the engine computed with. None: the base model."""
    lora_request: LoRARequest | None
    metrics: RequestMetrics


@dataclass(slots=True, kw_only=True)
class RequestOutput(_Output):
    prompt: str | None
    prompt_logprobs: list[PositionLogprobs | None] | None
    """One entry for each prompt token; the first is None.

    Among deltas, only a prompt's first output has it.
    """
    outputs: list[CompletionOutput]


@dataclass(slots=True)
class PoolingOutput:
    """A float32 vector, with a view of it for each task."""

    data: np.ndarray
    labels: tuple[str, ...] = ()

    @property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def probs(self) -> list[float]:
        return self.data.tolist()

    @property
    def score(self) -> float | list[float]:
        """One number, or a list from a head of several labels."""
        return self.data.item() if self.data.size == 1 else self.data.tolist()

    @property
    def label(self) -> str | None:
        """The name of the likeliest class."""
        return self.labels[self.data.argmax()] if len(self.labels) == self.data.size else None

    @property
    def num_classes(self) -> int:
        return self.data.size

    @property
    def hidden_size(self) -> int:
        return self.data.size


@dataclass(slots=True, kw_only=True)
class PoolingRequestOutput(_Output):
    outputs: PoolingOutput
