"""The indexer in PyTorch."""

import numpy as np
import torch
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.functional import rotate
from manylora.kernels.interface import LinearOutput, NormWeights
from manylora.kernels.mixers.indexer import IndexerWeights

_QUERIES = 128
"""A span is scored in blocks of this many tokens, since its scores grow as its square."""


class CpuIndexer:
    def __init__(self, step: CpuKernels) -> None:
        self._step = step
        self._spans = step.spans

    def select(self, x: LinearOutput, weights: IndexerWeights) -> Tensor:
        spans = self._spans
        heads = x.total().unflatten(1, (-1, weights.head_size))
        angles = weights.rotary[spans.rotary_positions]
        queries = self._norm(heads[:, :-1], weights.query_norm)
        rotate(queries, angles)
        cache = weights.cache
        if cache is None:
            cache = heads.new_empty(spans.tokens, weights.slot_size)
        self._store(cache, heads[:, -1], angles, weights)

        chosen = torch.empty(spans.tokens, weights.top, dtype=torch.int32)
        for span in np.flatnonzero(spans.starts + spans.counts > weights.dense_tokens):
            start = int(spans.starts[span])
            stop = start + int(spans.counts[span])
            firsts = np.arange(stop // weights.group_size) * weights.group_size
            keys = cache[self._slots(span, firsts, weights), : weights.head_size].float()
            first = int(spans.bounds[span]) - start
            for block in torch.arange(max(start, weights.dense_tokens), stop).split(_QUERIES):
                chosen[first + block] = _choose(queries[first + block], keys, block, weights)
        return chosen

    def _store(self, cache: Tensor, raw: Tensor, angles: Tensor, weights: IndexerWeights) -> None:
        """Write the step's raw keys, and then the keys of the groups that they complete."""
        spans = self._spans
        size = weights.head_size
        keys, raw_keys, first_angles = cache.tensor_split([size, -angles[0].numel()], 1)
        raw_keys = raw_keys.unflatten(1, (-1, size))
        owners = np.repeat(np.arange(len(spans.counts)), spans.counts)
        slots = self._slots(owners, spans.positions, weights)
        places = torch.from_numpy(spans.positions % weights.group_size)
        raw_keys[slots, places] = raw
        opens = places == 0
        first_angles[slots[opens]] = angles[opens].flatten(1).to(cache.dtype)

        # The norm takes a row for every token, since it finds their adapters by that.
        closes = places == weights.group_size - 1
        means = torch.zeros_like(raw)
        means[closes] = raw_keys[slots[closes]].float().mean(1).to(raw.dtype)
        closed = self._norm(means[:, None], weights.key_norm)[closes]
        rotate(closed, first_angles[slots[closes]].unflatten(1, angles.shape[1:]))
        keys[slots[closes]] = closed[:, 0]

    def _slots(self, span: np.ndarray, positions: np.ndarray, weights: IndexerWeights) -> Tensor:
        """The slots of the groups that hold these positions."""
        if weights.page_table is None:
            return torch.from_numpy(self._spans.bounds[span] + positions // weights.group_size)
        pages = weights.page_table.numpy()[self._spans.rows[span], positions // PAGE_TOKENS]
        tokens = pages.astype(np.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        return torch.from_numpy(tokens // weights.group_size)

    def _norm(self, x: Tensor, weights: NormWeights) -> Tensor:
        normed, _ = self._step.norm(LinearOutput(x.contiguous()), None, weights, keep=False)
        return normed


def _choose(queries: Tensor, keys: Tensor, positions: Tensor, weights: IndexerWeights) -> Tensor:
    scores = (queries.float() @ keys.T).relu_().sum(1)
    num_complete = (positions[:, None] + 1) // weights.group_size
    scores.masked_fill_(torch.arange(len(keys)) >= num_complete, -torch.inf)
    return scores.argsort(dim=1, descending=True, stable=True)[:, : weights.top].int()
