from typing import Any

import torch
from torch import Tensor, nn

from manylora.kernels.interface import HeadAdapter
from manylora.layers import Batch, Head
from manylora.models.families.bert import Stack
from manylora.models.model import FastPath, Model
from manylora.protocol import Task


class Classifier(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = Head(config.hidden_size, config.hidden_size, bias=True, optional=True)
        self.out_proj = Head(
            config.hidden_size, config.num_labels, bias=True, resizes="labels", optional=True
        )

    def forward(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.out_proj(self.dense(pooled, adapter).tanh(), adapter)


class Roberta(Model):
    model_type = "roberta"
    tasks = ("embed", "classify")
    backbone = "roberta"
    other_heads = ("lm_head", "classifier", "qa_outputs")
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS | FastPath.FIRST_TOKENS

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        self.max_positions -= config.pad_token_id + 1
        self.unused += ("roberta.pooler",)
        self.roberta = Stack(config)
        if task == "classify":
            self.classifier = Classifier(config)

    def forward(self, batch: Batch) -> Tensor:
        # Positions count on from the pad token's id. A pad token inside the text takes that id and
        # is not counted.
        counted = (batch.token_ids != self.config.pad_token_id).int()
        total = counted.cumsum(0, dtype=torch.int32)
        first = torch.arange(len(total), device=total.device) - batch.positions
        return self.roberta(
            (total - (total - counted)[first]) * counted + self.config.pad_token_id, batch
        )

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.classifier(pooled, adapter)


class XLMRoberta(Roberta):
    model_type = "xlm-roberta"
