"""Launches the residual streams' kernels. They take every token, so there is nothing to list."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.mixer import CudaMixer, MixerStep, StepSize
from manylora.kernels.cuda.quantized.fp8 import row_warps
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import MixerWork
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.streams import Injection, StreamWeights, gates

_COLUMNS = 512
"""The values of a row that one program of `blend` takes."""


class CudaStreams(CudaMixer):
    def capacity(self, size: StepSize) -> tuple[()]:
        return ()

    def list_work(self, spans: Spans, tokens: int) -> MixerWork:
        return MixerWork(())

    def operations(self, step: MixerStep) -> "StreamLauncher":
        return StreamLauncher(self.workspace.arena, step)


class StreamLauncher:
    def __init__(self, arena: Tensor, step: MixerStep) -> None:
        self._arena = arena
        self._step = step

    def inject(
        self, streams: Tensor, injection: Injection | None, weights: StreamWeights
    ) -> tuple[Tensor, Tensor]:
        width = streams.shape[1] // weights.count
        total = torch.empty_like(streams) if injection else streams
        normed = torch.empty_like(streams)
        self._step.launch(
            gates.inject,
            grid=(len(streams), weights.count),
            total=total,
            normed=normed,
            streams=streams,
            partials=partials_of(injection.output) if injection else None,
            shares=injection.shares if injection else None,
            weight=weights.norm.weight,
            arena=self._arena,
            adapters=self._step.adapters,
            site=weights.norm.site,
            eps=weights.norm.eps,
            COUNT=weights.count,
            WIDTH=width,
            COLUMNS=next_power_of_2(width),
            num_warps=row_warps(width),
        )
        return total, normed

    def activate(self, x: LinearOutput, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        tokens, width = x.base.shape
        out = x.base.new_empty(tokens, weights.rank)
        shares = x.base.new_empty(tokens, weights.count, dtype=torch.float32)
        self._step.launch(
            gates.activate,
            grid=(tokens,),
            out=out,
            shares=shares,
            partials=partials_of(x),
            COUNT=weights.count,
            RANK=weights.rank,
            WIDTH=width,
            COLUMNS=next_power_of_2(width),
        )
        return out, shares[:, : width - weights.rank]

    def blend(self, normed: Tensor, logits: LinearOutput, weights: StreamWeights) -> Tensor:
        width = normed.shape[1] // weights.count
        out = normed.new_empty(len(normed), width)
        self._step.launch(
            gates.blend,
            grid=(len(out), cdiv(width, _COLUMNS)),
            out=out,
            normed=normed,
            partials=partials_of(logits),
            COUNT=weights.count,
            WIDTH=width,
            COLUMNS=_COLUMNS,
        )
        return out
