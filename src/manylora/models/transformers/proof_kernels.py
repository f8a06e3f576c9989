"""The operations with which a model that runs transformers' code is checked as it loads.

No backend has started by then, so they are in PyTorch, for any device, and without adapters.
"""

from typing import Any

import torch
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.functional import ACTIVATIONS, normalise
from manylora.kernels.interface import Activation, LinearOutput, MixerKind, NormWeights, Spans
from manylora.kernels.mixers.attention import ATTENTION, AttentionWeights


class ProofKernels(CpuKernels):
    def mixer(self, kind: MixerKind) -> Any:
        assert kind is ATTENTION
        return _ProofAttention(self.spans)

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        total = x.total() if residual is None else x.total() + residual
        return normalise(total, weights.weight, weights.bias, weights), total

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, 1)
        return ACTIVATIONS[activation](gate).mul_(up)


class _ProofAttention:
    """For spans of one length and start, whose sequences each lie in the page of their row."""

    def __init__(self, spans: Spans) -> None:
        self._rows = spans.rows.tolist()
        self._start = int(spans.starts[0])
        self._stop = self._start + int(spans.counts[0])

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        heads = qkv.total()
        key_value = self._by_span(heads, weights)[:, :, weights.heads :]
        halves = key_value.unflatten(2, (2, -1)).movedim(2, 0)
        self._pages(weights)[:, self._rows, self._start : self._stop] = halves
        return heads

    def attend(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        query = self._by_span(heads, weights)[:, :, : weights.heads].float()
        cached = self._pages(weights)[:, self._rows, : self._stop].float()
        key, value = cached.repeat_interleave(weights.heads // weights.kv_heads, 3)
        scores = torch.einsum("sqhd,skhd->shqk", query, key) * weights.scale
        if weights.soft_cap is not None:
            scores = torch.tanh(scores / weights.soft_cap) * weights.soft_cap
        positions = torch.arange(self._stop, device=heads.device)
        distances = positions[self._start :, None] - positions
        is_hidden = distances < 0
        if weights.window is not None:
            is_hidden |= distances > weights.window
        shares = scores.masked_fill(is_hidden, -torch.inf).softmax(3)
        mixed = torch.einsum("shqk,skhd->sqhd", shares, value)
        return mixed.reshape(len(heads), -1).to(heads.dtype)

    def _by_span(self, heads: Tensor, weights: AttentionWeights) -> Tensor:
        return heads.view(len(self._rows), self._stop - self._start, -1, weights.head_size)

    def _pages(self, weights: AttentionWeights) -> Tensor:
        assert weights.cache is not None
        return weights.cache.unflatten(1, (-1, PAGE_TOKENS))
