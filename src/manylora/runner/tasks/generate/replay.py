"""Takes recurrent states past the draft tokens that stood, from where they were before any."""

import numpy as np
import torch
from torch import Tensor, nn

from manylora.kernels.interface import Group, Spans
from manylora.layers import Batch
from manylora.layers.layer import Layer
from manylora.layers.mixer import RecurrentLayer
from manylora.layers.state import Recurrent
from manylora.models.model import Model
from manylora.runner.backends.interface import Backend, RowState
from manylora.scheduler.plan import Limits, Replay


def can_take_drafts_back(model: Model) -> bool:
    """Return whether every layer with a recurrent state can replay. A plugin's may not."""
    layers = [layer for layer in model.modules() if isinstance(layer, Layer)]
    recurrent = [layer for layer in layers if isinstance(layer.state(), Recurrent)]
    return all(isinstance(layer, RecurrentLayer) for layer in recurrent)


class _RecurrentLayers(Model):
    def __init__(self, model: Model) -> None:
        super().__init__(model.config, "generate")
        self._layers = [layer for layer in model.modules() if isinstance(layer, RecurrentLayer)]
        self.layers = nn.ModuleList(self._layers)

    def forward(self, batch: Batch) -> Tensor:
        for layer in self._layers:
            layer.replay(batch)
        return batch.positions[:, None]  # nothing reads a replay's output


class Replayer:
    """The layers kept their inputs, so no weights are read."""

    def __init__(self, model: Model, most_verified: int, device: torch.device) -> None:
        self._model = _RecurrentLayers(model)
        self._kept_rows = torch.arange(most_verified, device=device)
        for layer in self._model.layers:
            layer.kept_rows = self._kept_rows

    def start(self, backend: Backend, rows: RowState, limits: Limits, arena: Tensor) -> None:
        if limits.max_speculative_batch and self._model.layers:
            self._backend = backend.start_beside(self._model, rows, limits, arena)

    def keep_from(self, first: int) -> None:
        """Make the layers keep the next step's inputs from this row on."""
        if self._model.layers:
            torch.arange(first, first + len(self._kept_rows), out=self._kept_rows)

    def __call__(self, replays: list[Replay]) -> None:
        rows, starts, counts, first_kept = np.array(replays).T
        spans = Spans(rows, starts, counts, [Group(None, 0, len(rows))])
        indices = spans.positions + np.repeat(first_kept - starts, counts)
        self._backend.run(spans, indices.astype(np.int32), None, None)
