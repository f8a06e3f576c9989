"""The CPU backend: each step is done when `run` returns."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manylora.kernels import onednn
from manylora.kernels.cpu import CpuKernels, panels
from manylora.kernels.cpu.lora import add_head_lora
from manylora.kernels.cpu.sampling import logprob_stats, mask, sample
from manylora.kernels.formats import Dense
from manylora.kernels.interface import AddLora, Group, Spans, Weight
from manylora.layers import Batch, Linear
from manylora.models.model import Model
from manylora.models.towers.tower import Tower
from manylora.runner.backends.cpu_threads import ThreadCount
from manylora.runner.backends.interface import RowState, StepImages, TowerBatches, select_rows
from manylora.scheduler.plan import Limits, Readout
from manylora.weights.context import Matmul


def _pack_plain(weight: Tensor, dtype: torch.dtype) -> Weight:
    if dtype == torch.bfloat16 and onednn.has_bfloat16_units():
        return Dense(onednn.arrange(weight))
    return panels.pack_plain(weight, dtype)


class CpuBackend:
    device = torch.device("cpu")
    asynchronous = False
    matmul = Matmul(
        onednn.in_float32,
        panels.pack_quantized,
        pack_plain=_pack_plain,
        pack_table=panels.pack_table,
    )
    sample = staticmethod(sample)
    mask = staticmethod(mask)
    logprob_stats = staticmethod(logprob_stats)

    def __init__(self, ranks: int) -> None:
        self._threads = ThreadCount(ranks)

    def max_speculative_batch(self, model: Model) -> int:
        """One token takes the time to read the weights, so narrower ones leave room for fewer."""
        weights = [layer.weights.weight for layer in model.modules() if isinstance(layer, Linear)]
        largest = max(weights, key=lambda weight: weight.shape.numel())
        return min(largest.bits, 16) if isinstance(largest, panels.Panels) else 16

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        return 1024

    def working_bytes(
        self, model: Model, rows: RowState, limits: Limits, empty_arena: Tensor
    ) -> int:
        return 0

    def start(
        self,
        model: Model,
        rows: RowState,
        limits: Limits,
        arena: Tensor,
        example_images: StepImages | None = None,
    ) -> None:
        self._model = model
        self._rows = rows
        for module in model.modules():
            # Finding children through `Module.__getattr__` takes 2% of a small model's step.
            vars(module).update(module._modules)
        self._narrows = limits.readout is Readout.FIRST_TOKEN and self._model_narrows()

    def start_tower(
        self, tower: Tower, arena: Tensor, run_every_kernel: Callable[[TowerBatches], None]
    ) -> TowerBatches:
        return _tower_batch

    def start_beside(self, model: Model, rows: RowState, limits: Limits, arena: Tensor) -> Self:
        backend = copy.copy(self)
        backend.start(model, rows, limits, arena)
        return backend

    def free_graphs(self) -> None:
        pass

    def prefill_budget(self) -> None:
        return None

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        logit_indices: np.ndarray | None,
        images: StepImages | None = None,
    ) -> Tensor:
        batch = self._batch(spans, token_ids, token_types, self._narrows)
        if images:
            batch = images.add_to(batch)
        with self._threads.step():
            hidden = self._model(batch)
        if self._narrows:
            return hidden  # the last layer has dropped the other tokens
        return select_rows(hidden, logit_indices)

    def wait_until_nearly_done(self) -> None:
        pass

    def head_lora(self) -> AddLora:
        return add_head_lora

    def heads(self, groups: Sequence[Group]) -> None:
        return None

    def _model_narrows(self) -> bool:
        """Offer to narrow a span of two tokens, and return whether the model did."""
        zero = np.zeros(1, np.int64)
        spans = Spans(zero, zero, np.array([2]), [Group(None, 0, 1)])
        batch = self._batch(spans, np.zeros(2, np.int32), None, narrows=True)
        return len(self._model(batch)) == 1

    def _batch(
        self, spans: Spans, token_ids: np.ndarray, token_types: np.ndarray | None, narrows: bool
    ) -> Batch:
        """Return the model's input. With `narrows`, it may keep only each span's first token."""
        if token_types is None:
            token_types = np.zeros_like(token_ids)
        token_rows = np.repeat(spans.rows, spans.counts)
        columns = np.array([token_ids, spans.positions, token_types, token_rows], np.int32)
        ids, positions, types, rows = torch.from_numpy(columns)
        kernels = CpuKernels(spans, positions)
        if narrows:
            first_tokens = torch.from_numpy(spans.bounds[:-1])
            kernels.narrowed = (first_tokens, CpuKernels(spans.firsts, positions[first_tokens]))
        return Batch(
            self._rows.resolve(ids, rows), positions, types, kernels, verifies=spans.verifies
        )


def _tower_batch(spans: Spans) -> Batch:
    positions = torch.from_numpy(spans.positions)
    zeros = torch.zeros_like(positions)
    return Batch(zeros, positions, zeros, CpuKernels(spans, positions))
