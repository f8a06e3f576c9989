"""Linear layers after the backbone. They run outside CUDA graphs, and an adapter may change their size."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.adapters.sites import Change, Site
from manylora.kernels.interface import Group
from manylora.kernels.product import arrange, product
from manylora.kernels.table import Entry, Field, Resident
from manylora.layers.checkpoint import Checkpoint
from manylora.layers.embedding import Embedding
from manylora.layers.layer import Layer, Placement, open_tensor, present, replaced_rows, scaled_b
from manylora.layers.parallel import Ranks, split


class Head(Layer):
    """Gives float32. An `optional` head may be missing from the checkpoint: then each adapter must bring it."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        resizes: Literal["vocabulary", "labels"] | None = None,
        tied_to: Embedding | None = None,
        soft_cap: float | None = None,
        optional: bool = False,
    ) -> None:
        super().__init__()
        self.optional = optional
        self.outputs = outputs
        self._inputs, self._has_bias, self._resizes, self._soft_cap = inputs, bias, resizes, soft_cap
        self._tied: tuple[Embedding, ...] = (tied_to,) if tied_to else ()  # so that it is not taken for a child module

    def untie(self) -> None:
        self._tied = ()

    def sites(self, path: str) -> Sequence[Site]:
        return [
            Site(
                name=path,
                kind="head",
                inputs=self._inputs,
                outputs=self.outputs,
                bias=self._has_bias,
                resizes=self._resizes,
                tied_to=self._tied[0].path if self._tied else None,
            )
        ]

    def load(self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, placement: Placement) -> None:
        self._site, self.untrained, self._bias = first, sites[0].untrained, None
        self._ranks = placement.ranks if self._resizes == "vocabulary" else Ranks()
        if self.untrained:  # whatever reaches it without an adapter's weights fails as not finite
            self._weight = placement.put(torch.full((self.outputs, self._inputs), torch.nan))
        elif self._tied:
            self._weight = self._tied[0].weights.weight
        else:
            whole = open_tensor(checkpoint, sites[0], "weight")
            self._weight = arrange(placement.put(split(self.outputs).take(whole, 0, self._ranks)))
        if self._has_bias and not self.untrained:
            self._bias = placement.put(open_tensor(checkpoint, sites[0], "bias")[:], torch.float32)

    def pack(self, part: int, change: Change) -> Entry:
        rows, ids = replaced_rows(change)
        size = change.size or (self.outputs if change.weight is None else len(change.weight))
        entry = present({Field.SIZE: size, Field.SCALE: change.scale, Field.BIAS: change.bias, Field.INDEX: ids})
        if change.a is not None:
            entry |= {Field.RANK: len(change.a), Field.A: change.a, Field.B: scaled_b(change)}
        if rows is not None:
            entry |= {Field.ROWS: rows, Field.COUNT: len(rows)}
        return entry

    def size(self, adapter: Resident | None) -> int:
        return (adapter and int(adapter.layout.table[self._site, Field.SIZE])) or self.outputs

    def forward(self, x: Tensor, adapter: Resident | None) -> Tensor:
        return self.mixed(x, [Group(adapter, 0, len(x))])[:, : self.size(adapter)]

    def mixed(self, x: Tensor, groups: Sequence[Group]) -> Tensor:
        """Each group of rows with its own adapter. Outputs that a row's head lacks are minus infinity."""
        x = x.to(self._weight.dtype)
        base = self._ranks.join_columns(_product(x, self._weight))[:, : self.outputs]
        changed = [
            (slice(first, stop), self._adapt(x[first:stop], base[first:stop], adapter))
            for adapter, first, stop in groups
            if adapter and adapter.layout.table[self._site, Field.SIZE]
        ]
        out = self._finish(base, self._bias)
        if (widest := max((own.shape[1] for _, own in changed), default=0)) > self.outputs:
            out = F.pad(out, (0, widest - self.outputs), value=-torch.inf)
        for rows, own in changed:
            out[rows] = F.pad(own, (0, out.shape[1] - own.shape[1]), value=-torch.inf)
        return out

    def _adapt(self, x: Tensor, base: Tensor, adapter: Resident) -> Tensor:
        site, entry = self._site, adapter.entry(self._site)
        size, rank, count = entry[Field.SIZE], entry[Field.RANK], entry[Field.COUNT]
        out = base = base if size == base.shape[1] else F.pad(base, (0, size - base.shape[1]))
        if (rows := adapter.tensor(site, Field.ROWS, count, self._inputs)) is not None:
            ids = adapter.tensor(site, Field.INDEX, count)
            out = _product(x, rows) if ids is None else base.index_copy(1, ids.long(), _product(x, rows))
        if (scale := adapter.tensor(site, Field.SCALE, size)) is not None:
            out = out * scale
        a, b = adapter.tensor(site, Field.A, rank, self._inputs), adapter.tensor(site, Field.B, rank, size)
        if a is not None and b is not None:
            out = out + _product(F.linear(x, a), b.T)
        bias = adapter.tensor(site, Field.BIAS, size)
        return self._finish(out, self._bias if bias is None else bias)

    def _finish(self, out: Tensor, bias: Tensor | None) -> Tensor:
        out = out if bias is None else out + bias
        return out if self._soft_cap is None else torch.tanh(out / self._soft_cap) * self._soft_cap


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return product(x, weight).float()
