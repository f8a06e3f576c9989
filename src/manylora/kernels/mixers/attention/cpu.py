"""Attention's operations on a CPU."""

import itertools
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.cpu.tile import PANEL
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.attention import AttentionWeights
from manylora.kernels.mixers.attention.cpu_kernels import attend_blocks, attend_singles, store_heads
from manylora.kernels.native.launch import launch
from manylora.kernels.native.record import Record

_SHORTEST_BLOCK = 12
"""A block takes as long however few queries it has. Fewer than this are faster one by one."""


class CpuAttention:
    def __init__(self, step: CpuKernels) -> None:
        self._step = step
        self._work: dict[tuple, _Work] = {}

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        heads = qkv.total().contiguous()
        if weights.query_norm or weights.key_norm or weights.query_gain is not None:
            self._normalise(heads, weights)
        stores = weights.cache is not None and weights.stores
        if stores or weights.rotary is not None:
            tokens, width = heads.shape
            launch(
                store_heads,
                tokens * width,
                heads=heads,
                width=width,
                layer=weights.record,
                step=self._positions,
                stores=stores,
            )
        return heads

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        kind = (weights.window, weights.causal, weights.two_way_images)
        work = self._work.get(kind)
        if work is None:
            work = self._work[kind] = _Work(self._step.spans, weights)
        heads = heads.contiguous()
        tokens, width = heads.shape
        out_width = weights.heads * weights.head_size
        out = heads.new_empty((tokens, out_width))
        for kernel in work.kernels:
            launch(
                kernel,
                work.keys * out_width,
                heads=heads,
                width=width,
                out=out,
                layer=weights.record,
                step=self._positions,
                work=work.record,
            )
        return out

    @cached_property
    def _positions(self) -> Record:
        spans = self._step.spans
        return Record(
            tokens=spans.tokens,
            rows=_int64(np.repeat(spans.rows, spans.counts)),
            positions=_int64(spans.positions),
            rotary_positions=_int64(spans.rotary_positions),
        )

    def _normalise(self, heads: Tensor, weights: AttentionWeights) -> None:
        """Apply the heads' norms and the queries' gain, in place."""
        heads = heads.view(len(heads), -1, weights.head_size)
        first_key = weights.heads * (1 + weights.gated)
        first_value = first_key + weights.kv_heads
        query = heads[:, : first_key : 1 + weights.gated]
        key = heads[:, first_key:first_value]
        for part, norm in (query, weights.query_norm), (key, weights.key_norm):
            if norm:
                part.copy_(self._step.norm(LinearOutput(part), None, norm, False)[0])
        if weights.norms_values and weights.key_norm:
            value = heads[:, first_value:]
            value.copy_(torch.rms_norm(value.float(), value.shape[2:], None, weights.key_norm.eps))
        if weights.query_gain is not None:
            query *= weights.query_gain[self._step.positions, None, None]


class _Work:
    """The keys that each token sees, and which kernel takes it. Like layers share it."""

    def __init__(self, spans: Spans, weights: AttentionWeights) -> None:
        positions = spans.positions
        first_keys = np.zeros_like(positions)
        if weights.window is not None:
            first_keys = np.maximum(positions - weights.window, 0)
        last_keys = positions
        if not weights.causal:
            last_keys = np.repeat(spans.starts + spans.counts - 1, spans.counts)
            if weights.window is not None:
                last_keys = np.minimum(last_keys, positions + weights.window)
        elif weights.two_way_images and spans.last_keys is not None:
            last_keys = spans.last_keys
        self.keys = int((last_keys - first_keys + 1).sum())

        singles: list[int] = []
        blocks = []
        for start, stop in itertools.pairwise(spans.bounds.tolist()):
            for first in range(start, stop, PANEL):
                if stop - first < _SHORTEST_BLOCK:
                    singles += range(first, stop)
                else:
                    blocks.append((first, min(PANEL, stop - first)))
        self.kernels = []
        if singles:
            self.kernels.append(attend_singles)
        if blocks:
            self.kernels.append(attend_blocks)
        self.record = Record(
            first_keys=_int64(first_keys),
            last_keys=_int64(last_keys),
            singles=_int64(singles),
            num_singles=len(singles),
            blocks=_int64(blocks),
            num_blocks=len(blocks),
        )


def _int64(numbers: np.ndarray | list) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(numbers, np.int64))
