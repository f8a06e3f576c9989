"""What layers hand to kernels, and the operations that a set of kernels offers for one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from types import MappingProxyType
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.table import Resident

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]


class Launch(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None: ...


COMPILER_OPTIONS = MappingProxyType({"enable_fp_fusion": True})
"""Fusing multiplies with adds changes the rounding, so Triton's default must not decide it."""


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Run a Triton kernel, with its arguments and options by name.

    At start-up, a compiler stands in for this function.
    """
    kernel[grid](**arguments, **COMPILER_OPTIONS)


class Weight(Protocol):
    """A matrix of [outputs, inputs], in any format."""

    @property
    def shape(self) -> torch.Size: ...

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        """x W^T + bias."""

    def dense(self) -> Tensor:
        """Its values, in the model's dtype."""


class Table(Weight, Protocol):
    """A matrix whose rows can be looked up. Its product with float32 is not rounded."""

    def __getitem__(self, index: Tensor) -> Tensor:
        """Those rows, in the model's dtype."""


class SamplingColumn(IntEnum):
    """The columns of a row's settings for the sampling kernel."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    DRAW = 4  # uniform in [0, 1)
    LOWEST = 5  # if not zero, the kernel writes here the lowest logit that the cut-offs kept


class Pending(Protocol):
    def add(self) -> None:
        """Finish the `base` of a `LinearOutput` in place, unless that has been done."""


class LinearOutput(NamedTuple):
    """A linear layer's output, which may still be in several parts.

    The kernel that reads it adds them up on the way, which saves a pass over the tensor.
    """

    base: Tensor
    """The main part. While something is pending it may be unwritten: read `settled` or `total`."""
    delta: Tensor | None = None
    """The adapters' part, if it is a tensor of its own."""
    pending: Pending | None = None
    """Work that `base` still lacks."""

    def settled(self) -> Tensor:
        """The output without `delta`, once the pending work is done."""
        if self.pending:
            self.pending.add()
        return self.base

    def total(self) -> Tensor:
        """The whole output, as one tensor."""
        if self.delta is None:
            return self.settled()
        return self.settled() + self.delta


class LinearWeights(NamedTuple):
    weight: Weight
    bias: Tensor | None
    site: int
    """The first part's index in an adapter's table. The other parts follow it."""
    widths: tuple[int, ...]


class NormWeights(NamedTuple):
    weight: Tensor
    """The weight and the bias are in float32."""
    bias: Tensor | None
    site: int
    eps: float
    centered: bool


class EmbeddingWeights(NamedTuple):
    weight: Tensor | Table
    site: int
    first: int
    """The token of this rank's first row."""
    adds_adapter: bool
    """Where the ranks' results are summed, one of them brings the adapter's rows."""
    multiplier: float


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    count: int
    top: int
    hidden: int
    width: int
    gate_up: Sequence[Weight]
    """A matrix for each expert, the gate's rows first if it is `gated`.

    A backend with grouped products has them all as one.
    """
    down: Sequence[Weight]
    gate_up_bias: Tensor | None = None
    """[count, up_parts * width]"""
    down_bias: Tensor | None = None
    site: int
    """The gate's, if there is one; up and down follow."""
    activation: Activation
    clamp: tuple[float, float] | None = None
    """The limit and the steepness of gpt-oss's activation, which then takes the other's place."""
    gated: bool = True
    """False: the activation is applied to up's output itself."""

    @property
    def up_parts(self) -> int:
        """The number of sites in `gate_up`."""
        return 2 if self.gated else 1


class RoutingRule(NamedTuple):
    """How a router's logits become a token's experts and their shares."""

    top: int
    normalise: bool = True
    """The chosen experts' scores are divided by their sum plus `eps`."""
    sigmoid: bool = False
    """Each score is a sigmoid of its own, in place of a softmax over all experts."""
    groups: int = 1
    top_groups: int = 1
    """Only so many of the `groups` of neighbouring experts are eligible.

    They are ranked by their best score, or with `sigmoid` by the sum of their best two.
    """
    scale: float = 1.0
    """A factor on the shares."""
    eps: float = 0.0


class Routing(NamedTuple):
    experts: Tensor
    """[tokens, top], distinct in each row."""
    shares: Tensor
    """[tokens, top], in float32: the weight of each chosen expert's output."""


class SharedExpert(NamedTuple):
    """An expert that every token takes, times the sigmoid of `logit` if there is one."""

    output: LinearOutput
    logit: LinearOutput | None = None


RunShared = Callable[[], SharedExpert]
"""Computes the shared expert, which a GPU does beside the routed ones."""


class Group(NamedTuple):
    """Neighbouring spans with one adapter."""

    adapter: Resident | None
    first: int
    stop: int


class Mix(NamedTuple):
    """The adapters of a step's pooled rows.

    Built-in classifiers pass it to their heads in place of one adapter.
    """

    groups: Sequence[Group]
    project: Callable[[Tensor, LinearWeights, int], Tensor]
    """A head of at most that many outputs, for every row with its own adapter."""


HeadAdapter = Resident | Mix | None

AddLora = Callable[[Tensor, Tensor, LinearWeights, Sequence[Group]], None]
"""Adds each group's LoRA to a head's outputs in place, given those and the head's inputs."""


@dataclass(frozen=True)
class Spans:
    """A step's tokens: one span a request, ordered by adapter."""

    rows: np.ndarray
    """Each request's stable row in the page table."""
    starts: np.ndarray
    """The position of each span's first token."""
    counts: np.ndarray
    groups: Sequence[Group]
    rotary_shifts: np.ndarray | None = None
    """What each span adds to its positions to find their rows in the rotary table."""
    last_keys: np.ndarray | None = None
    """For each token, its own position, or the last of its image. None if no token looks ahead."""
    verifies: bool = False
    """Each span is a decoded token, followed by any draft tokens."""

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each span begins in the flat batch, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def positions(self) -> np.ndarray:
        return np.arange(self.tokens) + np.repeat(self.starts - self.bounds[:-1], self.counts)

    @property
    def rotary_positions(self) -> np.ndarray:
        if self.rotary_shifts is None:
            return self.positions
        return self.positions + np.repeat(self.rotary_shifts, self.counts)

    @cached_property
    def firsts(self) -> "Spans":
        """The same spans, cut to their first tokens."""
        return replace(self, counts=np.ones_like(self.counts), last_keys=None, verifies=False)

    def rotated_by_token(self) -> "Spans":
        """The same spans, for a rotary table that has one row for each token of the step."""
        return replace(self, rotary_shifts=self.bounds[:-1] - self.starts)


Operations = TypeVar("Operations")


@dataclass(frozen=True)
class MixerKind(Generic[Operations]):
    """A way for tokens to reach each other, such as attention. Each has a folder in `mixers`.

    Its classes are named as "module:class", so that a backend imports only its own.
    """

    cpu: str
    """Has the operations. It is made for each step, from the step's `CpuKernels`."""
    cuda: str
    """A `CudaMixer`. It is made once, and lists and launches the work of each step."""


class Kernels(Protocol):
    """The operations of one step. Each of them applies each token's own adapter."""

    @property
    def narrowed(self) -> "tuple[Tensor, Kernels] | None":
        """The indices of the tokens that are read, and kernels for a step of those alone.

        It is None unless only one token of each span is read: the first to pool, or the last to
        sample.
        """

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor: ...

    def linear(self, x: Tensor, weights: LinearWeights) -> LinearOutput: ...

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum if `keep` is set."""

    def norm_onto(
        self, x: LinearOutput, residual: Tensor, weights: NormWeights, scale: Tensor | None
    ) -> Tensor:
        """(The norm of x, plus the residual) times `scale`, which holds one number."""

    def activate(
        self, x: LinearOutput, activation: Activation, gated: bool, times: Tensor | None = None
    ) -> Tensor:
        """The activation of x, multiplied element by element with `times`."""

    def route(self, logits: LinearOutput, rule: RoutingRule, bias: Tensor | None) -> Routing:
        """`bias` is added to the scores to choose the experts, and leaves their shares alone."""

    def experts(
        self, x: Tensor, routing: Routing, weights: ExpertWeights, run_shared: RunShared | None
    ) -> Tensor: ...

    def mixer(self, kind: MixerKind[Operations]) -> Operations:
        """The operations of one kind of token mixer, for this step."""
