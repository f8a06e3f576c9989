"""Attention's operations on a CPU."""

import torch
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.functional import to_cache
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.attention import AttentionWeights
from manylora.kernels.mixers.attention.cpu_spans import Attender, rotate


class CpuAttention:
    def __init__(self, step: CpuKernels) -> None:
        self._step = step
        self._attenders: dict[int | None, Attender] = {}

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        heads = qkv.total()
        query, _, key_value = _parts(heads, weights)
        key, value = key_value.chunk(2, 1)
        for part, norm in (query, weights.query_norm), (key, weights.key_norm):
            if norm:
                part.copy_(self._step.norm(LinearOutput(part), None, norm, False)[0])
        if weights.norms_values and weights.key_norm:
            value.copy_(torch.rms_norm(value.float(), value.shape[2:], None, weights.key_norm.eps))
        if weights.rotary is not None:
            angles = weights.rotary.index_select(0, self._step.rotary_positions)
            turned = heads.view(len(heads), -1, weights.head_size)[
                :, : weights.heads + key.shape[1]
            ]
            for part in (query, key) if weights.gated else (turned,):
                rotate(part, angles)
        if weights.query_gain is not None:
            query *= weights.query_gain[self._step.positions, None, None]
        if weights.cache is not None and weights.stores:
            weights.cache.index_copy_(
                1, self._attender(weights).written, to_cache(_halves(key_value), weights.cache)
            )
        return heads

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        query, gate, key_value = _parts(heads, weights)
        out = self._attender(weights).attend(
            query, _halves(key_value) if key_value.shape[1] else None, weights
        )
        return (out if gate is None else out.mul_(gate.sigmoid())).flatten(1)

    def _attender(self, weights: AttentionWeights) -> Attender:
        """Layers with the same window share a page table."""
        if weights.window not in self._attenders:
            self._attenders[weights.window] = Attender(
                self._step.spans, weights.page_table, weights.window
            )
        return self._attenders[weights.window]


def _parts(heads: Tensor, weights: AttentionWeights) -> tuple[Tensor, Tensor | None, Tensor]:
    """The queries, their gates, and the keys followed by the values."""
    heads = heads.view(len(heads), -1, weights.head_size)
    count = weights.heads * (1 + weights.gated)
    query, key_value = heads.split_with_sizes([count, heads.shape[1] - count], 1)
    return (query[:, ::2], query[:, 1::2], key_value) if weights.gated else (query, None, key_value)


def _halves(key_value: Tensor) -> Tensor:
    return key_value.unflatten(1, (2, -1)).transpose(0, 1)
