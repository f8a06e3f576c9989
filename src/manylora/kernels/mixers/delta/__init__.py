"""The gated delta rule, which is Qwen's linear attention."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    """A gated delta layer. Its product holds queries, keys, values, output gates, write gates and
    time steps.

    The first three pass a causal convolution and SiLU, and queries and keys get unit length. Then
    for each head: S <- S exp(rate softplus(time + time_bias)), S <- S + sigmoid(write) (v - S k)
    k^T, and the output is norm(S q / sqrt(key_size)) silu(gate). Neighbouring heads share a query
    and a key.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    convolution: Tensor
    """[taps, channels], the current token's last. Float32, like the rest."""
    rates: Tensor
    time_bias: Tensor
    norm: NormWeights
    sigmoid_gate: bool = False
    """The output gate takes a sigmoid in place of SiLU."""
    state: Tensor | None = None
    """[pages, heads, value_size, key_size]. Without one, each span is a whole sequence."""
    history: Tensor | None = None
    """[pages, taps, channels]: the convolution's last inputs, each at its position modulo the taps.
    """
    page_table: Tensor | None = None
    """A row's first entry is its page."""


class DeltaOperations(Protocol):
    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor: ...


DELTA: MixerKind[DeltaOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuDelta", cuda=f"{__name__}.cuda:CudaDelta"
)
