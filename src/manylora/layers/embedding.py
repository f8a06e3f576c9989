from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.kernels.interface import EmbeddingWeights
from manylora.kernels.table import Entry, Field
from manylora.layers.batch import Batch
from manylora.layers.layer import Layer, open_tensor, present, replaced_rows, scaled_b
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.matrices import make_table, share
from manylora.weights.sharding import Ranks, Width, split
from manylora.weights.sites import Change, Site


class Embedding(Layer):
    """A lookup table. One of the `vocabulary` is split among ranks, and adapters may resize it."""

    def __init__(
        self, rows: int, width: int, *, vocabulary: bool = False, multiplier: float = 1.0
    ) -> None:
        super().__init__()
        self._rows = rows
        self._width = width
        self._vocabulary = vocabulary
        self._multiplier = multiplier
        self.is_tied = False
        """Whether a head multiplies by the same matrix."""

    def sites(self, path: str) -> Sequence[Site]:
        self.path = path
        return [
            Site(
                name=path,
                kind="embedding",
                inputs=self._rows,
                outputs=self._width,
                resizes="vocabulary" if self._vocabulary else None,
            )
        ]

    def load(
        self, sites: Sequence[Site], first: int, checkpoint: Checkpoint, context: LoadContext
    ) -> None:
        self._ranks = ranks = context.ranks if self._vocabulary else Ranks()
        rows = split(self._rows)
        codes = checkpoint.codes(sites[0]) if context.matmul.pack_table else None
        if codes is None:
            stored = open_tensor(checkpoint, sites[0], "weight")
            matrix = context.put_matrix(rows.take(stored, 0, ranks))
            if self.is_tied or matrix.dtype != context.dtype:
                weight = make_table(matrix, context)
            else:
                weight = matrix  # plain rows are the fastest to look up
        elif self._vocabulary:
            weight = make_table(share(codes, rows, Width.of(self._width), context), context)
        else:
            weight = make_table(codes, context)
        # Rounded, as in transformers.
        multiplier = float(torch.tensor(self._multiplier, dtype=context.dtype))
        self.weights = EmbeddingWeights(
            weight, first, ranks.rank * weight.shape[0], ranks.rank == 0, multiplier
        )

    def pack(self, part: int, change: Change) -> Entry:
        size = change.size or (self._rows if change.weight is None else len(change.weight))
        entry = present({Field.SIZE: size, Field.SCALE: change.scale})
        if change.a is not None:
            entry |= {Field.RANK: len(change.a), Field.A: change.a.T, Field.B: scaled_b(change)}
        rows, ids = replaced_rows(change)
        if rows is not None:
            order = torch.arange(len(rows))
            index = (
                order if ids is None else torch.full((size,), -1).index_copy(0, ids.long(), order)
            )
            entry |= {Field.ROWS: rows, Field.COUNT: len(rows), Field.INDEX: index}
        return entry

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        return self._ranks.all_reduce(batch.kernels.embed(ids, self.weights))
