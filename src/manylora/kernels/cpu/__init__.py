"""A step on a CPU: vector kernels, with PyTorch operations for what is rare or small."""

import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor

from manylora.kernels.cpu import elementwise, experts
from manylora.kernels.cpu.lora import NO_EXPERT, add_lora, list_adapters, list_sites
from manylora.kernels.cpu.panels import Panels
from manylora.kernels.functional import normalise
from manylora.kernels.interface import (
    Activation,
    EmbeddingWeights,
    ExpertWeights,
    LinearOutput,
    LinearWeights,
    MixerKind,
    NormWeights,
    Operations,
    Routing,
    RoutingRule,
    RunShared,
    Spans,
)
from manylora.kernels.table import Field


class CpuKernels:
    def __init__(self, spans: Spans, positions: Tensor) -> None:
        self.narrowed: tuple[Tensor, CpuKernels] | None = None
        self.spans = spans
        self.positions = positions
        self.rotary_positions = positions
        if spans.rotary_shifts is not None:
            self.rotary_positions = torch.from_numpy(spans.rotary_positions).to(positions.device)
        self._mixers: dict[MixerKind, Any] = {}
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
        self, x: Tensor, routing: Routing, weights: ExpertWeights, run_shared: RunShared | None
    ) -> Tensor:
        shared = run_shared() if run_shared else None
        return experts.mix(x, routing, weights, shared, self._on_experts, self._activate)

    def mixer(self, kind: MixerKind[Operations]) -> Operations:
        if kind not in self._mixers:
            self._mixers[kind] = _mixer_class(kind)(self)
        return self._mixers[kind]

    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return elementwise.activate(x, activation, gated)


@functools.cache
def _mixer_class(kind: MixerKind) -> Any:
    return pkgutil.resolve_name(kind.cpu)
