"""Launches sparse attention. The start of each sequence takes attention's own kernels."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from triton import next_power_of_2

from manylora.kernels.cuda.mixer import MixerStep
from manylora.kernels.cuda.work import MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Spans
from manylora.kernels.mixers.attention import lists
from manylora.kernels.mixers.attention.cuda import AttentionLauncher, CudaAttention
from manylora.kernels.mixers.attention.tiles import padded
from manylora.kernels.mixers.sparse_attention import SparseAttentionWeights, gathered


class CudaSparseAttention(CudaAttention):
    def __init__(self, layers: Sequence[SparseAttentionWeights], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        self._dense_tokens = layers[0].dense_tokens

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        is_decoding = (spans.counts == 1) & self.workspace.paged
        is_dense = spans.starts < self._dense_tokens
        decoding = np.flatnonzero(is_decoding & is_dense)
        decodes = lists.list_decodes(spans, decoding, self._enough_items)
        tiles = lists.list_prefills(spans, np.flatnonzero(~is_decoding), [], self.queries)
        # A tile that is partly dense is listed, and the rest of it is then written again.
        begins_dense = tiles.position < self._dense_tokens
        prefills = lists.PrefillItem(*(column[begins_dense] for column in tiles))
        return MixerWork((decodes, prefills))

    def operations(self, step: MixerStep) -> "SparseAttentionLauncher":
        return SparseAttentionLauncher(self, step)


class SparseAttentionLauncher(AttentionLauncher):
    def attend_to(self, heads: Tensor, chosen: Tensor, weights: SparseAttentionWeights) -> Tensor:
        out = self.attend(heads, weights)
        tile = self._mixer.tiles[weights.head_size].decode
        self._launch(
            gathered.attend,
            grid=(len(heads) * weights.kv_heads,),
            out=out,
            qkv=heads,
            chosen=chosen,
            positions=self._sections.positions,
            rows=self._sections.rows,
            **self._cache_arguments(weights),
            scale=weights.scale,
            HEADS=weights.heads,
            KV_HEADS=weights.kv_heads,
            SIZE=weights.head_size,
            PADDED=padded(weights.head_size),
            TOP=chosen.shape[1],
            GROUP=weights.group_size,
            DENSE=weights.dense_tokens,
            QUERIES=max(tile.queries, next_power_of_2(weights.heads // weights.kv_heads)),
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
