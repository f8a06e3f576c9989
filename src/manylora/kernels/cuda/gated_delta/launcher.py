"""Launches the gated delta rule: one kernel for single tokens, and three for longer spans."""

from typing import Any

import torch
from torch import Tensor

from manylora.kernels.cuda.gated_delta import rule
from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.tiling import partials_of
from manylora.kernels.cuda.work import Capacity, Sections
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import DeltaWeights, LinearOutput

_STATE_LINES = 32
"""The rows of a head's state that the decoding kernel updates at a time."""


class GatedDeltaLauncher:
    """`adapters` has each token's adapter if some replace a norm."""

    def __init__(
        self,
        workspace: Workspace,
        capacity: Capacity,
        sections: Sections,
        adapters: Tensor | None,
        launch: Launch,
    ) -> None:
        self._workspace = workspace
        self._capacity = capacity
        self._sections = sections
        self._adapters = adapters
        self._launch = launch

    def run(self, x: LinearOutput, weights: DeltaWeights) -> Tensor:
        partials = partials_of(x)
        out = x.base.new_empty(len(x.base), weights.heads * weights.value_size)
        if self._capacity.decodes:
            self._decode(out, partials, weights)
        if self._capacity.chunks:
            self._prefill(out, partials, weights)
        return out

    def _decode(self, out: Tensor, partials: tuple[Tensor, ...], weights: DeltaWeights) -> None:
        self._launch(
            rule.decode,
            grid=(self._capacity.decodes * weights.heads,),
            out=out,
            partials=partials,
            items=self._sections.decodes,
            states=weights.state,
            **_history_arguments(weights),
            taps=weights.convolution,
            rates=weights.rates,
            time_bias=weights.time_bias,
            **self._norm_arguments(weights),
            **_shape_arguments(weights),
            TAPS=len(weights.convolution),
            LINES=min(_STATE_LINES, weights.value_size),
            num_warps=4,
        )

    def _prefill(self, out: Tensor, partials: tuple[Tensor, ...], weights: DeltaWeights) -> None:
        """Convolve and solve each chunk on its own, and then carry the state through the chunks."""
        tokens = len(out)
        chunk = self._workspace.geometry.chunk
        num_taps, channels = weights.convolution.shape
        mixed = out.new_empty(tokens, channels)
        matrices = out.new_empty(tokens, weights.heads, 2, chunk)
        log_decays = out.new_empty(tokens, weights.heads, dtype=torch.float32)
        self._launch(
            rule.convolve,
            grid=(self._capacity.chunks * (2 * weights.key_heads + weights.heads),),
            mixed=mixed,
            partials=partials,
            items=self._sections.chunks,
            **_history_arguments(weights),
            taps=weights.convolution,
            **_shape_arguments(weights),
            TAPS=num_taps,
            CHUNK=chunk,
            num_warps=8,
        )
        self._launch(
            rule.solve,
            grid=(self._capacity.chunks * weights.heads,),
            matrices=matrices,
            log_decays=log_decays,
            mixed=mixed,
            partials=partials,
            items=self._sections.chunks,
            rates=weights.rates,
            time_bias=weights.time_bias,
            **_shape_arguments(weights),
            CHUNK=chunk,
            PRECISION="ieee" if out.dtype == torch.float32 else "tf32",
            num_warps=4,
        )
        self._launch(
            rule.scan,
            grid=(self._capacity.prompts * weights.heads,),
            out=out,
            matrices=matrices,
            log_decays=log_decays,
            mixed=mixed,
            partials=partials,
            items=self._sections.prompts,
            states=weights.state,
            **_history_arguments(weights),
            **self._norm_arguments(weights),
            **_shape_arguments(weights),
            TAPS=num_taps,
            CHUNK=chunk,
            num_warps=8,
            num_stages=2 if self._workspace.device_info.has_large_memory else 1,
        )

    def _norm_arguments(self, weights: DeltaWeights) -> dict[str, Any]:
        return {
            "norm": weights.norm.weight,
            "arena": self._workspace.arena,
            "adapters": self._adapters,
            "site": weights.norm.site,
            "eps": weights.norm.eps,
        }


def _history_arguments(weights: DeltaWeights) -> dict[str, Any]:
    """Where a sequence's page is, and the convolution's last inputs in it."""
    return {
        "histories": weights.history,
        "page_stride": 0 if weights.state is None else weights.state.stride(0),
        "page_table": weights.page_table,
        "table_width": 0 if weights.page_table is None else weights.page_table.shape[1],
    }


def _shape_arguments(weights: DeltaWeights) -> dict[str, int]:
    return {
        "HEADS": weights.heads,
        "KEY_HEADS": weights.key_heads,
        "KEY": weights.key_size,
        "VALUE": weights.value_size,
    }
