"""A vision tower's batches on a GPU. They run on the decoder's kernels, outside CUDA graphs."""

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.cuda import TritonKernels
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.cuda.mixer import start_mixers
from manylora.kernels.cuda.work import SMALL_STEP, Geometry, Work
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Spans
from manylora.layers import Batch
from manylora.layers.mixer import mixer_weights
from manylora.models.towers.tower import Tower


class TowerSteps:
    """Every batch takes the path of a large step, so that one small image compiles all kernels."""

    def __init__(self, tower: Tower, arena: Tensor) -> None:
        self._workspace = Workspace(arena, rows=0, paged=False)
        self._mixers = start_mixers(mixer_weights(tower), self._workspace)
        self._geometry = Geometry(
            paged=False,
            mixers=tuple(self._mixers.values()),
            has_wide_tiles=self._workspace.has_wide_tiles,
        )
        self._workspace.side_by_side = 0

    def batch(self, spans: Spans, launch: Launch = launch) -> Batch:
        arena = self._workspace.arena
        tokens = spans.tokens
        work = Work(spans, self._geometry, max(tokens, SMALL_STEP + 1))
        staged = torch.empty(work.needs.size, dtype=torch.int32, pin_memory=arena.is_cuda)
        work.write(staged.numpy(), work.needs, np.zeros(tokens, np.int32), None)
        buffer = staged.to(arena.device, non_blocking=True)
        kernels = TritonKernels(self._workspace, self._mixers, work.needs, buffer, launch=launch)
        zeros = kernels.sections.token_ids[:tokens]
        return Batch(zeros, kernels.sections.positions[:tokens], zeros, kernels)
