from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.kernels.interface import Launch, Weight, launch
from manylora.kernels.onednn import linear


@dataclass(frozen=True)
class Dense:
    """A matrix in the model's dtype."""

    tensor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        return linear(x, self.tensor, bias)

    def dense(self) -> Tensor:
        return self.tensor.to_dense()


@dataclass(frozen=True)
class Unrounded:
    """A small matrix in 16 bits, whose products stay in float32."""

    tensor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        if x.is_cuda:
            out = torch.mm(x, self.tensor.T, out_dtype=torch.float32)
        else:
            out = x.float() @ self.tensor.float().T
        return out if bias is None else out + bias

    def dense(self) -> Tensor:
        return self.tensor


@dataclass(frozen=True)
class Joined:
    """The parts of one layer, where they differ in format."""

    parts: Sequence[Weight]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]))

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        out = torch.cat([part.matmul(x, None, launch) for part in self.parts], 1)
        return out if bias is None else out + bias

    def dense(self) -> Tensor:
        return torch.cat([part.dense() for part in self.parts])
