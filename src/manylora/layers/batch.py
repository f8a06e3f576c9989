from typing import NamedTuple

from torch import Tensor

from manylora.kernels.interface import Kernels


class Batch(NamedTuple):
    """One step's tokens, flat and unpadded. Models pass it to every layer."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    kernels: Kernels

    def narrow(self, *states: Tensor) -> tuple["Batch", list[Tensor]]:
        """After the last attention, keep only the token of each span that is read.

        See `FastPath`.
        """
        assert self.kernels.narrowed
        index, kernels = self.kernels.narrowed
        ids, positions, types, *kept = (
            tensor.index_select(0, index) for tensor in (*self[:3], *states)
        )
        return Batch(ids, positions, types, kernels), kept
