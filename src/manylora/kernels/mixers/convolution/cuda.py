"""Launches the short convolution."""

from typing import Any

from torch import Tensor
from triton import cdiv

from manylora.kernels.cuda.mixer import MixerStep, count_items
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.convolution import ConvolutionWeights, taps
from manylora.kernels.mixers.recurrent_lists import (
    RecurrentLauncher,
    RecurrentMixer,
    page_arguments,
)

_TOKEN_COLUMNS = 512
_CHUNK_COLUMNS = 64
"""The channels that one program takes, of a single token and of a chunk."""


class CudaConvolution(RecurrentMixer):
    def operations(self, step: MixerStep) -> "ConvolutionLauncher":
        return ConvolutionLauncher(self, step)


class ConvolutionLauncher(RecurrentLauncher):
    def convolve(self, x: LinearOutput, weights: ConvolutionWeights) -> Tensor:
        num_taps, channels = weights.taps.shape
        out = new_input(x.base, len(x.base), channels)
        inputs = {
            "partials": partials_of(x),
            "histories": weights.history,
            **page_arguments(weights.history, weights.page_table),
            "WIDTH": x.base.shape[1],
            "FIRST": weights.first,
            "CHANNELS": channels,
            "TAPS": num_taps,
            "GATED": weights.gated,
        }
        arguments = {**inputs, "out": out, "taps": weights.taps, "bias": weights.bias}
        singles, chunks, prompts = self._lists
        self._run(taps.convolve, singles, _TOKEN_COLUMNS, **arguments, CHUNK=1)
        self._run(taps.convolve, chunks, _CHUNK_COLUMNS, **arguments, CHUNK=self._mixer.chunk)
        if weights.history is not None:
            self._run(taps.remember, prompts, _TOKEN_COLUMNS, **inputs)
        return out

    def _run(self, kernel: Any, items: Tensor, columns: int, **arguments: Any) -> None:
        if count_items(items):
            grid = (count_items(items), cdiv(arguments["CHANNELS"], columns))
            self._launch(kernel, grid=grid, items=items, **arguments, COLUMNS=columns)
