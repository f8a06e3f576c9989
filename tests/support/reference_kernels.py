"""Each operation by its definition, one span at a time. The CPU's kernels and the Triton ones are compared with it."""

import torch
import torch.nn.functional as F

from manylora.kernels.interface import Product
from manylora.kernels.table import Field

ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": lambda x: x.clamp(min=0),
}


def _or(tensor, default):
    return default if tensor is None else tensor


class ReferenceKernels:
    def __init__(self, spans, page_table):
        self.spans, self.page_table = spans, page_table
        self.adapted = [(a, slice(*spans.bounds[[first, stop]])) for a, first, stop in spans.groups if a]

    def embed(self, ids, weights):
        table, site, width = weights.weight, weights.site, weights.weight.shape[1]
        out = table.new_zeros(len(ids), width)
        for token, word in enumerate(ids.tolist()):
            if 0 <= word - weights.first < len(table):
                out[token] = table[word - weights.first]
        for adapter, rows in self.adapted:
            size, count, rank = (adapter.entry(site)[field] for field in (Field.SIZE, Field.COUNT, Field.RANK))
            for token, word in enumerate(ids[rows].tolist(), rows.start):
                if count and (row := adapter.tensor(site, Field.INDEX, size)[word]) >= 0:
                    out[token] = adapter.tensor(site, Field.ROWS, count, width)[row] * weights.adds_adapter
                out[token] *= _or(adapter.tensor(site, Field.SCALE, width), 1)
                if rank and weights.adds_adapter:
                    a, b = adapter.tensor(site, Field.A, size, rank), adapter.tensor(site, Field.B, rank, width)
                    out[token] += a[word] @ b
        return out * weights.multiplier

    def linear(self, x, weights):
        y = x @ weights.weight.dense().T + _or(weights.bias, 0)
        for adapter, rows in self.adapted:
            for site, part in enumerate(y[rows].split(weights.widths, 1), weights.site):
                width, rank = part.shape[1], adapter.entry(site)[Field.RANK]
                part *= _or(adapter.tensor(site, Field.SCALE, width), 1)
                part += _or(adapter.tensor(site, Field.BIAS, width), 0)
                if rank:
                    a, b = adapter.tensor(site, Field.A, rank, x.shape[1]), adapter.tensor(site, Field.B, rank, width)
                    part += x[rows] @ a.T @ b
        return Product(y)

    def norm(self, x, residual, weights, keep):
        total = x.total() + _or(residual, 0)
        centered = total - total.mean(-1, keepdim=True) if weights.centered else total
        unit = centered / (centered.square().mean(-1, keepdim=True) + weights.eps).sqrt()
        out = unit * weights.weight + _or(weights.bias, 0)
        for adapter, rows in self.adapted:
            if (weight := adapter.tensor(weights.site, Field.SCALE, total.shape[-1])) is not None:
                out[rows] = unit[rows] * weight + _or(adapter.tensor(weights.site, Field.BIAS, total.shape[-1]), 0)
        return out, total

    def activate(self, x, activation, gated):
        gate, up = x.total().chunk(2, 1) if gated else (x.total(), 1)
        return ACTIVATIONS[activation](gate) * up

    def attend(self, qkv, weights):
        heads = qkv.total().unflatten(1, (-1, weights.head_size))
        query, key, value = heads.split([weights.heads, weights.kv_heads, weights.kv_heads], 1)
        query, key = self._prepare(query, weights.query_norm, weights), self._prepare(key, weights.key_norm, weights)
        parts, spans = [], self.spans
        for row, start, first, stop in zip(spans.rows, spans.starts, spans.bounds, spans.bounds[1:], strict=False):
            context = torch.stack([key[first:stop], value[first:stop]])
            positions = torch.arange(start + stop - first, device=key.device)
            if weights.cache is not None:
                slots = self.page_table[row, positions // 16] * 16 + positions % 16
                weights.cache[:, slots[start:]] = context
                context = weights.cache[:, slots]
            keys, values = context.repeat_interleave(weights.heads // weights.kv_heads, 2)
            scores = torch.einsum("qhd,khd->hqk", query[first:stop], keys) * weights.scale
            if weights.soft_cap:
                scores = (scores / weights.soft_cap).tanh() * weights.soft_cap
            distance = positions[start:, None] - positions
            hidden = (distance.abs() > _or(weights.reach, len(positions))) | ((distance < 0) & weights.causal)
            parts.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
        return torch.cat(parts).flatten(1)

    def _prepare(self, heads, norm, weights):
        heads = self.norm(Product(heads), None, norm, False)[0] if norm else heads
        if weights.rotary is None:
            return heads
        cos, sin = weights.rotary[self.spans.positions, :, None].unbind(1)
        low, high, rest = heads.split([cos.shape[2], cos.shape[2], weights.head_size - 2 * cos.shape[2]], 2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
