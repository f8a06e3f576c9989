"""One call of a vision tower on the device."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Group, Spans
from manylora.kernels.table import Resident, Stage
from manylora.layers import Batch
from manylora.protocol import PromptImage
from manylora.runner.backends.interface import TowerBatches
from manylora.runner.copies import upload, upload_in_pieces
from manylora.weights.context import LoadContext


class DeviceCall:
    """Implements `TowerCall`. Images that have the same adapter should be neighbours."""

    def __init__(
        self,
        images: Sequence[PromptImage],
        adapters: Sequence[Resident | None],
        batches: TowerBatches,
        context: LoadContext,
    ) -> None:
        self.images = images
        self._adapters = adapters
        self._batches = batches
        self._context = context

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(np.require(array, requirements="W"), self._context.device)

    def pixels(self, image: PromptImage, array: np.ndarray, colour_dim: int) -> Tensor:
        if array.dtype != np.uint8:
            array = array.astype(np.float32, copy=False)
        later_dims = (1,) * (array.ndim - colour_dim - 1)
        terms = np.array([image.scale, image.shift], np.float32).reshape(2, 3, *later_dims)
        scale, shift = self.upload(terms)
        pixels = upload_in_pieces(array, self._context.device)
        return torch.addcmul(shift, pixels, scale).to(self._context.dtype)

    def batch(
        self, stage: Stage, lengths: Sequence[Sequence[int]], angles: Tensor | None = None
    ) -> Batch:
        groups: list[Group] = []
        first = 0
        for index, adapter in enumerate(self._adapters):
            stop = first + len(lengths[index])
            if index and adapter is self._adapters[index - 1]:
                groups[-1] = groups[-1]._replace(stop=stop)
            else:
                groups.append(Group(adapter.in_stage(stage) if adapter else None, first, stop))
            first = stop
        counts = np.fromiter(chain.from_iterable(lengths), np.int64)
        zeros = np.zeros_like(counts)
        spans = Spans(rows=zeros, starts=zeros, counts=counts, groups=groups)
        return self._batches(spans.rotated_by_token())._replace(angles=angles)
