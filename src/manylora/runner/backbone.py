"""Running the model on a step's spans with the plain kernels, and the device state that both kinds of kernels use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Group, Mix, Spans
from manylora.kernels.plain import PlainKernels
from manylora.kernels.plain.sampling import sample
from manylora.layers import Batch
from manylora.models.model import Model
from manylora.runner.transfer import upload


@dataclass(frozen=True)
class Rows:
    """What the device keeps for each running request."""

    page_table: Tensor | None
    last_sampled: Tensor

    def resolve(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """Fill in the tokens that were still on the device when the step was planned."""
        return torch.where(token_ids < 0, self.last_sampled[rows], token_ids)


class Backbone(Protocol):
    def run(self, spans: Spans, token_ids: np.ndarray, token_types: np.ndarray | None) -> Tensor:
        """Launch the model. The hidden states are valid until the next run."""

    def pick(self, logits: Tensor, knobs: Tensor) -> Tensor:
        """The sampling kernel."""

    def mix(self, groups: Sequence[Group]) -> Mix | None:
        """None if the model's heads must take one adapter at a time."""


class PlainBackbone:
    def __init__(self, model: Model, rows: Rows) -> None:
        self._model, self._rows = model, rows

    def run(self, spans: Spans, token_ids: np.ndarray, token_types: np.ndarray | None) -> Tensor:
        types = np.zeros_like(token_ids) if token_types is None else token_types
        columns = token_ids, spans.positions, types, np.repeat(spans.rows, spans.counts)
        ids, positions, segments, rows = upload(np.array(columns, np.int32), self._rows.last_sampled.device)
        kernels = PlainKernels(spans, positions, self._rows.page_table)
        if self._model.narrows:
            firsts = upload(spans.bounds[:-1], positions.device)
            kernels.firsts = firsts, PlainKernels(spans.firsts, positions[firsts], None)
        return self._model(Batch(self._rows.resolve(ids, rows), positions, segments, kernels))

    def pick(self, logits: Tensor, knobs: Tensor) -> Tensor:
        return sample(logits, knobs)

    def mix(self, groups: Sequence[Group]) -> None:
        return None
