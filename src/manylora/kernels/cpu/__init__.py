"""A step on a CPU: vector kernels, with PyTorch operations for what is rare or small."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import delta, elementwise, experts
from manylora.kernels.cpu.attention import Attender, rotate
from manylora.kernels.cpu.lora import NO_EXPERT, add_lora, list_adapters, list_sites
from manylora.kernels.cpu.panels import Panels
from manylora.kernels.functional import normalise, to_cache
from manylora.kernels.interface import (
    Activation,
    AttentionWeights,
    DeltaWeights,
    EmbeddingWeights,
    ExpertWeights,
    LinearOutput,
    LinearWeights,
    NormWeights,
    Routing,
    RoutingRule,
    SharedExpert,
    Spans,
)
from manylora.kernels.table import Field


class CpuKernels:
    def __init__(self, spans: Spans, positions: Tensor) -> None:
        self.narrowed: tuple[Tensor, CpuKernels] | None = None
        self._spans = spans
        self._positions = positions
        self._rotary_positions = positions
        if spans.rotary_shifts is not None:
            self._rotary_positions = torch.from_numpy(spans.rotary_positions).to(positions.device)
        self._attenders: dict[int | None, Attender] = {}
        bounds = spans.bounds.tolist()
        adapted = [
            (g.adapter, slice(bounds[g.first], bounds[g.stop])) for g in spans.groups if g.adapter
        ]
        self._adapters = list_adapters(
            [
                (adapter, rows, NO_EXPERT)
                for adapter, rows in adapted
                if adapter.layout.rank or adapter.layout.extras
            ],
            rank=max((adapter.layout.rank for adapter, _ in adapted), default=0),
        )
        self._extras = [(adapter, rows) for adapter, rows in adapted if adapter.layout.extras]
        self._on_experts = [
            (adapter, rows) for adapter, rows in adapted if adapter.layout.expert_rank
        ]

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table = weights.weight
        site = weights.site
        count, width = table.shape
        local = ids.long() - weights.first
        out = table[local.clamp(0, count - 1)] * ((local >= 0) & (local < count))[:, None]
        for adapter, rows in self._extras:
            entry = adapter.entry(site)
            tokens = ids[rows].long()
            own = out[rows]
            index = adapter.tensor(site, Field.INDEX, entry[Field.SIZE])
            replaced = adapter.tensor(site, Field.ROWS, entry[Field.COUNT], width)
            if index is not None and replaced is not None:
                found = index[tokens].long()
                own[found >= 0] = replaced[found[found >= 0]] * weights.adds_adapter
            scale = adapter.tensor(site, Field.SCALE, width)
            if scale is not None:
                own *= scale
            a = adapter.tensor(site, Field.A, entry[Field.SIZE], entry[Field.RANK])
            b = adapter.tensor(site, Field.B, entry[Field.RANK], width)
            if a is not None and b is not None and weights.adds_adapter:
                own.addmm_(a[tokens], b)
        return out if weights.multiplier == 1 else out * weights.multiplier

    def linear(self, x: Tensor, weights: LinearWeights) -> LinearOutput:
        weight = weights.weight
        adapters = self._adapters
        if adapters is None:
            return LinearOutput(weight.matmul(x, weights.bias))
        sites = list_sites(weights.site, weights.widths)
        if isinstance(weight, Panels):
            return LinearOutput(weight.matmul(x, weights.bias, adapters=adapters, sites=sites))
        y = weight.matmul(x, weights.bias)
        add_lora(x, y, adapters, sites)
        return LinearOutput(y)

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        out, total = elementwise.norm(x.total(), residual, weights)
        for adapter, rows in self._extras:
            weight = adapter.tensor(weights.site, Field.SCALE, total.shape[-1])
            if weight is not None:
                bias = adapter.tensor(weights.site, Field.BIAS, total.shape[-1])
                out[rows] = normalise(total[rows], weight, bias, weights)
        return out, total

    def norm_onto(
        self, x: LinearOutput, residual: Tensor, weights: NormWeights, scale: Tensor | None
    ) -> Tensor:
        out, _ = self.norm(x, None, weights, keep=False)
        out.add_(residual)
        if scale is not None:
            out.mul_(scale)
        return out

    def activate(
        self, x: LinearOutput, activation: Activation, gated: bool, times: Tensor | None = None
    ) -> Tensor:
        out = self._activate(x.total(), activation, gated)
        if times is not None:
            out.mul_(times)
        return out

    def route(self, logits: LinearOutput, rule: RoutingRule, bias: Tensor | None) -> Routing:
        return experts.route(logits.total(), rule, bias)

    def experts(
        self, x: Tensor, routing: Routing, weights: ExpertWeights, shared: SharedExpert | None
    ) -> Tensor:
        return experts.mix(x, routing, weights, shared, self._on_experts, self._activate)

    def store(self, qkv: LinearOutput, weights: AttentionWeights) -> Tensor:
        heads = qkv.total()
        query, _, key_value = _parts(heads, weights)
        key, value = key_value.chunk(2, 1)
        for part, norm in (query, weights.query_norm), (key, weights.key_norm):
            if norm:
                part.copy_(self.norm(LinearOutput(part), None, norm, False)[0])
        if weights.norms_values and weights.key_norm:
            value.copy_(torch.rms_norm(value.float(), value.shape[2:], None, weights.key_norm.eps))
        if weights.rotary is not None:
            angles = weights.rotary.index_select(0, self._rotary_positions)
            turned = heads.view(len(heads), -1, weights.head_size)[
                :, : weights.heads + key.shape[1]
            ]
            for part in (query, key) if weights.gated else (turned,):
                rotate(part, angles)
        if weights.query_gain is not None:
            query *= weights.query_gain[self._positions, None, None]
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

    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        out, gate = delta.recur(x.total(), self._spans, weights)
        return (
            (self.norm(LinearOutput(out), None, weights.norm, False)[0] * F.silu(gate))
            .flatten(1)
            .to(x.base.dtype)
        )

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return elementwise.activate(x, activation, gated)

    def _attender(self, weights: AttentionWeights) -> Attender:
        """Layers with the same window share a page table."""
        if weights.window not in self._attenders:
            self._attenders[weights.window] = Attender(
                self._spans, weights.page_table, weights.window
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
