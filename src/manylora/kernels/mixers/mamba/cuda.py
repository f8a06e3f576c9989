"""Launches Mamba-2: one kernel for single tokens, one for longer spans, and the norm."""

import torch
from torch import Tensor
from triton import cdiv

from manylora.kernels.cuda.mixer import MixerStep, count_items
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.attention.tiles import padded
from manylora.kernels.mixers.mamba import MambaWeights, scan
from manylora.kernels.mixers.recurrent_lists import (
    RecurrentLauncher,
    RecurrentMixer,
    page_arguments,
)

_STATE_VALUES = 4096
"""The part of a head's state that a decoding program takes: 32 floats for each thread."""
_SCAN_LINES = 64
"""The rows of a head's state that a scanning program holds, as many as one matrix unit takes."""


class CudaMamba(RecurrentMixer):
    def operations(self, step: MixerStep) -> "MambaLauncher":
        return MambaLauncher(self, step)


class MambaLauncher(RecurrentLauncher):
    def scan(self, x: LinearOutput, convolved: Tensor, weights: MambaWeights) -> Tensor:
        out = convolved.new_empty(len(convolved), weights.heads * weights.head_size)
        least_time, most_time = weights.time_limits
        state_size = padded(weights.state_size)
        arguments = {
            "out": out,
            "partials": partials_of(x),
            "convolved": convolved,
            "states": weights.state,
            **page_arguments(weights.state, weights.page_table),
            "rates": weights.rates,
            "time_bias": weights.time_bias,
            "skip": weights.skip,
            "least_time": float(least_time),
            "most_time": min(float(most_time), torch.finfo(torch.float32).max),
            "HEADS": weights.heads,
            "GROUPS": weights.groups,
            "SIZE": weights.head_size,
            "STATE": weights.state_size,
            "PADDED_STATE": state_size,
        }
        singles, _, prompts = self._lists
        if count_items(singles):
            lines = min(_STATE_VALUES // state_size, padded(weights.head_size))
            grid = (count_items(singles) * weights.heads, cdiv(weights.head_size, lines))
            self._launch(scan.decode, grid=grid, items=singles, **arguments, LINES=lines)
        if count_items(prompts):
            lines = min(_SCAN_LINES, padded(weights.head_size))
            has_room = self._workspace.device_info.has_large_memory
            self._launch(
                scan.prefill,
                grid=(count_items(prompts) * weights.heads, cdiv(weights.head_size, lines)),
                items=prompts,
                **arguments,
                LINES=lines,
                CHUNK=self._mixer.chunk,
                num_warps=8,
                num_stages=2 if has_room else 1,
            )
        return out

    def norm(self, y: Tensor, weights: MambaWeights, mean_squares: Tensor | None) -> Tensor:
        return self._group_norm(y, weights.groups, weights.norm, mean_squares=mean_squares)
