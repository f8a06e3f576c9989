"""Launches Mamba-2: one kernel for single tokens, one for longer spans, and the norm."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from manylora.kernels.cuda.mixer import MixerStep, count_items
from manylora.kernels.cuda.quantized.fp8 import row_warps
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.attention.tiles import padded
from manylora.kernels.mixers.mamba import MambaWeights, scan
from manylora.kernels.mixers.recurrent_lists import RecurrentLists, RecurrentMixer, page_arguments

_STATE_VALUES = 4096
"""The part of a head's state that a decoding program takes: 32 floats for each thread."""
_SCAN_LINES = 64
"""The rows of a head's state that a scanning program holds, as many as one matrix unit takes."""


class CudaMamba(RecurrentMixer):
    def operations(self, step: MixerStep) -> "MambaLauncher":
        return MambaLauncher(self, step)


class MambaLauncher:
    def __init__(self, mixer: CudaMamba, step: MixerStep) -> None:
        self._mixer = mixer
        self._step = step
        self._lists = RecurrentLists(*step.lists)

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
            self._step.launch(scan.decode, grid=grid, items=singles, **arguments, LINES=lines)
        if count_items(prompts):
            lines = min(_SCAN_LINES, padded(weights.head_size))
            has_room = self._mixer.workspace.device_info.has_large_memory
            self._step.launch(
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
        out = torch.empty_like(y)
        width = y.shape[1] // weights.groups
        self._step.launch(
            scan.norm,
            grid=(len(y), weights.groups),
            out=out,
            y=y,
            mean_squares=mean_squares,
            weight=weights.norm.weight,
            arena=self._mixer.workspace.arena,
            adapters=self._step.adapters,
            site=weights.norm.site,
            eps=weights.norm.eps,
            GROUPS=weights.groups,
            WIDTH=width,
            COLUMNS=next_power_of_2(width),
            num_warps=row_warps(width),
        )
        return out
