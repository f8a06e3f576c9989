"""The residual streams' operations in PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.group_norm import group_norm
from manylora.kernels.mixers.streams import Injection, StreamWeights


class CpuStreams:
    def __init__(self, step: CpuKernels) -> None:
        self._spans = step.spans

    def inject(
        self, streams: Tensor, injection: Injection | None, weights: StreamWeights
    ) -> tuple[Tensor, Tensor]:
        if injection:
            added = injection.shares[:, :, None] * injection.output.total()[:, None]
            streams = (streams + added.flatten(1)).to(streams.dtype)
        return streams, group_norm(streams, weights.count, weights.norm, self._spans)

    def activate(self, x: LinearOutput, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        scaled = x.total() / weights.count
        return F.silu(scaled[:, : weights.rank]), 2 * scaled[:, weights.rank :].float().sigmoid()

    def blend(self, normed: Tensor, logits: LinearOutput, weights: StreamWeights) -> Tensor:
        gated = normed * logits.total().sigmoid()
        return gated.unflatten(1, (weights.count, -1)).mean(1)
