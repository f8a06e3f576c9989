"""Measures DoRA's norms on a stream of their own, so that no step waits for them."""

import math
import threading
from collections.abc import Mapping

import torch
from torch import Tensor

from manylora.kernels.cuda.dora import RowNorms
from manylora.kernels.interface import Launch, launch
from manylora.runner.adapters.norms import NormBatch
from manylora.weights.sites import HeldMatrix


class GpuNormMeter:
    """Implements `NormMeter`."""

    def __init__(
        self, matrices: Mapping[str, HeldMatrix], device: torch.device, launch: Launch = launch
    ) -> None:
        self._device = device
        self._launch = launch
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()  # so that the device holds one batch at a time
        self._kernels: dict[str, RowNorms] = {}
        for name, held in matrices.items():
            sources = torch.tensor(held.order, device=device).argsort() if held.order else None
            kernel = RowNorms.of(held.weight, held.rows, sources)
            if kernel:
                self._kernels[name] = kernel
        self.sites = frozenset(self._kernels)

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile and load every variant of the kernel, which would otherwise hold up a step."""
        for kernel in self._kernels.values():
            factors = torch.zeros(kernel.num_values(0), dtype=dtype, device=self._device)
            out = factors.new_empty(kernel.outputs, dtype=torch.float32)
            kernel.run(out, 0, factors, 0, 0, self._launch)

    @torch.inference_mode()
    def measure(self, batch: NormBatch) -> Tensor:
        count = sum(self._kernels[name].outputs for name in batch.ranks)
        with self._lock, torch.cuda.stream(self._stream):
            try:
                factors = batch.factors.to(self._device)
                out = factors.new_empty(count, dtype=torch.float32)
            except torch.OutOfMemoryError:
                return torch.full((count,), math.nan)
            start = 0
            out_start = 0
            for name, rank in batch.ranks.items():
                kernel = self._kernels[name]
                kernel.run(out, out_start, factors, start, rank, self._launch)
                start += kernel.num_values(rank)
                out_start += kernel.outputs
            return out.cpu()
