"""The short convolution on a CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from manylora.kernels.cpu import CpuKernels
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.convolution import ConvolutionWeights
from manylora.kernels.mixers.recurrent_cpu import SpanState, list_spans, list_states
from manylora.kernels.native.functions import silu
from manylora.kernels.native.launch import launch

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value

_TASK_CHANNELS = 512


class CpuConvolution:
    def __init__(self, step: CpuKernels) -> None:
        self._spans = list_spans(step.spans)

    def convolve(self, x: LinearOutput, weights: ConvolutionWeights) -> Tensor:
        taps, channels = weights.taps.shape
        product = x.total().float().contiguous()
        inputs = product[:, weights.first : weights.first + channels]
        if weights.gated:
            inputs = inputs * product[:, 2 * channels :]
        out = product.new_empty((len(product), channels))
        launch(
            _convolve,
            out.numel() * taps,
            x=inputs,
            stride=inputs.stride(0),
            out=out,
            weight=weights.taps.contiguous(),
            bias=weights.bias,
            taps=taps,
            channels=channels,
            history=list_states(weights.history, weights.page_table),
            spans=self._spans,
            activates=not weights.gated,
        )
        if weights.gated:
            out *= product[:, channels : 2 * channels]
        return out.to(x.base.dtype)


def _convolve(
    b: Builder,
    x: Pointer,
    stride: Value,
    out: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    taps: Value,
    channels: Value,
    history: Any,
    spans: Any,
    activates: bool,
) -> None:
    pieces = channels.ceil_div(_TASK_CHANNELS)
    for task in b.tasks(spans.count * pieces):
        span = SpanState(spans, task // pieces, history)
        first = task % pieces * _TASK_CHANNELS
        count = (channels - first).at_most(_TASK_CHANNELS)
        to_position = span.start - span.first_token
        for token in b.range(span.first_token, span.stop_token):
            target = out + (token * channels + first)
            for lanes in b.vectors(count):
                target[lanes] = 0.0 if bias is None else (bias + first)[lanes]
            for back in b.range(0, taps.at_most(token + to_position + 1)):
                earlier = token - back
                weights = weight + ((taps - 1 - back) * channels + first)
                sources = [(earlier >= span.first_token, x + (earlier * stride + first))]
                if history:
                    kept = span.memory + ((earlier + to_position) % taps * channels + first)
                    sources.append((earlier < span.first_token, kept))
                for is_there, source in sources:
                    with b.when(is_there):
                        for lanes in b.vectors(count):
                            target[lanes] += source[lanes] * weights[lanes]
            if activates:
                for lanes in b.vectors(count):
                    target[lanes] = silu(target[lanes])

        if history:
            oldest = (span.stop_token - taps).at_least(span.first_token)
            for token in b.range(oldest, span.stop_token):
                kept = span.memory + ((token + to_position) % taps * channels + first)
                for lanes in b.vectors(count):
                    kept[lanes] = (x + (token * stride + first))[lanes]
