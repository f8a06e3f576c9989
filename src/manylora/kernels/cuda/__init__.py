"""A step in Triton. Launches depend only on the buffer's capacity; what differs between steps is data."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import experts, fused, overlap
from manylora.kernels.cuda.fp8 import row_warps
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.mixers import Mixers
from manylora.kernels.cuda.products import Products
from manylora.kernels.cuda.tiling import terms_of
from manylora.kernels.cuda.work import EXPERT_MODES, SMALL_STEP, Capacity, LoraMode, Prefix
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import (
    Activation,
    EmbeddingWeights,
    ExpertWeights,
    LinearWeights,
    NormWeights,
    Product,
    Routing,
    SharedExpert,
)

_COLUMNS = 1024


class TritonKernels:
    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        buffer: Tensor,
        cudnn: Sequence[Prefix] = (),
        launch: Launch = launch,
    ) -> None:
        self.sections = sections = capacity.split(buffer)
        self.firsts: tuple[Tensor, TritonKernels] | None = None
        if capacity.firsts:
            inner = TritonKernels(workspace, capacity.firsts, sections.firsts, launch=launch)
            self.firsts = inner.sections.token_ids, inner
        if workspace.card.overlaps:
            launch = overlap.early(launch)
        self._workspace, self._launch = workspace, launch
        self._adapters = sections.adapters if capacity.mode == LoraMode.EXTRAS else None
        self._expert_adapters = None
        if capacity.mode in EXPERT_MODES:
            self._expert_adapters = experts.Adapters(sections.expert_adapters, capacity.expert_rank)
        self._products = Products(workspace, capacity, sections, launch)
        mixers = Mixers(workspace, capacity, sections, cudnn, launch)
        self.store, self.attend, self.recur = mixers.store, mixers.attend, mixers.recur

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table, site, first, adds_adapter, multiplier = weights
        count, width = table.shape
        out = table.new_empty(len(ids), width)
        self._launch(
            fused.embed, (len(ids), cdiv(width, _COLUMNS)),
            out, ids.int(), table, self._workspace.arena, self._adapters, site, first, count, int(adds_adapter),
            float(multiplier), width, _COLUMNS,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, weights: LinearWeights) -> Product:
        return self._products.linear(x, weights)

    def norm(self, x: Product, residual: Tensor | None, weights: NormWeights, keep: bool) -> tuple[Tensor, Tensor]:
        terms = tuple(term.contiguous() for term in terms_of(x))
        base = terms[0]
        out, columns = torch.empty_like(base), next_power_of_2(base.shape[-1])
        total = torch.empty_like(base) if keep and (residual is not None or len(terms) > 1) else None
        self._launch(
            fused.norm, (base.numel() // base.shape[-1],),
            out, *self._products.rounded_copy(out), total, terms,
            None if residual is None else residual.contiguous(), weights.weight,
            weights.bias, self._workspace.arena, self._adapters, weights.site, weights.eps, base.shape[-1],
            base[0].numel() // base.shape[-1], weights.centered, columns,
            num_warps=row_warps(columns),
        )  # fmt: skip
        return out, base if total is None else total

    def activate(self, x: Product, activation: Activation, gated: bool) -> Tensor:
        width = x.base.shape[1] // (1 + gated)
        out = x.base.new_empty(len(x.base), width)
        if not self._products.activate(out, x.pending, activation, gated):
            # Rounding takes one program for the whole row, which is slow where rows are few.
            codes, scales = self._products.rounded_copy(out) if len(out) > SMALL_STEP else (None, None)
            columns, warps = (_COLUMNS, 4) if codes is None else (next_power_of_2(width), row_warps(width))
            self._launch(
                fused.activate, (len(out) * cdiv(width, columns),),
                out, codes, scales, terms_of(x), width, activation, gated, columns,
                num_warps=warps,
            )  # fmt: skip
        return out

    def route(self, logits: Product, top: int, normalise: bool) -> Routing:
        return experts.route(logits, top, normalise, self._launch)

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights, shared: SharedExpert | None) -> Tensor:
        mixture = experts.Mixture(self._workspace, weights, self.sections.rows, self._expert_adapters, self._launch)
        return mixture.run(x, routing, shared)
