"""The operations of one step, launched as Triton kernels.

What is launched depends only on the capacity of the step's buffer. Everything else that differs
between steps is data in that buffer, so one CUDA graph serves many steps.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda import experts, fused, overlap
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.linear.launcher import LinearLauncher
from manylora.kernels.cuda.mixer import CudaMixer, MixerStep
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.quantized.fp8 import (
    LONGEST_ROW,
    Fp8Activations,
    row_warps,
    with_fp8_copy,
)
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import EXPERT_MODES, SMALL_STEP, Capacity, LoraMode
from manylora.kernels.cuda.workspace import Workspace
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
)

_COLUMNS = 1024
"""The values of a row that one program of an element-wise kernel takes."""


class TritonKernels:
    """Implements `kernels.interface.Kernels` over the lists of work in `buffer`."""

    def __init__(
        self,
        workspace: Workspace,
        mixers: Mapping[MixerKind, CudaMixer],
        capacity: Capacity,
        buffer: Tensor,
        host_plans: Sequence[Any] = (),
        launch: Launch = launch,
    ) -> None:
        sections = capacity.split(buffer)
        self.sections = sections
        self.verifies = capacity.verifies
        self._workspace = workspace

        self.narrowed: tuple[Tensor, TritonKernels] | None = None
        if capacity.narrowed:
            inner = TritonKernels(
                workspace, mixers, capacity.narrowed, sections.narrowed, launch=launch
            )
            self.narrowed = inner.sections.token_ids, inner

        if workspace.device_info.overlaps:
            launch = overlap.early(launch)
        self._launch = launch

        # Each token's adapter, for the kernels that plain LoRA does not concern.
        self._adapters = sections.adapters if capacity.mode == LoraMode.EXTRAS else None
        self._expert_adapters = None
        if capacity.mode in EXPERT_MODES:
            self._expert_adapters = experts.Adapters(sections.expert_adapters, capacity.expert_rank)

        self._linear = LinearLauncher(workspace, capacity, sections, launch)

        self._operations: dict[MixerKind, Any] = {}
        lists = capacity.mixer_lists(sections.mixers)
        for index, (kind, mixer) in enumerate(mixers.items()):
            step = MixerStep(
                tokens=capacity.tokens,
                sections=sections,
                lists=lists[index],
                host_plan=host_plans[index] if host_plans else None,
                adapters=self._adapters,
                launch=launch,
            )
            self._operations[kind] = mixer.operations(step)

    def embed(self, ids: Tensor, weights: EmbeddingWeights) -> Tensor:
        assert isinstance(weights.weight, Tensor)
        count, width = weights.weight.shape
        out = weights.weight.new_empty(len(ids), width)
        self._launch(
            fused.embed,
            grid=(len(ids), cdiv(width, _COLUMNS)),
            out=out,
            ids=ids.int(),
            weight=weights.weight,
            arena=self._workspace.arena,
            adapters=self._adapters,
            site=weights.site,
            first=weights.first,
            count=count,
            adds_adapter=int(weights.adds_adapter),
            multiplier=float(weights.multiplier),
            width=width,
            COLUMNS=_COLUMNS,
        )
        return out

    def linear(self, x: Tensor, weights: LinearWeights) -> LinearOutput:
        self._workspace.progress.before_linear(weights)
        return self._linear.run(x, weights)

    def norm(
        self, x: LinearOutput, residual: Tensor | None, weights: NormWeights, keep: bool
    ) -> tuple[Tensor, Tensor]:
        partials = _contiguous_partials(x)
        has_sum = residual is not None or len(partials) > 1
        if not (keep and has_sum):
            return self._norm(partials, weights, residual=residual), partials[0]
        total = torch.empty_like(partials[0])
        return self._norm(partials, weights, residual=residual, total=total), total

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
        out = new_input(partials[0], *partials[0].shape)
        width = out.shape[-1]
        columns = next_power_of_2(width)
        codes, scales = self._new_fp8_copy(out)
        self._launch(
            fused.norm,
            grid=(out.numel() // width,),
            out=out,
            codes=codes,
            scales=scales,
            total=total,
            partials=partials,
            residual=_contiguous(residual),
            onto=_contiguous(onto),
            scale=scale,
            weight=weights.weight,
            bias=weights.bias,
            arena=self._workspace.arena,
            adapters=self._adapters,
            site=weights.site,
            eps=weights.eps,
            width=width,
            EACH=out[0].numel() // width,
            CENTERED=weights.centered,
            COLUMNS=columns,
            num_warps=row_warps(columns),
        )
        return with_fp8_copy(out, codes, scales)

    def activate(
        self, x: LinearOutput, activation: Activation, gated: bool, times: Tensor | None = None
    ) -> Tensor:
        tokens, width = x.base.shape
        if gated:
            width //= 2
        out = new_input(x.base, tokens, width)
        if times is None and self._linear.finish_with_activation(out, x, activation, gated):
            return out
        if times is not None and times.stride(1) != 1:
            times = times.contiguous()

        codes = scales = None
        if tokens > SMALL_STEP:
            # Rounding takes one program for the whole row, which is slow where rows are few.
            codes, scales = self._new_fp8_copy(out)
        columns = _COLUMNS
        warps = 4
        if codes is not None:
            columns = next_power_of_2(width)
            warps = row_warps(width)
        self._launch(
            fused.activate,
            grid=(tokens * cdiv(width, columns),),
            out=out,
            codes=codes,
            scales=scales,
            partials=partials_of(x),
            times=times,
            times_stride=None if times is None else times.stride(0),
            width=width,
            KIND=activation,
            GATED=gated,
            COLUMNS=columns,
            num_warps=warps,
        )
        return with_fp8_copy(out, codes, scales)

    def _new_fp8_copy(self, out: Tensor) -> Fp8Activations | tuple[None, None]:
        """Where the kernel that writes `out` also puts it in FP8, if a product can use that."""
        if not self._workspace.rounds_early or out.ndim != 2 or out.shape[1] > LONGEST_ROW:
            return None, None
        return Fp8Activations.empty_like(out)

    def route(self, logits: LinearOutput, rule: RoutingRule, bias: Tensor | None) -> Routing:
        return experts.route(logits, rule, bias, self._launch)

    def experts(
        self, x: Tensor, routing: Routing, weights: ExpertWeights, run_shared: RunShared | None
    ) -> Tensor:
        launcher = experts.ExpertsLauncher(
            self._workspace, weights, self.sections.rows, self._expert_adapters, self._launch
        )
        return launcher.run(x, routing, run_shared)

    def mixer(self, kind: MixerKind[Operations]) -> Operations:
        return self._operations[kind]


def _contiguous_partials(x: LinearOutput) -> tuple[Tensor, ...]:
    return tuple(partial.contiguous() for partial in partials_of(x))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
