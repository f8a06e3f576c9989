"""The operations of a step without adapters, in PyTorch and so on any device."""

from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.functional import ACTIVATIONS, normalise
from manylora.kernels.interface import Activation, LinearOutput, NormWeights


class PortableKernels(CpuKernels):
    """A model that runs transformers' code is checked with these, before any backend starts."""

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        total = x.total() if residual is None else x.total() + residual
        return normalise(total, weights.weight, weights.bias, weights), total

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, 1)
        return ACTIVATIONS[activation](gate).mul_(up)
