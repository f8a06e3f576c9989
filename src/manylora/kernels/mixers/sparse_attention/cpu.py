"""Sparse attention in PyTorch: a mask over the keys that any query of a block has chosen."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.functional import from_cache
from manylora.kernels.mixers.attention.cpu import CpuAttention
from manylora.kernels.mixers.sparse_attention import SparseAttentionWeights

_QUERIES = 128


class CpuSparseAttention(CpuAttention):
    def attend_to(self, heads: Tensor, chosen: Tensor, weights: SparseAttentionWeights) -> Tensor:
        spans = self._step.spans
        if (spans.starts + spans.counts <= weights.dense_tokens).all():
            return self.attend(heads, weights)
        by_head = heads.unflatten(1, (-1, weights.head_size))
        queries = by_head[:, : 2 * weights.heads : 2]
        gates = by_head[:, 1 : 2 * weights.heads : 2]
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for span in range(len(spans.counts)):
            start = int(spans.starts[span])
            first = int(spans.bounds[span]) - start
            for positions in torch.arange(start, start + int(spans.counts[span])).split(_QUERIES):
                tokens = first + positions
                mask = _mask(positions, chosen[tokens], weights)
                seen = mask.any(0).nonzero()[:, 0]
                if weights.cache is None:
                    pairs = by_head[first + seen, 2 * weights.heads :].chunk(2, 1)
                else:
                    slots = _slots(spans.rows[span], seen, weights)
                    pairs = from_cache(weights.cache[:, slots], heads.dtype).unbind()
                q, k, v = (each.transpose(0, 1)[None] for each in (queries[tokens], *pairs))
                attended = F.scaled_dot_product_attention(
                    q, k, v, mask[:, seen], scale=weights.scale, enable_gqa=True
                )
                out[tokens] = attended[0].transpose(0, 1)
        return out.mul_(gates.sigmoid()).flatten(1)


def _mask(positions: Tensor, chosen: Tensor, weights: SparseAttentionWeights) -> Tensor:
    """[queries, keys]: whether each query sees each key up to the last query's own."""
    keys = torch.arange(int(positions[-1]) + 1)
    incomplete = (positions + 1) // weights.group_size
    groups = torch.zeros(len(positions), int(incomplete[-1]) + 1, dtype=torch.bool)
    is_sparse = positions >= weights.dense_tokens
    groups[~is_sparse] = True
    groups[is_sparse.nonzero(), chosen[is_sparse].long()] = True
    groups[torch.arange(len(positions)), incomplete] = True
    return groups[:, keys // weights.group_size] & (keys <= positions[:, None])


def _slots(row: np.integer, positions: Tensor, weights: SparseAttentionWeights) -> Tensor:
    assert weights.page_table is not None
    pages = weights.page_table[int(row), positions // PAGE_TOKENS]
    return pages.long() * PAGE_TOKENS + positions % PAGE_TOKENS
