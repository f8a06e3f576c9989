from collections.abc import Sequence

import torch

from manylora.layers.layer import Layer
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Width
from manylora.weights.sites import Site


class Vector(Layer):
    """A small tensor that no adapter changes, such as decay rates, in float32 as `values`.

    The checkpoint names it as the model does, plus `suffix`. Ranks may split its first dimension.
    """

    def __init__(self, length: int | Width, *rest: int, suffix: str = "") -> None:
        super().__init__()
        self._length = Width.of(length)
        self._rest = rest
        self._suffix = suffix

    def sites(self, path: str) -> Sequence[Site]:
        self._name = path + self._suffix
        return ()

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        whole = checkpoint.open(self._name, (self._length.whole, *self._rest))
        self.values = context.put(self._length.take(whole, 0, context.ranks), torch.float32)


class Scalar(Layer):
    """One stored number that no adapter changes, kept on the host as `value`."""

    def sites(self, path: str) -> Sequence[Site]:
        self._name = path
        return ()

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self.value = float(checkpoint.open(self._name, ())[...])
