"""Launches sparse attention. The start of each sequence takes attention's own kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton import next_power_of_2

from manylora.kernels.cuda.lists import NO_ITEMS
from manylora.kernels.cuda.mixer import MixerStep
from manylora.kernels.cuda.work import MixerWork
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Spans
from manylora.kernels.mixers.attention.cuda import AttentionLauncher, CudaAttention
from manylora.kernels.mixers.attention.lists import list_merges, list_verifies
from manylora.kernels.mixers.attention.tiles import padded
from manylora.kernels.mixers.sparse_attention import SparseAttentionWeights, gathered


class CudaSparseAttention(CudaAttention):
    def __init__(self, layers: Sequence[SparseAttentionWeights], workspace: Workspace) -> None:
        super().__init__(layers, workspace)
        self._dense_tokens = layers[0].dense_tokens

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        # A tile that is partly dense is listed, and the rest of it is then written again.
        if spans.verifies:
            lists = list_verifies(
                spans, self.verified_tokens, self._enough_items, before=self._dense_tokens
            )
            return MixerWork((NO_ITEMS, NO_ITEMS, *lists))
        decodes, prefills, _, _ = super().list_work(spans, tokens).lists
        dense = self._beginning_dense(decodes)
        return MixerWork((dense, self._beginning_dense(prefills), NO_ITEMS, list_merges(dense)))

    def _beginning_dense(self, items: Any) -> Any:
        is_dense = items.position < self._dense_tokens
        return items._make(column[is_dense] for column in items)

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
