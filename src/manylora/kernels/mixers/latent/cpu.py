"""Latent attention on a CPU. All heads share their keys, so a span's work is two plain products."""

import torch
from torch import Tensor

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.functional import from_cache, to_cache
from manylora.kernels.interface import LinearOutput, NormWeights
from manylora.kernels.mixers.latent import LatentWeights
from manylora.kernels.table import Field, Resident

_BLOCK_QUERIES = 512
"""The (token, head) pairs whose scores are held at once."""


class CpuLatent:
    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._spans = spans = kernels.spans
        self._bounds = spans.bounds.tolist()
        self._adapted = [
            (group.adapter, slice(self._bounds[group.first], self._bounds[group.stop]))
            for group in spans.groups
            if group.adapter
        ]
        self._token_rows = torch.from_numpy(spans.rows.repeat(spans.counts)).long()

    def store(self, compressed: LinearOutput, weights: LatentWeights) -> tuple[Tensor, Tensor]:
        sizes = [weights.query_size, weights.latent_size, weights.rotated_size]
        queries, latents, keys = compressed.total().split(sizes, 1)
        if weights.query_norm:
            queries = self._norm(queries, weights.query_norm)
        keys = self._rotate(keys[:, None], weights)[:, 0]
        latents = torch.cat([self._norm(latents, weights.latent_norm), keys], 1)
        if weights.cache is None or weights.page_table is None:
            return queries, latents
        positions = self._kernels.positions.long()
        pages = weights.page_table[self._token_rows, positions // PAGE_TOKENS].long()
        slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        weights.cache.index_copy_(0, slots, to_cache(latents, weights.cache))
        return queries, weights.cache

    def attend(self, queries: LinearOutput, latents: Tensor, weights: LatentWeights) -> Tensor:
        heads = queries.total().unflatten(1, (weights.heads, -1))
        plain, rotated = heads.split([weights.plain_size, weights.rotated_size], 2)
        absorbed = torch.cat([self._absorb(plain, weights), self._rotate(rotated, weights)], 2)
        absorbed = absorbed.float() * weights.scale
        if weights.query_gain is not None:
            absorbed *= weights.query_gain[self._kernels.positions, None, None]
        attended = heads.new_empty(len(heads), weights.heads, weights.latent_size)
        for span in range(len(self._spans.counts)):
            tokens = slice(self._bounds[span], self._bounds[span + 1])
            _attend_span(attended[tokens], absorbed[tokens], self._context(span, latents, weights))
        return self._expand(attended, weights).flatten(1)

    def _norm(self, x: Tensor, weights: NormWeights) -> Tensor:
        return self._kernels.norm(LinearOutput(x.contiguous()), None, weights, False)[0]

    def _rotate(self, x: Tensor, weights: LatentWeights) -> Tensor:
        """x is [tokens, heads, rotated_size]. The result has every pair's first value first."""
        cos, sin = weights.rotary[self._kernels.positions, None].unbind(2)
        low, high = (x[..., ::2], x[..., 1::2]) if weights.interleaved else x.chunk(2, 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(x.dtype)

    def _context(self, span: int, latents: Tensor, weights: LatentWeights) -> Tensor:
        """The latents of a span's sequence up to the span's end, in float32."""
        if weights.page_table is None:
            return latents[self._bounds[span] : self._bounds[span + 1]].float()
        length = int(self._spans.starts[span] + self._spans.counts[span])
        pages = weights.page_table[int(self._spans.rows[span]), : -(-length // PAGE_TOKENS)]
        context = latents.unflatten(0, (-1, PAGE_TOKENS)).index_select(0, pages)
        return from_cache(context.flatten(0, 1)[:length], torch.float32)

    def _absorb(self, plain: Tensor, weights: LatentWeights) -> Tensor:
        """A key's bias would add the same to all of a query's scores, so it is left out."""
        half = slice(0, weights.plain_size)
        scaled = plain.clone()
        for adapter, tokens in self._adapted:
            scale = _by_head(adapter, Field.SCALE, weights)
            if scale is not None:
                scaled[tokens] *= scale[:, half]
        out = torch.bmm(scaled.transpose(0, 1), weights.expansion[:, half])
        for adapter, tokens in self._adapted:
            factors = _factors(adapter, weights)
            if factors:
                a, b = factors
                out[:, tokens] += plain[tokens].transpose(0, 1) @ b[:, half] @ a
        return out.transpose(0, 1)

    def _expand(self, attended: Tensor, weights: LatentWeights) -> Tensor:
        half = slice(weights.plain_size, None)
        attended = attended.transpose(0, 1)
        out = torch.bmm(attended, weights.expansion[:, half].mT)
        for adapter, tokens in self._adapted:
            scale = _by_head(adapter, Field.SCALE, weights)
            if scale is not None:
                out[:, tokens] *= scale[:, None, half]
            bias = _by_head(adapter, Field.BIAS, weights)
            if bias is not None:
                out[:, tokens] += bias[:, None, half]
            factors = _factors(adapter, weights)
            if factors:
                a, b = factors
                out[:, tokens] += attended[:, tokens] @ a.T @ b[:, half].mT
        return out.transpose(0, 1)


def _attend_span(out: Tensor, queries: Tensor, context: Tensor) -> None:
    """The queries are those of the context's last tokens."""
    count, heads, latent_size = out.shape
    earlier = len(context) - count
    step = max(1, _BLOCK_QUERIES // heads)
    for start in range(0, count, step):
        size = min(step, count - start)
        seen = context[: earlier + start + size]
        scores = queries[start : start + size] @ seen.T
        if size > 1:
            is_later = torch.ones(size, size, dtype=torch.bool).triu_(1)
            scores[:, :, -size:].masked_fill_(is_later[:, None], -torch.inf)
        out[start : start + size] = scores.softmax(2) @ seen[:, :latent_size]


def _by_head(adapter: Resident, field: Field, weights: LatentWeights) -> Tensor | None:
    return adapter.tensor(weights.site, field, *weights.expansion.shape[:2])


def _factors(adapter: Resident, weights: LatentWeights) -> tuple[Tensor, Tensor] | None:
    """A as [rank, latent_size], and B as [heads, plain_size + value_size, rank]."""
    rank = adapter.entry(weights.site)[Field.RANK]
    a = adapter.tensor(weights.site, Field.A, rank, weights.latent_size)
    b = adapter.tensor(weights.site, Field.B, rank, *weights.expansion.shape[:2])
    if a is None or b is None:
        return None
    return a, b.permute(1, 2, 0)
