"""What the runner needs from a device.

One backend is chosen at start-up, and nothing else asks which.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Group, Mix, Spans
from manylora.models.model import Model
from manylora.scheduler.plan import Limits, PrefillBudget
from manylora.weights.context import Matmul


@dataclass(frozen=True)
class Rows:
    """What the device keeps for each running request."""

    last_sampled: Tensor

    def resolve(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """Fill in the tokens that were still on the device when the step was planned."""
        return torch.where(token_ids < 0, self.last_sampled[rows], token_ids)


class Backend(Protocol):
    device: torch.device
    asynchronous: bool
    """Launches return before their work is done, so the host can plan the next step meanwhile."""
    matmul: Matmul
    max_speculative_batch: int

    def step_tokens(self, model: Model, dtype: torch.dtype, spare: int) -> int:
        """The default size of the largest step, where the weights leave `spare` bytes."""

    def working_bytes(self, model: Model, rows: Rows, limits: Limits, empty_arena: Tensor) -> int:
        """The device memory to set aside for the largest step."""

    def start(self, model: Model, rows: Rows, limits: Limits, arena: Tensor) -> None:
        """Get ready to run steps."""

    def pace(self) -> PrefillBudget | None:
        """Once started. None if its steps are short enough for streams as they are."""

    def run(
        self,
        spans: Spans,
        token_ids: np.ndarray,
        token_types: np.ndarray | None,
        lasts: bool = False,
    ) -> Tensor:
        """Launch the model. The hidden states are valid until the next run.

        With `lasts`, it may give only each span's last token.
        """

    def sample(self, logits: Tensor, knobs: Tensor) -> Tensor: ...

    def mask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None: ...

    def logprob_stats(self, logits: Tensor, tokens: Tensor) -> Tensor: ...

    def heads(self, groups: Sequence[Group]) -> Mix | None:
        """Every row's own classifier in one launch, or None if heads must take one adapter at a
        time.
        """
