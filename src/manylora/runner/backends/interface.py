"""What the runner needs from a device.

One backend is chosen at start-up, and nothing else asks which.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import AddLora, Group, Mix, Spans
from manylora.layers.batch import Batch, ImageFeatures
from manylora.models.model import Model
from manylora.models.towers.tower import Tower
from manylora.runner.copies import upload
from manylora.scheduler.plan import Limits, PrefillBudget
from manylora.weights.context import Matmul

GRAPH_FEATURES = 4096
"""A backend may keep room for a copy of this many of a step's image features."""


@dataclass(frozen=True)
class RowState:
    """What the device keeps for each running request."""

    last_sampled: Tensor

    def resolve(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """Fill in the tokens that were still on the device when the step was planned."""
        return torch.where(token_ids < 0, self.last_sampled[rows], token_ids)


class StepImages(NamedTuple):
    """The fields of a `Batch` that only a step with images has."""

    features: ImageFeatures
    angles: Tensor | None

    def add_to(self, batch: Batch) -> Batch:
        return batch._replace(images=self.features, angles=self.angles)


TowerBatches = Callable[[Spans], Batch]
"""Makes a vision tower's input, in which each span is whole and nothing is cached."""


class Backend(Protocol):
    device: torch.device
    asynchronous: bool
    """Launches return before their work is done, so the host can plan the next step meanwhile."""
    matmul: Matmul

    def max_speculative_batch(self, model: Model) -> int:
        """Return the tokens of a decoding step that takes up to twice as long as a single one."""

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        """Return the default size of the largest step, where the weights leave `spare` bytes."""

    def working_bytes(
        self, model: Model, rows: RowState, limits: Limits, empty_arena: Tensor
    ) -> int:
        """Return the device memory to set aside for the largest step."""

    def start(
        self,
        model: Model,
        rows: RowState,
        limits: Limits,
        arena: Tensor,
        example_images: StepImages | None = None,
    ) -> None:
        """Get ready to run steps. Any images in them are shaped as the example is."""

    def start_tower(
        self, tower: Tower, arena: Tensor, run_every_kernel: Callable[[TowerBatches], None]
    ) -> TowerBatches:
        """Get ready to run a vision tower."""

    def start_beside(
        self, model: Model, rows: RowState, limits: Limits, arena: Tensor
    ) -> "Backend":
        """Return a started backend for a small model that runs between the steps of this one's."""

    def free_graphs(self) -> None:
        """Let go of any CUDA graphs."""

    def prefill_budget(self) -> PrefillBudget | None:
        """Measure the started device. Return None if its steps are short enough for streams."""

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        logit_indices: np.ndarray | None,
        images: StepImages | None = None,
    ) -> Tensor:
        """Launch the model, and return the hidden states of exactly the tokens at `logit_indices`.

        None means every token. The states are valid until the next run.
        """

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Return a token for each row, chosen by its settings: see `SamplingColumn`."""

    def mask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In these rows, ban each token whose bit is not set in the row's mask."""

    def logprob_stats(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return each row's token's logit, its rank, the highest logit and the log-sum below it."""

    def wait_until_nearly_done(self) -> None:
        """Block until the last step has only as much work left as planning another takes."""

    def head_lora(self) -> AddLora | None:
        """Return a way to add all adapters' LoRA on the head at once, if there is one."""

    def heads(self, groups: Sequence[Group]) -> Mix | None:
        """Return a way to apply every row's own classifier in one launch, if there is one."""


def select_rows(hidden: Tensor, indices: np.ndarray | None) -> Tensor:
    """Return the rows of `hidden` at `indices`, or all of them for None."""
    if indices is None:
        return hidden
    if len(indices) == 0:
        return hidden[:0]
    return hidden.index_select(0, upload(indices, hidden.device))
