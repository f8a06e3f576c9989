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
        narrowed = Batch(
            token_ids=self.token_ids.index_select(0, index),
            positions=self.positions.index_select(0, index),
            token_types=self.token_types.index_select(0, index),
            kernels=kernels,
        )
        return narrowed, [state.index_select(0, index) for state in states]
