"""A short causal convolution of each channel: LFM's mixer, and the first half of Mamba's."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind


@dataclass(frozen=True, kw_only=True)
class ConvolutionWeights:
    """If `gated`, the product holds B, C and x, and the output is C conv(B x).

    Otherwise the output is silu(conv(x)), where x begins at the product's column `first`.
    """

    taps: Tensor
    """[taps, channels], the current token's last. Float32, like the rest."""
    bias: Tensor | None
    gated: bool
    first: int = 0
    history: Tensor | None = None
    """[pages, taps, channels]: the last inputs, each at its position modulo the taps.

    Without it, each span is a whole sequence.
    """
    page_table: Tensor | None = None
    """A row's first entry is its page."""


class ConvolutionOperations(Protocol):
    def convolve(self, x: LinearOutput, weights: ConvolutionWeights) -> Tensor: ...


CONVOLUTION: MixerKind[ConvolutionOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuConvolution", cuda=f"{__name__}.cuda:CudaConvolution"
)
