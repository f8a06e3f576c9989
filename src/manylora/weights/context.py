"""Where a base's weights go as they load, and in what form a backend wants them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.formats import Matrix, QuantizedMatrix
from manylora.kernels.interface import Table, Weight
from manylora.weights.sharding import Ranks


class Matmul(NamedTuple):
    """A backend's plain products."""

    in_float32: Callable[[Tensor, Tensor], Tensor]
    """x W^T, for heads."""
    pack: Callable[[QuantizedMatrix, torch.dtype], Weight | None] | None = None
    """A quantized matrix in a form that its kernels read, if they can."""
    grouped: bool = False
    """It multiplies by a stack of experts in one launch, and wants them as one matrix."""
    pack_plain: Callable[[Tensor, torch.dtype], Weight] | None = None
    """Its own form of a matrix of floats, which may then be narrower than the model's dtype."""
    pack_table: Callable[[Matrix, torch.dtype], Table] | None = None
    """Its own form of an embedding or a head."""


@dataclass(frozen=True)
class LoadContext:
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    max_positions: int
    matmul: Matmul
    cache_dtype: torch.dtype | None = None
    """Of keys and values, if it is not the model's."""
    expanded: Counter[str] = field(default_factory=Counter)
    """By kind of code, the bytes that quantized weights take where they could not stay packed."""

    def put_matrix(self, matrix: Tensor) -> Tensor:
        """As `put`, but in the stored dtype if that is narrower and the backend reads it."""
        if self.matmul.pack_plain and matrix.dtype.itemsize < self.dtype.itemsize:
            return self.put(matrix, matrix.dtype)
        return self.put(matrix)

    def unpacked(self) -> "LoadContext":
        """The same context, for a layer that wants its matrix as a plain tensor."""
        return replace(self, matmul=self.matmul._replace(pack=None, pack_plain=None))

    def put(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy, so that nothing keeps pointing into a file."""
        return torch.empty(tensor.shape, device=self.device, dtype=dtype or self.dtype).copy_(
            tensor
        )
