from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.kernels.functional import normalise
from manylora.kernels.interface import HeadAdapter, LinearOutput, Mix, NormWeights
from manylora.kernels.table import Entry, Field
from manylora.layers.batch import Batch
from manylora.layers.layer import Layer, open_tensor, present
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Width
from manylora.weights.sites import Change, Site


class Norm(Layer):
    def __init__(
        self,
        width: int,
        eps: float,
        centered: bool,
        bias: bool,
        offset: float,
        multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self._multiplier = multiplier
        self._width = width
        self._eps = eps
        self._centered = centered
        self._has_bias = bias
        self._offset = offset

    def sites(self, path: str) -> Sequence[Site]:
        width = self._width
        return [
            Site(
                name=path,
                kind="norm",
                inputs=width,
                outputs=width,
                bias=self._has_bias,
                offset=self._offset,
            )
        ]

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        def read(tensor: str) -> Tensor:
            if sites[0].untrained:
                return torch.full((self._width,), torch.nan)
            return open_tensor(checkpoint, sites[0], tensor)[:].to("cpu", torch.float32, copy=True)

        self.untrained = sites[0].untrained
        self._weight = read("weight")
        self._bias = read("bias") if self._has_bias else None
        weight = context.put(self._gain(self._weight), torch.float32)
        bias = None if self._bias is None else context.put(self._bias, torch.float32)
        self.weights = NormWeights(weight, bias, first, self._eps, self._centered)

    def pack(self, part: int, change: Change) -> Entry:
        """Both tensors or neither, so that kernels make one choice."""
        weight = self._weight if change.weight is None else change.weight.float()
        bias = self._bias if change.bias is None else change.bias
        return present({Field.SCALE: self._gain(weight), Field.BIAS: bias})

    def _gain(self, weight: Tensor) -> Tensor:
        return (weight + self._offset) * self._multiplier

    def forward(
        self, x: Tensor | LinearOutput, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        """The norm of x + residual."""
        return batch.kernels.norm(_as_output(x), residual, self.weights, False)[0]

    def add(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum: the next residual."""
        return batch.kernels.norm(_as_output(x), residual, self.weights, True)

    def onto(
        self, x: Tensor | LinearOutput, residual: Tensor, batch: Batch, scale: Tensor | None = None
    ) -> Tensor:
        """The residual plus the norm of x. `scale` holds one number, which multiplies that sum."""
        return batch.kernels.norm_onto(_as_output(x), residual, self.weights, scale)

    def each(self, x: Tensor, batch: Batch) -> Tensor:
        """The norm of each stretch of this layer's width in a token's x."""
        return self.forward(x.reshape(len(x), -1, self._width), batch).view(x.shape)

    def outside(self, x: Tensor, adapter: HeadAdapter) -> Tensor:
        """The norm of pooled rows, for use between heads."""
        if isinstance(adapter, Mix):
            if any(
                own.layout.table[self.weights.site, Field.SCALE]
                for own, _, _ in adapter.groups
                if own
            ):
                return torch.cat(
                    [self.outside(x[first:stop], own) for own, first, stop in adapter.groups]
                )
            adapter = None
        weight = adapter.tensor(self.weights.site, Field.SCALE, self._width) if adapter else None
        if adapter is None or weight is None:
            return normalise(x, self.weights.weight, self.weights.bias, self.weights)
        return normalise(
            x, weight, adapter.tensor(self.weights.site, Field.BIAS, self._width), self.weights
        )


def _as_output(x: Tensor | LinearOutput) -> LinearOutput:
    return x if isinstance(x, LinearOutput) else LinearOutput(x)


class RMSNorm(Norm):
    """`offset` is added to the stored weight: 1 for Gemma. `multiplier` scales the result."""

    def __init__(
        self, width: int, eps: float, *, offset: float = 0.0, multiplier: float = 1.0
    ) -> None:
        super().__init__(
            width, eps, centered=False, bias=False, offset=offset, multiplier=multiplier
        )


class GroupNorm(RMSNorm):
    """The weights of an RMS norm over groups of its columns, for a mixer whose kernels apply it."""

    def __init__(self, width: int | Width, eps: float, *, offset: float = 0.0) -> None:
        self._columns = Width.of(width)
        super().__init__(self._columns.whole, eps, offset=offset)

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self._ranks = context.ranks
        super().load(sites, first, checkpoint, context)

    def _gain(self, weight: Tensor) -> Tensor:
        return self._columns.take(super()._gain(weight), 0, self._ranks)


class LayerNorm(Norm):
    def __init__(
        self, width: int, eps: float, *, bias: bool = True, optional: bool = False
    ) -> None:
        super().__init__(width, eps, centered=True, bias=bias, offset=0.0)
        self.optional = optional
