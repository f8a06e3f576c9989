"""What crosses the boundary between a front end and an engine: plain, picklable data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from manylora.errors import ManyloraError

Task = Literal["generate", "embed", "classify"]
Tier = Literal["device", "host", "disk"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True)
class ImageSupport:
    """How a model takes images."""

    model_type: str
    """The whole model's type in config.json, which says how its images are prepared."""
    token_id: int
    """The token that stands in the prompt wherever a feature of an image goes."""
    max_tokens: int
    """The most features of one image that the engine has kept memory for."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a started engine serves."""

    architecture: str
    task: Task
    device: str
    dtype: str
    max_model_len: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    """From config.json and generation_config.json. The tokenizer may add its own."""
    labels: tuple[str, ...]
    """The classifier's label names; empty for other tasks."""
    kv_pages: int
    adapter_memory: int
    host_adapter_memory: int
    step_tokens: int = 0
    step_inputs: int = 0
    """The most sequences in a step."""
    images: ImageSupport | None = None
    """None if the model has no vision tower that is served, or if it was left unloaded."""


@dataclass(frozen=True)
class AdapterRef:
    """One version of an adapter's files. The name is for people; the digest is the identity."""

    name: str
    digest: str
    path: str
    """The local folder that holds adapter_config.json. A mix has none."""
    parts: tuple[tuple["AdapterRef", float], ...] = ()
    """The adapters that a mix sums, with their weights. None of them is a mix."""
    is_just_hashed: bool = field(default=False, compare=False)
    """The server wrote these files and hashed them a moment ago, so one load may trust the digest.

    An `Adapter`'s ref never says so, and every later read is verified.
    """


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter that the engine has read and accepted.

    Only such an adapter can be put in a request.
    """

    ref: AdapterRef
    nbytes: int
    """Its size on the device."""
    rank: int
    """The largest rank of any of its modules."""
    targets: tuple[str, ...]
    """The last names of the modules that it changes, such as q_proj."""
    vocab_size: int
    labels: tuple[str, ...] = ()
    dimensions: int = 0
    """The width of its embeddings; 0 for other tasks."""
    invocation: tuple[int, ...] = ()
    """An aLoRA applies from the last occurrence of these tokens in the prompt.

    Without one, it does not apply.
    """
    warnings: tuple[str, ...] = ()
    """Repairs made to read it, and anything else that its owner should know."""


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    """A limit on the tokens of a reply's reasoning, and the markers of that reasoning."""

    tokens: int
    open: str
    close: str
    answer_opens: str
    """If a format marks its answer, reasoning may open until then. Otherwise only at the start."""
    opened: bool
    """The prompt ends within the reasoning."""
    closing: tuple[int, ...]
    """The tokens that are forced once the budget is spent."""
    closing_again: tuple[int, ...]
    """The tokens that are forced if the model then opens its reasoning anew."""


@dataclass(frozen=True)
class Grammar:
    """A constraint on generated tokens, already validated by the front end."""

    source: str
    """An llguidance grammar. Empty if the thinking budget is the only constraint."""
    tokenizer: str
    """The local folder of the request's tokenizer."""
    thinking: ThinkingBudget | None = None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to generate one sequence.

    The front end has checked every value, and expands `n` itself.
    """

    max_tokens: int
    """This is at least 1."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    """Every token that ends the sequence, EOS included unless it is ignored.

    That token is returned.
    """
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    suppressed_tokens: tuple[int, ...] = ()
    """Never generated. Most requests to one model have the same, which the sampler bans at once."""
    grammar: Grammar | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """Processed: after biases, penalties, masks, the temperature and the cut-offs."""
    sampling_mask: bool = False
    """Report the tokens that each draw chose among. Needs `logprobs`, in a processed mode."""

    @property
    def reads_history(self) -> bool:
        """Whether a token's logits are changed according to the tokens before it."""
        has_penalty = (
            self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        )
        return bool(has_penalty or self.min_tokens or self.bad_words)

    @property
    def is_cut(self) -> bool:
        """Whether it draws among only the likeliest tokens."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How to turn one input into a vector or scores."""

    use_activation: bool | None = None
    """Normalise an embedding, or put logits through a sigmoid or softmax.

    None: as the checkpoint says.
    """
    dimensions: int | None = None
    second_segment: int | None = None
    """Where token type 1 starts, in a pair."""
    prompt_length: int = 0
    """How many leading tokens are an instruction, which some pooling configs leave out."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptImage:
    """One image of a prompt, as its processor has prepared it."""

    identity: bytes
    """A hash of the pixels and of the processor's settings. Equal identities mean equal arrays."""
    ranges: tuple[tuple[int, int], ...]
    """The start and stop of each run of tokens that the image's features replace, in order.

    Only these positions are the image's, whatever ids other tokens have.
    """
    arrays: Mapping[str, np.ndarray]
    """What the image processor returns for this image alone, under its names and in its shapes."""
    scale: tuple[float, float, float] = (1.0, 1.0, 1.0)
    shift: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The tower gets `pixel_values * scale + shift` in each colour, so pixels travel as bytes."""

    @property
    def start(self) -> int:
        return self.ranges[0][0]

    @property
    def stop(self) -> int:
        return self.ranges[-1][1]

    @property
    def num_features(self) -> int:
        return sum(stop - start for start, stop in self.ranges)


@dataclass(kw_only=True)  # not frozen, which would make one three times as slow to build
class Request:
    id: str
    """Unique among unfinished requests."""
    token_ids: Sequence[int]
    params: Sampling | Pooling
    adapter: Adapter | None
    """Has no default, so that no caller can drop it by omission."""
    stream: bool = True
    """If False, the request gets one update, at its end."""
    priority: int = 0
    """Lower goes first."""
    tenant: str = ""
    """Tenants share the engine by their weights, and a priority then counts only within one."""
    weight: float = 1.0
    fairness_id: str = ""
    """Without a tenant, who shares the engine with whom. Without either, adapters do."""
    cache_salt: str = ""
    generated: int = 0
    """How many of the last token_ids a lost replica has generated already.

    They count toward max_tokens.
    """
    images: Sequence[PromptImage] = ()
    """The prompt's images, in order."""


class Logprobs(NamedTuple):
    """One position: as `Sampling.logprobs_mode` says, or in a prompt under the model's own
    distribution.
    """

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    sampling_mask: np.ndarray | None = None


class Update(NamedTuple):
    """What a request has produced since its last update. The last update has a finish reason."""

    request_id: str
    digest: str | None
    """The adapter that the engine computed with."""
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """On the first update: one entry for each prompt token after the first."""
    cached_tokens: int = 0
    queued_seconds: float = 0.0
    pooled: np.ndarray | None = None
    error: ManyloraError | None = None


class Stats(NamedTuple):
    """The engine's load now, and its counters since the start."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    adapter_bytes: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    steps: int = 0
    step_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    """How many draft tokens were proposed, and how many of them stood."""
    silent_seconds: float = 0.0
    """Of several replicas, the longest that one has said nothing. Idle ones answer pings."""


# Commands, from the front end. One with a `call` number is answered by a Reply with that number.


class Submit(NamedTuple):
    requests: Sequence[Request]
    more: bool = False
    """Whether another Submit follows as soon as these are launched."""


class Abort(NamedTuple):
    """Each unfinished request gets a last update; other ids are passed over."""

    request_ids: Sequence[str]


class LoadAdapter(NamedTuple):
    """Read and check an adapter, off the step's thread. The reply holds an Adapter."""

    call: int
    ref: AdapterRef


class ReadAhead(NamedTuple):
    """Read a folder whose digest is not known yet, for the LoadAdapter that follows.

    The reply holds its hashes.
    """

    call: int
    name: str
    folder: str


class PinAdapter(NamedTuple):
    """Keep an adapter on the device, or stop doing so."""

    call: int
    adapter: Adapter
    pinned: bool = True


class DropAdapter(NamedTuple):
    """Unpin an adapter, and free its memory as soon as no submitted request needs it."""

    digest: str


class ResetPrefixCache(NamedTuple):
    call: int


class Ping(NamedTuple):
    """The step loop answers with a Progress."""


class Shutdown(NamedTuple):
    pass


Command = (
    Submit
    | Abort
    | LoadAdapter
    | ReadAhead
    | PinAdapter
    | DropAdapter
    | ResetPrefixCache
    | Ping
    | Shutdown
)


# Events, from the engine.


class Progress(NamedTuple):
    """Sent after each step, and whenever the stats change between steps."""

    updates: list[Update]
    stats: Stats

    def __reduce__(self) -> tuple:
        """Pickle the updates as plain tuples, which is ten times as fast as named ones."""
        rows = [
            (
                request_id,
                digest,
                tokens,
                reason,
                None if logprobs is None else [*map(tuple, logprobs)],
                rest,
            )
            for request_id, digest, tokens, reason, logprobs, *rest in self.updates
        ]
        return _unpickle_progress, (rows, self.stats)


def _unpickle_progress(rows: list[tuple], stats: Stats) -> Progress:
    updates = [
        Update(
            request_id, digest, tokens, reason, logprobs and [*map(Logprobs._make, logprobs)], *rest
        )
        for request_id, digest, tokens, reason, logprobs, rest in rows
    ]
    return Progress(updates, stats)


class Reply(NamedTuple):
    call: int
    value: Adapter | Mapping[str, str] | None = None
    error: ManyloraError | None = None


class TierChanged(NamedTuple):
    """The nearest place that holds an adapter has changed."""

    digest: str
    tier: Tier


Event = Progress | Reply | TierChanged
