"""Attention for a padded batch of single tokens. Only the keys are copied out of the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.functional import from_cache
from manylora.kernels.mixers.attention import AttentionWeights


class _Reading(NamedTuple):
    """How layers of one shape read the cache, as rows of one head each."""

    keys: Tensor
    """[spans, kv_heads, keys], flat."""
    values: Tensor
    """[spans, heads, keys], flat."""
    bags: Tensor
    """Where each query's values begin."""
    mask: Tensor
    """Added to the scores."""


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()


class DecodeBatch:
    def __init__(self, tokens: slice | Tensor, positions: Tensor, slots: Tensor) -> None:
        """`slots` is [spans, keys], with each span padded by repeats of its own last slot.

        Any other slot might hold a NaN, which a mask would not hide.
        """
        self._tokens = tokens
        self._slots = slots
        self._hidden = positions[:, None] < torch.arange(slots.shape[1], device=slots.device)
        self._readings: dict[tuple[int, int], _Reading] = {}

    def attend(self, query: Tensor, weights: AttentionWeights, out: Tensor) -> None:
        assert weights.cache is not None
        shape = (weights.heads, weights.kv_heads)
        if shape not in self._readings:
            self._readings[shape] = self._plan(*shape)
        reading = self._readings[shape]
        size = weights.head_size
        keys, values = weights.cache.flatten(1, 2).unbind()
        # The heads that share a key stand in for queries, so that it is read once.
        grouped = query[self._tokens].reshape(-1, weights.heads // weights.kv_heads, size).float()
        key = (
            from_cache(keys.index_select(0, reading.keys), torch.float32)
            .view(grouped.shape[0], -1, size)
            .mT
        )
        if weights.soft_cap is None:
            scores = torch.baddbmm(reading.mask, grouped, key, alpha=weights.scale)
        else:
            scores = (torch.bmm(grouped, key) * (weights.scale / weights.soft_cap)).tanh_()
            scores = torch.add(reading.mask, scores, alpha=weights.soft_cap)
        sinks = None if weights.sinks is None else weights.sinks[:, None]
        shares = softmax(scores.view(len(self._slots), weights.heads, -1), sinks)
        if weights.caches_fp8:
            value = from_cache(values.index_select(0, reading.keys), torch.float32).view(
                grouped.shape[0], -1, size
            )
            mixed = torch.bmm(shares.view_as(scores), value).to(out.dtype)
        else:
            shares = shares.view(-1).to(values.dtype)
            mixed = torch.embedding_bag(
                values, reading.values, reading.bags, per_sample_weights=shares
            )[0]
        out[self._tokens] = mixed.view(-1, weights.heads, size)

    def _plan(self, heads: int, kv_heads: int) -> _Reading:
        keys = (
            self._slots[:, None] * kv_heads
            + torch.arange(kv_heads, device=self._slots.device)[:, None]
        )
        values = keys.repeat_interleave(heads // kv_heads, 1).flatten()
        mask = torch.where(self._hidden, -torch.inf, 0.0).repeat_interleave(kv_heads, 0)[:, None]
        return _Reading(
            keys.flatten(),
            values,
            torch.arange(0, len(values), keys.shape[2], device=keys.device),
            mask,
        )
