"""What all decoders share: their three heads."""

from typing import Any

from torch import Tensor

from manylora.errors import ConfigError
from manylora.kernels.interface import HeadAdapter
from manylora.layers import Batch, Embedding, Head
from manylora.models.model import Model
from manylora.protocol import Task


class Decoder(Model):
    tasks = ("generate", "embed", "classify")
    other_heads = ("lm_head", "score", "qa_outputs", "mtp")

    def __init__(self, config: Any, task: Task, *, causal: bool = True) -> None:
        super().__init__(config, task)
        if task == "generate" and not causal:
            raise ConfigError(
                "config.json asks for bidirectional attention, which cannot generate. Use "
                "--convert embed."
            )
        self.pooling = "lasttoken" if causal or task == "classify" else "mean"

    def add_head(
        self, embedding: Embedding, soft_cap: float | None = None, multiplier: float = 1.0
    ) -> None:
        config = self.config
        width = self.config.hidden_size
        if self.task == "generate":
            tied_to = embedding if config.tie_word_embeddings else None
            self.lm_head = Head(
                width,
                config.vocab_size,
                resizes="vocabulary",
                tied_to=tied_to,
                soft_cap=soft_cap,
                multiplier=multiplier,
            )
        elif self.task == "classify":
            self.score = Head(width, config.num_labels, resizes="labels", optional=True)
        else:
            self.unused += ("lm_head",)

    def forward(self, batch: Batch) -> Tensor:
        return getattr(self, self.backbone)(batch)

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.score(pooled, adapter)
