"""Linear layers after the backbone.

They run outside CUDA graphs, and an adapter may change their size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.formats import Dense
from manylora.kernels.interface import AddLora, Group, HeadAdapter, LinearWeights, Mix, Table
from manylora.kernels.table import Entry, Field, Resident
from manylora.layers.embedding import Embedding
from manylora.layers.layer import Layer, open_tensor, present, replaced_rows, scaled_b
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.matrices import make_table, read_matrix
from manylora.weights.sharding import Ranks, Width, split
from manylora.weights.sites import Change, Site


class _Own(NamedTuple):
    """What an adapter brings to a head. `rows` without `ids` replace the whole matrix."""

    size: int
    rows: Tensor | None
    ids: Tensor | None
    scale: Tensor | None
    a: Tensor | None
    b: Tensor | None
    bias: Tensor | None

    @property
    def is_plain_lora(self) -> bool:
        return self.rows is None and self.scale is None and self.bias is None


class Head(Layer):
    """Gives float32. An `optional` head may be missing from the checkpoint: then each adapter must
    bring it.
    """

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
        multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.optional = optional
        self._multiplier = multiplier
        self.outputs = outputs
        self._inputs = inputs
        self._has_bias = bias
        self.resizes = resizes
        self._soft_cap = soft_cap
        # So that it is not taken for a child module.
        self._tied: tuple[Embedding, ...] = (tied_to,) if tied_to else ()
        if tied_to:
            tied_to.is_tied = True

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
                resizes=self.resizes,
                tied_to=self._tied[0].path if self._tied else None,
            )
        ]

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self._site = first
        self.untrained = sites[0].untrained
        self._bias = None
        self._dtype = context.dtype
        self._weight: Tensor | Table
        self._product = context.matmul.in_float32
        self._ranks = context.ranks if self.resizes == "vocabulary" else Ranks()
        if self.untrained:  # whatever reaches it without an adapter's weights fails as not finite
            self._weight = context.put(torch.full((self.outputs, self._inputs), torch.nan))
        elif self._tied:
            self._weight = self._tied[0].weights.weight
        else:
            outputs = (
                split(self.outputs) if self.resizes == "vocabulary" else Width.of(self.outputs)
            )
            matrix = read_matrix(checkpoint, sites[0], outputs, Width.of(self._inputs), context)
            self._weight = make_table(matrix, context)
        if self._has_bias and not self.untrained:
            self._bias = context.put(open_tensor(checkpoint, sites[0], "bias")[:], torch.float32)

    def pack(self, part: int, change: Change) -> Entry:
        rows, ids = replaced_rows(change)
        size = change.size or (self.outputs if change.weight is None else len(change.weight))
        entry = present(
            {Field.SIZE: size, Field.SCALE: change.scale, Field.BIAS: change.bias, Field.INDEX: ids}
        )
        if change.a is not None:
            entry |= {Field.RANK: len(change.a), Field.A: change.a, Field.B: scaled_b(change)}
        if rows is not None:
            entry |= {Field.ROWS: rows, Field.COUNT: len(rows)}
        return entry

    @property
    def linear_weights(self) -> LinearWeights:
        weight = Dense(self._weight) if isinstance(self._weight, Tensor) else self._weight
        return LinearWeights(weight, self._bias, self._site, (self.outputs,))

    def size(self, adapter: Resident | None) -> int:
        return (adapter and int(adapter.layout.table[self._site, Field.SIZE])) or self.outputs

    def forward(self, x: Tensor, adapter: HeadAdapter) -> Tensor:
        if isinstance(adapter, Mix):
            return self._at_once(x, adapter)
        x = x.to(self._dtype)
        own = self._own(adapter)
        if own:
            return self._adapt(x, own, lambda: self._base(x))
        return self._finish(self._base(x), self._bias)

    def mixed(self, x: Tensor, groups: Sequence[Group], add_lora: AddLora | None = None) -> Tensor:
        """Each group of rows with its own adapter.

        Outputs that a row's head lacks are minus infinity. With `add_lora`, launches do not grow
        with the number of adapters that have plain LoRA here.
        """
        x = x.to(self._dtype)
        base = self._base(x)
        plain = []
        changed = []
        for group in groups:
            adapter, first, stop = group
            own = self._own(adapter)
            if own and add_lora and own.is_plain_lora and own.size == self.outputs:
                plain.append(group)
            elif own:
                own_base = partial(base.narrow, 0, first, stop - first)
                changed.append((slice(first, stop), self._adapt(x[first:stop], own, own_base)))
        if add_lora and plain:
            base = base.contiguous()
            add_lora(base, x, self.linear_weights, _covering(plain, len(x)))
        out = self._finish(base, self._bias)
        widest = max((logits.shape[1] for _, logits in changed), default=0)
        if widest > self.outputs:
            out = _resized(out, widest, -torch.inf)
        for rows, logits in changed:
            out[rows] = _resized(logits, out.shape[1], -torch.inf)
        return out

    def _at_once(self, x: Tensor, mix: Mix) -> Tensor:
        adapters = [group.adapter for group in mix.groups]
        if any(adapter.layout.table[self._site, Field.INDEX] for adapter in adapters if adapter):
            return self.mixed(x, mix.groups)
        widest = max(map(self.size, adapters))
        return self._finish(mix.project(x, self.linear_weights, widest), None)

    def _base(self, x: Tensor) -> Tensor:
        if isinstance(self._weight, Tensor):
            own = self._product(x, self._weight)
        else:
            own = self._weight.matmul(x.float())
        out = self._ranks.all_gather(own)
        return out if out.shape[1] == self.outputs else out[:, : self.outputs]

    def _own(self, adapter: Resident | None) -> _Own | None:
        """Kept with the adapter, since making these views takes longer than launching their
        products.
        """
        if adapter is None:
            return None
        if self not in adapter.views:
            site = self._site
            entry = adapter.entry(self._site)
            size = entry[Field.SIZE]
            rank = entry[Field.RANK]
            count = entry[Field.COUNT]
            adapter.views[self] = size and _Own(
                size,
                adapter.tensor(site, Field.ROWS, count, self._inputs),
                adapter.tensor(site, Field.INDEX, count),
                adapter.tensor(site, Field.SCALE, size),
                adapter.tensor(site, Field.A, rank, self._inputs),
                adapter.tensor(site, Field.B, rank, size),
                adapter.tensor(site, Field.BIAS, size),
            )
        return adapter.views[self] or None

    def _adapt(self, x: Tensor, own: _Own, base: Callable[[], Tensor]) -> Tensor:
        if own.rows is None:
            out = _resized(base(), own.size)
        elif own.ids is None:
            out = self._product(x, own.rows)
        else:
            out = _resized(base(), own.size).index_copy(
                1, own.ids.long(), self._product(x, own.rows)
            )
        if own.scale is not None:
            out = out * own.scale
        if own.a is not None and own.b is not None:
            out = out + self._product(F.linear(x, own.a), own.b.T)
        return self._finish(out, self._bias if own.bias is None else own.bias)

    def _finish(self, out: Tensor, bias: Tensor | None) -> Tensor:
        out = out if bias is None else out + bias
        out = out if self._multiplier == 1 else out * self._multiplier
        return out if self._soft_cap is None else torch.tanh(out / self._soft_cap) * self._soft_cap


def _covering(groups: list[Group], num_rows: int) -> list[Group]:
    """Fill the gaps between these groups with groups that have no adapter."""
    covering = []
    row = 0
    for group in groups:
        if row < group.first:
            covering.append(Group(None, row, group.first))
        covering.append(group)
        row = group.stop
    if row < num_rows:
        covering.append(Group(None, row, num_rows))
    return covering


def _resized(x: Tensor, width: int, fill: float = 0.0) -> Tensor:
    return x if x.shape[1] == width else F.pad(x, (0, width - x.shape[1]), value=fill)
