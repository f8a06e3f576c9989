"""Qwen4's hyper-connections, which mix a token's several residual streams."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights


@dataclass(frozen=True, kw_only=True)
class StreamWeights:
    count: int
    rank: int
    """The width between the two products that gate the streams."""
    norm: NormWeights


class Injection(NamedTuple):
    """A block's output, which has not been added to the streams yet."""

    output: LinearOutput
    shares: Tensor
    """[tokens, count], in float32: what multiplies the output for each stream."""


class StreamOperations(Protocol):
    """Streams are [tokens, count * width]."""

    def inject(
        self, streams: Tensor, injection: Injection | None, weights: StreamWeights
    ) -> tuple[Tensor, Tensor]:
        """Return the streams with the injection added, and the RMS norm of each."""

    def activate(self, x: LinearOutput, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        """Return silu(x / count) of the first `rank` columns, and 2 sigmoid(x / count) of any more.

        The latter are an `Injection`'s shares.
        """

    def blend(self, normed: Tensor, logits: LinearOutput, weights: StreamWeights) -> Tensor:
        """Return the mean over the streams of normed * sigmoid(logits)."""


STREAMS: MixerKind[StreamOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuStreams", cuda=f"{__name__}.cuda:CudaStreams"
)
