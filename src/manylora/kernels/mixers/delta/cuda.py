"""Launches the gated delta rule: one kernel for single tokens, and three for longer spans."""

from typing import Any

import torch
from torch import Tensor

from manylora.kernels.cuda.mixer import MixerStep, count_items
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.interface import LinearOutput
from manylora.kernels.mixers.delta import DeltaWeights, rule
from manylora.kernels.mixers.recurrent_lists import (
    RecurrentLauncher,
    RecurrentMixer,
    page_arguments,
)

_STATE_LINES = 32
"""The rows of a head's state that the decoding kernel updates at a time."""
_SHORT_CHUNK = 16
"""A step of no more tokens, such as one stream's drafts, has the same lists with this chunk."""


class CudaDelta(RecurrentMixer):
    def operations(self, step: MixerStep) -> "DeltaLauncher":
        return DeltaLauncher(self, step)


class DeltaLauncher(RecurrentLauncher):
    def recur(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        partials = partials_of(x)
        out = new_input(x.base, len(x.base), weights.heads * weights.value_size)
        if count_items(self._lists.singles):
            self._decode(out, partials, weights)
        if count_items(self._lists.chunks):
            self._prefill(out, partials, weights)
        return out

    def _decode(self, out: Tensor, partials: tuple[Tensor, ...], weights: DeltaWeights) -> None:
        self._launch(
            rule.decode,
            grid=(count_items(self._lists.singles) * weights.heads,),
            out=out,
            partials=partials,
            items=self._lists.singles,
            states=weights.state,
            **_history_arguments(weights),
            taps=weights.convolution,
            rates=weights.rates,
            time_bias=weights.time_bias,
            **self._norm_arguments(weights.norm),
            SIGMOID_GATE=weights.sigmoid_gate,
            **_shape_arguments(weights),
            TAPS=len(weights.convolution),
            LINES=min(_STATE_LINES, weights.value_size),
            num_warps=4,
        )

    def _prefill(self, out: Tensor, partials: tuple[Tensor, ...], weights: DeltaWeights) -> None:
        """Convolve and solve each chunk on its own, and then carry the state through the chunks."""
        tokens = len(out)
        chunk = _SHORT_CHUNK if tokens <= _SHORT_CHUNK else self._mixer.chunk
        num_taps, channels = weights.convolution.shape
        mixed = out.new_empty(tokens, channels)
        matrices = out.new_empty(tokens, weights.heads, 2, chunk)
        log_decays = out.new_empty(tokens, weights.heads, dtype=torch.float32)
        self._launch(
            rule.convolve,
            grid=(count_items(self._lists.chunks) * (2 * weights.key_heads + weights.heads),),
            mixed=mixed,
            partials=partials,
            items=self._lists.chunks,
            **_history_arguments(weights),
            taps=weights.convolution,
            **_shape_arguments(weights),
            TAPS=num_taps,
            CHUNK=chunk,
            num_warps=8,
        )
        self._launch(
            rule.solve,
            grid=(count_items(self._lists.chunks) * weights.heads,),
            matrices=matrices,
            log_decays=log_decays,
            mixed=mixed,
            partials=partials,
            items=self._lists.chunks,
            rates=weights.rates,
            time_bias=weights.time_bias,
            **_shape_arguments(weights),
            CHUNK=chunk,
            PRECISION="ieee" if out.dtype == torch.float32 else "tf32",
            num_warps=4,
        )
        self._launch(
            rule.scan,
            grid=(count_items(self._lists.prompts) * weights.heads,),
            out=out,
            matrices=matrices,
            log_decays=log_decays,
            mixed=mixed,
            partials=partials,
            items=self._lists.prompts,
            states=weights.state,
            **_history_arguments(weights),
            **self._norm_arguments(weights.norm),
            SIGMOID_GATE=weights.sigmoid_gate,
            **_shape_arguments(weights),
            TAPS=num_taps,
            CHUNK=chunk,
            num_warps=8,
            num_stages=2 if self._workspace.device_info.has_large_memory else 1,
        )


def _history_arguments(weights: DeltaWeights) -> dict[str, Any]:
    """Where a sequence's page is, and the convolution's last inputs in it."""
    return {"histories": weights.history, **page_arguments(weights.state, weights.page_table)}


def _shape_arguments(weights: DeltaWeights) -> dict[str, int]:
    return {
        "HEADS": weights.heads,
        "KEY_HEADS": weights.key_heads,
        "KEY": weights.key_size,
        "VALUE": weights.value_size,
    }
