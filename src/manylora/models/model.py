from typing import Any, ClassVar

from torch import Tensor, nn

from manylora.layers import Batch, Head
from manylora.protocol import Task


class Model(nn.Module):
    """A family of models. Its modules have the names that they have in transformers' class for the task."""

    backbone: ClassVar[str] = "model"
    lm_head: Head
    """For generation."""

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__()
        self.config, self.task = config, task
        self.max_positions: int = config.max_position_embeddings
        self.unused: tuple[str, ...] = ()
        """Modules of the checkpoint that do not affect this task."""

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token."""
        raise NotImplementedError

    def rename(self, key: str) -> str | None:
        """The name here of a checkpoint's tensor, or None if it has no use."""
        return None if key.endswith("rotary_emb.inv_freq") else key
