"""What the runner needs from a draft head."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from manylora.kernels.interface import AddLora, Group, Spans
from manylora.models.model import Model

MOST_IN_GRAPHS = 512
"""No larger step of a head runs from a CUDA graph."""


class HeldInput:
    """What a head's next step reads for each token. Few enough lie where graphs find them."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._few = torch.zeros(MOST_IN_GRAPHS, *shape, dtype=dtype, device=device)
        self._many: Tensor | None = None

    def put(self, values: Tensor) -> None:
        if len(values) > MOST_IN_GRAPHS:
            self._many = values
        else:
            self._few[: len(values)] = values

    def take(self, count: int) -> Tensor:
        if count <= MOST_IN_GRAPHS:
            return self._few[:count]
        values = self._many
        self._many = None
        if values is None:  # start-up runs idle steps
            return self._few.new_zeros(count, *self._few.shape[1:])
        return values


class DraftHead(Model):
    """Its `forward` reads `tokens`, not the batch's, and the `states` they were sampled from."""

    has_cache: ClassVar[bool] = False
    """Whether it keeps keys and values of its own, which `filler` must then write for every token.
    """
    tokens: HeldInput
    states: HeldInput

    def filler(self) -> Model:
        """Return a model that takes the same inputs, and only writes the head's cache."""
        raise NotImplementedError

    def spans(self, last: Spans, step: int) -> Spans:
        """Return the spans of guess number `step`, after the tokens that the model ran `last`."""
        raise NotImplementedError

    def finish(
        self, out: Tensor, groups: Sequence[Group], add_lora: AddLora | None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of `forward`'s output, and the states for the next guess."""
        raise NotImplementedError
