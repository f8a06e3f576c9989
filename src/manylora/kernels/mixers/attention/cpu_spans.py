"""Paged attention in plain PyTorch: single tokens in padded batches, longer spans one by one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.functional import from_cache
from manylora.kernels.interface import Spans
from manylora.kernels.mixers.attention import AttentionWeights
from manylora.kernels.mixers.attention.cpu_decode import DecodeBatch, softmax

_GATHERED_TOKENS = 16384
"""Bounds the copy of the cache that one batch of single tokens makes."""
_MASKED_QUERIES = 256
"""A span that needs a mask attends in blocks of this many tokens: whole, its scores would grow as
its square.
"""


class _Span(NamedTuple):
    tokens: slice
    positions: Tensor
    """Counted from the oldest token that it sees."""
    slots: Tensor | None
    whole: bool
    """The span starts its sequence, so it sees no token of an earlier step."""
    last_keys: Tensor | None
    """Counted as `positions` are. None unless the span has an image that is seen both ways."""


def rotate(heads: Tensor, angles: Tensor) -> None:
    pairs = angles.shape[2]
    cos = angles[:, None, 0]
    sin = angles[:, None, 1]
    low = heads[..., :pairs]
    high = heads[..., pairs : 2 * pairs]
    turned = torch.addcmul(low * cos, high, sin, value=-1)
    high.mul_(cos).addcmul_(low, sin)
    low.copy_(turned)


class Attender:
    """Works out, once a step, which slots the layers with one window write and read."""

    def __init__(self, spans: Spans, page_table: Tensor | None, window: int | None) -> None:
        self._spans = spans
        self._page_table = page_table
        self._oldest = (
            np.zeros_like(spans.starts) if window is None else np.maximum(spans.starts - window, 0)
        )
        self._masks: dict[tuple[int, int, bool], Tensor] = {}
        single = (spans.counts == 1) & (page_table is not None)
        self._decodes = list(self._batch_decodes(np.flatnonzero(single)))
        self._prefills = [self._span(index) for index in np.flatnonzero(~single).tolist()]
        if page_table is not None:
            self.written = self._slots(np.repeat(spans.rows, spans.counts), spans.positions)

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> Tensor:
        assert self._page_table is not None
        at = torch.as_tensor(positions, dtype=torch.long, device=self._page_table.device)
        pages = self._page_table[torch.as_tensor(rows, dtype=torch.long), at // PAGE_TOKENS]
        return pages.long() * PAGE_TOKENS + at % PAGE_TOKENS

    def _span(self, index: int) -> _Span:
        spans = self._spans
        start = int(spans.starts[index])
        stop = int(spans.starts[index] + spans.counts[index])
        oldest = int(self._oldest[index])
        row = spans.rows[index : index + 1]
        slots = None if self._page_table is None else self._slots(row, np.arange(oldest, stop))
        tokens = slice(*spans.bounds[index : index + 2].tolist())
        last_keys = None
        if spans.last_keys is not None and (spans.last_keys != spans.positions)[tokens].any():
            last_keys = torch.from_numpy(spans.last_keys[tokens] - oldest)
        positions = torch.arange(start - oldest, stop - oldest)
        return _Span(tokens, positions, slots, whole=not start, last_keys=last_keys)

    def _batch_decodes(self, indices: np.ndarray) -> Iterator[DecodeBatch]:
        spans = self._spans
        before = self._spans.starts - self._oldest
        indices = indices[np.argsort(-before[indices], kind="stable")]
        while len(indices):
            longest = int(before[indices[0]]) + 1
            similar = int(np.count_nonzero(2 * before[indices] + 64 >= longest))
            batch, indices = np.split(indices, [max(1, min(similar, _GATHERED_TOKENS // longest))])
            batch = np.sort(batch)
            positions = before[batch]
            places = spans.bounds[batch]
            seen = self._oldest[batch, None] + np.minimum(np.arange(longest), positions[:, None])
            slots = self._slots(spans.rows[batch, None], seen)
            together = slice(int(places[0]), int(places[-1]) + 1)
            apart = together.stop - together.start > len(batch)
            tokens = torch.as_tensor(places, device=slots.device) if apart else together
            yield DecodeBatch(tokens, torch.as_tensor(positions, device=slots.device), slots)

    def attend(self, query: Tensor, key_value: Tensor | None, weights: AttentionWeights) -> Tensor:
        """query is [tokens, heads, size], and key_value [2, tokens, kv_heads, size]."""
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        for batch in self._decodes:
            batch.attend(query, weights, out)
        for index, span in enumerate(self._prefills):
            if span.whole and key_value is not None and not weights.caches_fp8:
                key, value = key_value[:, span.tokens]
            else:
                assert weights.cache is not None and span.slots is not None
                key, value = (
                    from_cache(half.index_select(0, span.slots), query.dtype)
                    for half in weights.cache
                )
            own, key, value, target = (
                each.transpose(0, 1)[None]
                for each in (query[span.tokens], key, value, out[span.tokens])
            )
            last_keys = span.last_keys if weights.two_way_images else None
            has_plain_mask = span.whole and weights.window is None and last_keys is None
            if has_plain_mask and weights.has_plain_scores:
                target.copy_(_attend(own, key, value, None, weights.causal, weights))
                continue
            for block, seen in _blocks(own.shape[2], key.shape[2], weights):
                if last_keys is not None:
                    seen = slice(seen.start, int(last_keys[block].max()) + 1)
                mask = self._mask(index, block, seen, weights, query.device)
                target[:, :, block] = _attend(
                    own[:, :, block], key[:, :, seen], value[:, :, seen], mask, False, weights
                )
        return out

    def _mask(
        self,
        index: int,
        queries: slice,
        keys: slice,
        weights: AttentionWeights,
        device: torch.device,
    ) -> Tensor:
        name = (index, queries.start, weights.two_way_images)
        if name not in self._masks:
            span = self._prefills[index]
            at = span.positions[None, None, queries, None]
            others = torch.arange(keys.start, keys.stop)
            window = keys.stop if weights.window is None else weights.window
            if not weights.causal:
                last = at + window
            elif weights.two_way_images and span.last_keys is not None:
                last = span.last_keys[None, None, queries, None]
            else:
                last = at
            seen = (others >= at - window) & (others <= last)
            self._masks[name] = seen.to(device)
        return self._masks[name]


def _blocks(queries: int, keys: int, weights: AttentionWeights) -> Iterator[tuple[slice, slice]]:
    """Blocks of a span's queries, which are its context's last tokens, and the keys that each can
    see.
    """
    window = keys if weights.window is None else weights.window
    before = keys - queries
    for first in range(0, queries, _MASKED_QUERIES):
        stop = min(first + _MASKED_QUERIES, queries)
        last_key = before + stop + (0 if weights.causal else window)
        yield slice(first, stop), slice(max(0, before + first - window), min(keys, last_key))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    weights: AttentionWeights,
) -> Tensor:
    if weights.has_plain_scores:
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=weights.scale, enable_gqa=True
        )
    key, value = (
        half.repeat_interleave(query.shape[1] // key.shape[1], 1) for half in (key, value)
    )
    assert mask is not None
    scores = (query @ key.mT).float() * weights.scale
    if weights.soft_cap is not None:
        scores = torch.tanh(scores / weights.soft_cap) * weights.soft_cap
    sinks = None if weights.sinks is None else weights.sinks[:, None, None]
    return softmax(scores.masked_fill_(~mask, -torch.inf), sinks).to(value.dtype) @ value
