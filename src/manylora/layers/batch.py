from typing import NamedTuple

from torch import Tensor

from manylora.kernels.interface import Kernels


class Batch(NamedTuple):
    """One step's tokens, flat and unpadded. Models pass it to every layer."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    kernels: Kernels
