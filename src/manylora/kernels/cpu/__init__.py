"""A step in PyTorch operations, tuned for a CPU."""

from torch import Tensor

from manylora.kernels.cpu.attention import Attender, rotate
from manylora.kernels.cpu.lora import add_lora, find_runs
from manylora.kernels.functional import ACTIVATIONS, normalise
from manylora.kernels.interface import (
    Activation,
    AttentionWeights,
    EmbeddingWeights,
    LinearWeights,
    NormWeights,
    Product,
    Spans,
)
from manylora.kernels.table import Field


class CpuKernels:
    def __init__(self, spans: Spans, positions: Tensor, page_table: Tensor | None) -> None:
        self.firsts: tuple[Tensor, CpuKernels] | None = None
        self._positions = positions
        self._attender = Attender(spans, page_table)
        bounds = spans.bounds.tolist()
        adapted = [(g.adapter, slice(bounds[g.first], bounds[g.stop])) for g in spans.groups if g.adapter]
        self._runs = find_runs(adapted)
        self._extras = [(adapter, rows) for adapter, rows in adapted if adapter.layout.extras]

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table, site = weights.weight, weights.site
        width = table.shape[1]
        local = ids.long() - weights.first
        out = table[local.clamp(0, len(table) - 1)] * ((local >= 0) & (local < len(table)))[:, None]
        for adapter, rows in self._extras:
            entry, tokens, own = adapter.entry(site), ids[rows].long(), out[rows]
            index = adapter.tensor(site, Field.INDEX, entry[Field.SIZE])
            replaced = adapter.tensor(site, Field.ROWS, entry[Field.COUNT], width)
            if index is not None and replaced is not None:
                found = index[tokens].long()
                own[found >= 0] = replaced[found[found >= 0]] * weights.adds_adapter
            if (scale := adapter.tensor(site, Field.SCALE, width)) is not None:
                own *= scale
            a = adapter.tensor(site, Field.A, entry[Field.SIZE], entry[Field.RANK])
            b = adapter.tensor(site, Field.B, entry[Field.RANK], width)
            if a is not None and b is not None and weights.adds_adapter:
                own.addmm_(a[tokens], b)
        return out if weights.multiplier == 1 else out * weights.multiplier

    def linear(self, x: Tensor, weights: LinearWeights) -> Product:
        y = weights.weight.matmul(x, weights.bias)
        column = 0
        for site, width in enumerate(weights.widths, weights.site):
            for adapter, rows in self._extras:
                if (scale := adapter.tensor(site, Field.SCALE, width)) is not None:
                    y[rows, column : column + width] *= scale
                if (bias := adapter.tensor(site, Field.BIAS, width)) is not None:
                    y[rows, column : column + width] += bias
            column += width
        for run in self._runs:
            add_lora(run, weights.site, weights.widths, x, y)
        return Product(y)

    def norm(self, x: Product, residual: Tensor | None, weights: NormWeights, keep: bool) -> tuple[Tensor, Tensor]:
        total = x.total() if residual is None else x.total() + residual
        out = normalise(total, weights.weight, weights.bias, weights)
        for adapter, rows in self._extras:
            weight = adapter.tensor(weights.site, Field.SCALE, total.shape[-1])
            if weight is not None:
                bias = adapter.tensor(weights.site, Field.BIAS, total.shape[-1])
                out[rows] = normalise(total[rows], weight, bias, weights)
        return out, total

    def activate(self, x: Product, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x.total())
        gate, up = x.total().chunk(2, 1)
        return ACTIVATIONS[activation](gate).mul_(up)

    def attend(self, qkv: Product, weights: AttentionWeights) -> Tensor:
        heads = qkv.total().view(-1, weights.heads + 2 * weights.kv_heads, weights.head_size)
        query, key, _ = heads.split_with_sizes([weights.heads, weights.kv_heads, weights.kv_heads], 1)
        for part, norm in (query, weights.query_norm), (key, weights.key_norm):
            if norm:
                part.copy_(self.norm(Product(part), None, norm, False)[0])
        if weights.rotary is not None:
            rotate(heads[:, : weights.heads + weights.kv_heads], weights.rotary.index_select(0, self._positions))
        key_value = heads[:, weights.heads :].view(-1, 2, weights.kv_heads, weights.head_size).transpose(0, 1)
        return self._attender.attend(query, key_value, weights).flatten(1)
