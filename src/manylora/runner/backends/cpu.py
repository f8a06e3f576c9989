"""The CPU backend: each step runs PyTorch operations, and is done when `run` returns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cpu import CpuKernels, product
from manylora.kernels.cpu.sampling import logprob_stats, mask, sample
from manylora.kernels.interface import Group, Spans
from manylora.layers import Batch
from manylora.models.model import Model
from manylora.runner.backends.interface import Rows
from manylora.scheduler.plan import Limits
from manylora.weights.context import Matmul


class CpuBackend:
    device = torch.device("cpu")
    asynchronous = False
    max_speculative_batch = 16
    matmul = Matmul(product.arrange, product.in_float32)
    sample = staticmethod(sample)
    mask = staticmethod(mask)
    logprob_stats = staticmethod(logprob_stats)

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        return 1024

    def working_bytes(self, model: Model, rows: Rows, limits: Limits, empty_arena: Tensor) -> int:
        return 0

    def start(self, model: Model, rows: Rows, limits: Limits, arena: Tensor) -> None:
        self._model, self._rows = model, rows

    def pace(self) -> None:
        return None

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        lasts: bool = False,
    ) -> Tensor:
        types = np.zeros_like(token_ids) if token_types is None else token_types
        columns = token_ids, spans.positions, types, np.repeat(spans.rows, spans.counts)
        ids, positions, segments, rows = torch.from_numpy(np.array(columns, np.int32))
        kernels = CpuKernels(spans, positions)
        if self._model.narrows:
            firsts = torch.from_numpy(spans.bounds[:-1])
            kernels.narrowed = firsts, CpuKernels(spans.firsts, positions[firsts])
        return self._model(Batch(self._rows.resolve(ids, rows), positions, segments, kernels))

    def heads(self, groups: Sequence[Group]) -> None:
        return None
