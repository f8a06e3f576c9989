"""Launches the residual streams' kernels. They take every token, so there is nothing to list."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.mixer import CudaMixer, MixerStep
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.launcher import MixerLauncher
from manylora.kernels.mixers.streams import Injection, StreamWeights, gates

_COLUMNS = 512
"""The values of a row that one program of `blend` takes."""


class CudaStreams(CudaMixer):
    def operations(self, step: MixerStep) -> "StreamLauncher":
        return StreamLauncher(self, step)


class StreamLauncher(MixerLauncher[CudaStreams]):
    def inject(
        self, streams: Tensor, injection: Injection | None, weights: StreamWeights
    ) -> tuple[Tensor, Tensor]:
        if injection is None:
            return streams, self._group_norm(streams, weights.count, weights.norm)
        total = torch.empty_like(streams)
        added = {"partials": partials_of(injection.output), "shares": injection.shares}
        return total, self._group_norm(streams, weights.count, weights.norm, total=total, **added)

    def activate(self, x: LinearOutput, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        tokens, width = x.base.shape
        out = new_input(x.base, tokens, weights.rank)
        shares = x.base.new_empty(tokens, weights.count, dtype=torch.float32)
        self._launch(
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
        out = new_input(normed, len(normed), width)
        self._launch(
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
