"""The short convolution in PyTorch, for all spans at once."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput, Spans
from manylora.kernels.mixers.convolution import ConvolutionWeights


class _Sources(NamedTuple):
    """Indices into a table of the step's inputs, a row of zeros, and then each span's history."""

    by_tap: Tensor
    """[taps, tokens]: what each tap multiplies."""
    history: Tensor
    """[spans, taps]: what each span's history holds after the step."""


class CpuConvolution:
    def __init__(self, step: CpuKernels) -> None:
        self._spans = step.spans
        self._sources: dict[int, _Sources] = {}

    def convolve(self, x: LinearOutput, weights: ConvolutionWeights) -> Tensor:
        num_taps, channels = weights.taps.shape
        if num_taps not in self._sources:
            self._sources[num_taps] = _find_sources(self._spans, num_taps)
        sources = self._sources[num_taps]

        product = x.total().float()
        inputs = product[:, weights.first : weights.first + channels]
        if weights.gated:
            inputs = inputs * product[:, 2 * channels :]
        table = F.pad(inputs, (0, 0, 0, 1))
        if weights.history is not None and weights.page_table is not None:
            pages = weights.page_table[self._spans.rows, 0]
            table = torch.cat([table, weights.history[pages].flatten(0, 1)])
            weights.history[pages] = table[sources.history]

        out = inputs * weights.taps[-1]
        for tap in range(num_taps - 1):
            out.addcmul_(table.index_select(0, sources.by_tap[tap]), weights.taps[tap])
        if weights.bias is not None:
            out += weights.bias
        if weights.gated:
            out *= product[:, channels : 2 * channels]
        else:
            F.silu(out, inplace=True)
        return out.to(x.base.dtype)


def _find_sources(spans: Spans, num_taps: int) -> _Sources:
    def rows_of(span: np.ndarray, position: np.ndarray) -> Tensor:
        offset = position - spans.starts[span]
        in_history = spans.tokens + 1 + span * num_taps + position % num_taps
        rows = np.where(offset >= 0, spans.bounds[span] + offset, in_history)
        return torch.from_numpy(np.where(position >= 0, rows, spans.tokens))

    every_span = np.arange(len(spans.counts))
    taps = np.arange(num_taps)
    distances = taps[::-1, None]
    lasts = (spans.starts + spans.counts - 1)[:, None]
    return _Sources(
        by_tap=rows_of(np.repeat(every_span, spans.counts), spans.positions - distances),
        history=rows_of(every_span[:, None], lasts - (lasts - taps) % num_taps),
    )
