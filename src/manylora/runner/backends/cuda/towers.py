"""A vision tower's batches on a GPU. They run on the decoder's kernels, outside CUDA graphs."""

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda import TritonKernels
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.work import SMALL_STEP, Work
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Spans
from manylora.layers import Attention, Batch
from manylora.models.towers.tower import Tower


class TowerSteps:
    """Every batch takes the path of a large step, so that one small image compiles all kernels."""

    def __init__(self, tower: Tower, arena: Tensor) -> None:
        attentions = [layer.weights for layer in tower.modules() if isinstance(layer, Attention)]
        self._workspace = Workspace(arena, attentions, rows=0, paged=False)
        self._workspace.side_by_side = 0

    def batch(self, spans: Spans, launch: Launch = launch) -> Batch:
        arena = self._workspace.arena
        tokens = spans.tokens
        work = Work(spans, self._workspace.geometry, max(tokens, SMALL_STEP + 1))
        staged = torch.empty(work.needs.size, dtype=torch.int32, pin_memory=arena.is_cuda)
        work.write(staged.numpy(), work.needs, np.zeros(tokens, np.int32), None)
        buffer = staged.to(arena.device, non_blocking=True)
        kernels = TritonKernels(self._workspace, work.needs, buffer, launch=launch)
        zeros = kernels.sections.token_ids[:tokens]
        return Batch(zeros, kernels.sections.positions[:tokens], zeros, kernels)
