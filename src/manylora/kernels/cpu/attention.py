"""Paged attention in plain PyTorch: single tokens in padded batches, longer spans one by one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.config import PAGE_TOKENS
from manylora.kernels.cpu.decode import DecodeBatch
from manylora.kernels.interface import AttentionWeights, Spans

_GATHERED_TOKENS = 16384
"""Bounds the copy of the cache that one batch of single tokens makes."""
_MASKED_QUERIES = 256
"""A span that needs a mask attends in blocks of this many tokens: whole, its scores would grow as its square."""


class _Span(NamedTuple):
    tokens: slice
    positions: Tensor
    slots: Tensor | None
    """Its context, or None if it is its own."""


def rotate(heads: Tensor, angles: Tensor) -> None:
    pairs = angles.shape[2]
    cos, sin = angles[:, None, 0], angles[:, None, 1]
    low, high = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    turned = torch.addcmul(low * cos, high, sin, value=-1)
    high.mul_(cos).addcmul_(low, sin)
    low.copy_(turned)


class Attender:
    """Works out once a step which slots every layer writes and reads."""

    def __init__(self, spans: Spans, page_table: Tensor | None) -> None:
        self._spans, self._page_table = spans, page_table
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}
        single = (spans.counts == 1) & (page_table is not None)
        self._decodes = list(self._batch_decodes(np.flatnonzero(single)))
        self._prefills = [self._span(index) for index in np.flatnonzero(~single).tolist()]
        if page_table is not None:
            self._written = self._slots(np.repeat(spans.rows, spans.counts), spans.positions)

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> Tensor:
        assert self._page_table is not None
        at = torch.as_tensor(positions, dtype=torch.long, device=self._page_table.device)
        pages = self._page_table[torch.as_tensor(rows, dtype=torch.long), at // PAGE_TOKENS]
        return pages.long() * PAGE_TOKENS + at % PAGE_TOKENS

    def _span(self, index: int) -> _Span:
        spans = self._spans
        start, stop = int(spans.starts[index]), int(spans.starts[index] + spans.counts[index])
        slots = self._slots(spans.rows[index : index + 1], np.arange(stop)) if start else None
        return _Span(slice(*spans.bounds[index : index + 2].tolist()), torch.arange(start, stop), slots)

    def _batch_decodes(self, indices: np.ndarray) -> Iterator[DecodeBatch]:
        spans = self._spans
        indices = indices[np.argsort(-spans.starts[indices], kind="stable")]
        while len(indices):
            longest = int(spans.starts[indices[0]]) + 1
            similar = int(np.count_nonzero(2 * spans.starts[indices] + 64 >= longest))
            batch, indices = np.split(indices, [max(1, min(similar, _GATHERED_TOKENS // longest))])
            batch = np.sort(batch)
            positions, places = spans.starts[batch], spans.bounds[batch]
            slots = self._slots(spans.rows[batch, None], np.minimum(np.arange(longest), positions[:, None]))
            together = slice(int(places[0]), int(places[-1]) + 1)
            apart = together.stop - together.start > len(batch)
            tokens = torch.as_tensor(places, device=slots.device) if apart else together
            yield DecodeBatch(tokens, torch.as_tensor(positions, device=slots.device), slots)

    def attend(self, query: Tensor, key_value: Tensor, weights: AttentionWeights) -> Tensor:
        """query is [tokens, heads, size], and key_value [2, tokens, kv_heads, size]."""
        if weights.cache is not None:
            weights.cache.index_copy_(1, self._written, key_value)
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        for batch in self._decodes:
            batch.attend(query, weights, out)
        for index, span in enumerate(self._prefills):
            if span.slots is None or weights.cache is None:
                key, value = key_value[:, span.tokens]
            else:
                key, value = (half.index_select(0, span.slots) for half in weights.cache)
            own, key, value, target = (
                each.transpose(0, 1)[None] for each in (query[span.tokens], key, value, out[span.tokens])
            )
            if span.slots is None and weights.reach is None and weights.soft_cap is None:
                target.copy_(_attend(own, key, value, None, weights.causal, weights))
                continue
            for block, seen in _blocks(own.shape[2], key.shape[2], weights):
                mask = self._mask(index, block, seen, weights, query.device)
                target[:, :, block] = _attend(
                    own[:, :, block], key[:, :, seen], value[:, :, seen], mask, False, weights
                )
        return out

    def _mask(self, index: int, queries: slice, keys: slice, weights: AttentionWeights, device: torch.device) -> Tensor:
        if (name := (index, queries.start, weights.reach)) not in self._masks:
            at, others = self._prefills[index].positions[None, None, queries, None], torch.arange(keys.start, keys.stop)
            reach = keys.stop if weights.reach is None else weights.reach
            seen = (others >= at - reach) & (others <= (at if weights.causal else at + reach))
            self._masks[name] = seen.to(device)
        return self._masks[name]


def _blocks(queries: int, keys: int, weights: AttentionWeights) -> Iterator[tuple[slice, slice]]:
    """Blocks of a span's queries, which are its context's last tokens, and the keys that each can see."""
    reach, before = keys if weights.reach is None else weights.reach, keys - queries
    for first in range(0, queries, _MASKED_QUERIES):
        stop = min(first + _MASKED_QUERIES, queries)
        last_key = before + stop + (0 if weights.causal else reach)
        yield slice(first, stop), slice(max(0, before + first - reach), min(keys, last_key))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, weights: AttentionWeights
) -> Tensor:
    if weights.soft_cap is None or mask is None:
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=weights.scale, enable_gqa=True
        )
    key, value = (half.repeat_interleave(query.shape[1] // key.shape[1], 1) for half in (key, value))
    scores = torch.tanh((query @ key.mT).float() * (weights.scale / weights.soft_cap)) * weights.soft_cap
    return scores.masked_fill_(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value
