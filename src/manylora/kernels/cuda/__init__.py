"""A step in Triton. Launches depend only on the buffer's capacity; what differs between steps is
data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import experts, fused, overlap
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.linear.launcher import LinearLauncher
from manylora.kernels.cuda.mixers import Mixers
from manylora.kernels.cuda.quantized.fp8 import row_warps, with_fp8_copy
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import EXPERT_MODES, SMALL_STEP, Capacity, LoraMode, Prefix
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import (
    Activation,
    EmbeddingWeights,
    ExpertWeights,
    LinearOutput,
    LinearWeights,
    NormWeights,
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
        self.narrowed: tuple[Tensor, TritonKernels] | None = None
        if capacity.narrowed:
            inner = TritonKernels(workspace, capacity.narrowed, sections.narrowed, launch=launch)
            self.narrowed = inner.sections.token_ids, inner
        if workspace.device_info.overlaps:
            launch = overlap.early(launch)
        self._workspace, self._launch = workspace, launch
        self._adapters = sections.adapters if capacity.mode == LoraMode.EXTRAS else None
        self._expert_adapters = None
        if capacity.mode in EXPERT_MODES:
            self._expert_adapters = experts.Adapters(sections.expert_adapters, capacity.expert_rank)
        self._products = LinearLauncher(workspace, capacity, sections, launch)
        mixers = Mixers(workspace, capacity, sections, cudnn, launch)
        self.store, self.attend, self.recur = mixers.store, mixers.attend, mixers.recur

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        table, site, first, adds_adapter, multiplier = weights
        count, width = table.shape
        out = table.new_empty(len(ids), width)
        self._launch(
            fused.embed, (len(ids), cdiv(width, _COLUMNS)),
            out, ids.int(), table, self._workspace.arena, self._adapters, site, first, count,
            int(adds_adapter),
            float(multiplier), width, _COLUMNS,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, weights: LinearWeights) -> LinearOutput:
        return self._products.linear(x, weights)

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        partials = _contiguous_partials(x)
        total = None
        if keep and (residual is not None or len(partials) > 1):
            total = torch.empty_like(partials[0])
        out = self._norm(partials, weights, residual=residual, total=total)
        return out, partials[0] if total is None else total

    def norm_onto(
        self, x: LinearOutput, residual: Tensor, weights: NormWeights, scale: Tensor | None
    ) -> Tensor:
        return self._norm(_contiguous_partials(x), weights, onto=residual, scale=scale)

    def _norm(
        self,
        partials: tuple[Tensor, ...],
        weights: NormWeights,
        *,
        residual: Tensor | None = None,
        total: Tensor | None = None,
        onto: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(partials[0])
        width = out.shape[-1]
        columns = next_power_of_2(width)
        codes, scales = self._products.rounded_copy(out)
        self._launch(
            fused.norm, (out.numel() // width,),
            out, codes, scales, total, partials, _contiguous(residual), _contiguous(onto), scale,
            weights.weight, weights.bias, self._workspace.arena, self._adapters, weights.site,
            weights.eps, width,
            out[0].numel() // width, weights.centered, columns,
            num_warps=row_warps(columns),
        )  # fmt: skip
        return with_fp8_copy(out, codes, scales)

    def activate(
        self, x: LinearOutput, activation: Activation, gated: bool, times: Tensor | None = None
    ) -> Tensor:
        width = x.base.shape[1] // (1 + gated)
        out = x.base.new_empty(len(x.base), width)
        if times is None and self._products.activate(out, x.pending, activation, gated):
            return out
        if times is not None and times.stride(1) != 1:
            times = times.contiguous()
        times_stride = None if times is None else times.stride(0)
        # Rounding takes one program for the whole row, which is slow where rows are few.
        codes, scales = self._products.rounded_copy(out) if len(out) > SMALL_STEP else (None, None)
        columns, warps = (
            (_COLUMNS, 4) if codes is None else (next_power_of_2(width), row_warps(width))
        )
        self._launch(
            fused.activate, (len(out) * cdiv(width, columns),),
            out, codes, scales, partials_of(x), times, times_stride, width, activation, gated,
            columns,
            num_warps=warps,
        )  # fmt: skip
        return with_fp8_copy(out, codes, scales)

    def route(self, logits: LinearOutput, top: int, normalise: bool) -> Routing:
        return experts.route(logits, top, normalise, self._launch)

    def experts(
        self, x: Tensor, routing: Routing, weights: ExpertWeights, shared: SharedExpert | None
    ) -> Tensor:
        mixture = experts.ExpertsLauncher(
            self._workspace, weights, self.sections.rows, self._expert_adapters, self._launch
        )
        return mixture.run(x, routing, shared)


def _contiguous_partials(x: LinearOutput) -> tuple[Tensor, ...]:
    return tuple(term.contiguous() for term in partials_of(x))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
