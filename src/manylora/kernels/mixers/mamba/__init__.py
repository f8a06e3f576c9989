"""Mamba-2's selective scan, and the norm after it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from manylora.kernels.interface import LinearOutput, MixerKind, NormWeights


@dataclass(frozen=True, kw_only=True)
class MambaWeights:
    """The product begins with the gates z, and ends with a time step for each head.

    The convolution's output holds x, B and C. Neighbouring heads share a group's B and C. For each
    head, with d = softplus(time + time_bias) within the limits: S <- S exp(rate d) + d x B^T, and
    the output is (S C + skip x) silu(z).
    """

    heads: int
    groups: int
    head_size: int
    state_size: int
    rates: Tensor
    """Float32, like the rest."""
    time_bias: Tensor
    time_limits: tuple[float, float]
    skip: Tensor
    norm: NormWeights
    state: Tensor | None = None
    """[pages, heads, head_size, state_size]. Without one, each span is a whole sequence."""
    page_table: Tensor | None = None
    """A row's first entry is its page."""


class MambaOperations(Protocol):
    def scan(self, x: LinearOutput, convolved: Tensor, weights: MambaWeights) -> Tensor: ...

    def norm(self, y: Tensor, weights: MambaWeights, mean_squares: Tensor | None) -> Tensor:
        """The RMS norm of each group of heads.

        Where ranks share a group, each has part of one, and `mean_squares` is the whole group's.
        """


MAMBA: MixerKind[MambaOperations] = MixerKind(
    cpu=f"{__name__}.cpu:CpuMamba", cuda=f"{__name__}.cuda:CudaMamba"
)
