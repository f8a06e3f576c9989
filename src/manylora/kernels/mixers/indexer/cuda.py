"""Lists and launches the indexer's work."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.mixer import CudaMixer, MixerStep, StepSize, count_items
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.attention.tiles import padded
from manylora.kernels.mixers.indexer import IndexerWeights, groups
from manylora.kernels.mixers.launcher import MixerLauncher, table_arguments
from manylora.kernels.mixers.recurrent_lists import list_chunks

_QUERY_ROWS = 16
"""A tile's tokens times its heads: the fewest rows that a matrix unit takes.

More would need more memory for scores.
"""
_KEY_BYTES = 2**15
"""The keys that a program scores at a time."""
_SCORES = 2048
"""The scores that it ranks at a time."""


class CudaIndexer(CudaMixer):
    """Lists the tokens that have groups to leave out. Each multiprocessor works through a share."""

    def __init__(self, layers: Sequence[IndexerWeights], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        layer = layers[0]
        self._dense_tokens = layer.dense_tokens
        self.tile = max(1, _QUERY_ROWS // next_power_of_2(layer.heads))
        self.multiplications_per_key = len(layers) * layer.heads * layer.head_size
        self.multiplications_per_key //= layer.group_size
        most_groups = cdiv(len(layer.rotary), layer.group_size)
        shape = (workspace.device_info.processors, self.tile, most_groups)
        self.scores = workspace.arena.new_empty(shape, dtype=torch.float32)

    def capacity(self, size: StepSize) -> tuple[int]:
        return (min(size.tokens, size.spans + size.tokens // self.tile),)

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        reaching = np.flatnonzero(spans.starts + spans.counts > self._dense_tokens)
        tiles = list_chunks(spans, reaching, self.tile)
        is_sparse = tiles.position + tiles.size > self._dense_tokens
        return MixerWork((tuple(column[is_sparse] for column in tiles),))

    def operations(self, step: MixerStep) -> "IndexerLauncher":
        return IndexerLauncher(self, step)


class IndexerLauncher(MixerLauncher[CudaIndexer]):
    def select(self, x: LinearOutput, weights: IndexerWeights) -> Tensor:
        sections = self._step.sections
        tokens = len(x.base)
        size = padded(weights.head_size)
        queries = x.base.new_empty(tokens, weights.heads, weights.head_size)
        cache = weights.cache
        if cache is None:
            cache = x.base.new_empty(tokens, weights.slot_size)
        slots = {
            "cache": cache,
            **table_arguments(weights.page_table),
            "GROUP": weights.group_size,
            "SLOT": weights.slot_size,
            "SIZE": weights.head_size,
            "PADDED": size,
        }
        by_token = {
            **slots,
            "positions": sections.positions,
            "rows": sections.rows,
            "TURNED": weights.rotary.shape[2],
        }
        self._launch(
            groups.prepare,
            grid=(tokens,),
            **by_token,
            queries=queries,
            partials=partials_of(x),
            rotary=weights.rotary,
            rotary_positions=sections.rotary_positions,
            **self._norm_arguments(weights.query_norm),
            HEADS=weights.heads,
            num_warps=1,
        )
        self._launch(
            groups.complete,
            grid=(tokens,),
            **by_token,
            **self._norm_arguments(weights.key_norm),
            num_warps=1,
        )

        [tiles] = self._step.lists
        scores = self._mixer.scores
        chosen = x.base.new_empty(tokens, weights.top, dtype=torch.int32)
        if count_items(tiles):
            self._launch(
                groups.choose,
                grid=(min(count_items(tiles), len(scores)),),
                **slots,
                chosen=chosen,
                queries=queries,
                tiles=tiles,
                num_tiles=count_items(tiles),
                scores=scores,
                most_groups=scores.shape[2],
                TOP=weights.top,
                HEADS=weights.heads,
                PADDED_HEADS=next_power_of_2(weights.heads),
                TILE=self._mixer.tile,
                KEYS=min(128, _KEY_BYTES // (size * cache.itemsize)),
                SCORES=_SCORES,
                num_stages=2,
            )
        return chosen
