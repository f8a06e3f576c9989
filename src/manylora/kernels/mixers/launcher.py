"""What the GPU's launchers of all mixers share."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from triton import next_power_of_2

from manylora.kernels.cuda import fused
from manylora.kernels.cuda.mixer import CudaMixer, MixerStep
from manylora.kernels.cuda.padding import new_input
from manylora.kernels.cuda.quantized.fp8 import row_warps
from manylora.kernels.interface import NormWeights

Owner = TypeVar("Owner", bound=CudaMixer)


class MixerLauncher(Generic[Owner]):
    """Launches one step's kernels for one kind of mixer."""

    def __init__(self, mixer: Owner, step: MixerStep) -> None:
        self._mixer = mixer
        self._workspace = mixer.workspace
        self._step = step
        self._launch = step.launch

    def _norm_arguments(self, norm: NormWeights) -> dict[str, Any]:
        return {
            "norm": norm.weight,
            "arena": self._workspace.arena,
            "adapters": self._step.adapters,
            "site": norm.site,
            "eps": norm.eps,
        }

    def _group_norm(self, x: Tensor, count: int, norm: NormWeights, **given: Any) -> Tensor:
        """The RMS norm of `count` groups in each row. `given` has the kernel's optional tensors."""
        out = new_input(x, *x.shape)
        width = x.shape[1] // count
        self._launch(
            fused.group_norm,
            grid=(len(x), count),
            out=out,
            groups=x,
            **dict.fromkeys(["total", "partials", "shares", "mean_squares"]) | given,
            **self._norm_arguments(norm),
            COUNT=count,
            WIDTH=width,
            COLUMNS=next_power_of_2(width),
            num_warps=row_warps(width),
        )
        return out

    def _typed(self, cache: Tensor) -> Tensor:
        """Return a cache of bytes as FP8, if the device can convert that."""
        if cache.dtype == torch.uint8 and self._workspace.device_info.has_fp8:
            return cache.view(torch.float8_e4m3fn)
        return cache


def table_arguments(page_table: Tensor | None) -> dict[str, Any]:
    width = 0 if page_table is None else page_table.shape[1]
    return {"page_table": page_table, "table_width": width}
