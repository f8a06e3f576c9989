from typing import Any

from torch import Tensor, nn

from manylora.kernels.interface import HeadAdapter
from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Embedding,
    Head,
    Heads,
    LayerNorm,
    Linear,
    LinearOutput,
    split,
)
from manylora.models.model import FastPath, Model
from manylora.protocol import Task

_EPS = 1e-12


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.word_embeddings = Embedding(config.vocab_size, config.dim, vocabulary=True)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.dim)
        self.LayerNorm = LayerNorm(config.dim, _EPS)

    def forward(self, batch: Batch) -> Tensor:
        positions = self.position_embeddings(batch.positions, batch)
        return self.LayerNorm(self.word_embeddings(batch.token_ids, batch), batch, positions)


class SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        heads = Heads(config.n_heads, config.n_heads, config.dim // config.n_heads)
        parts = {"q_lin": heads.query, "k_lin": heads.key_value, "v_lin": heads.key_value}
        self.qkv = Linear(config.dim, parts, bias=True)
        self.attention = Attention(heads, causal=False)
        self.out_lin = Linear(heads.query, config.dim, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.out_lin(self.attention(self.qkv(x, batch), batch), batch)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.hidden_dim)
        self.lin1 = Linear(config.dim, inner, bias=True)
        self.activation = Activation(config.activation)
        self.lin2 = Linear(inner, config.dim, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.lin2(self.activation(self.lin1(x, batch), batch), batch)


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.attention = SelfAttention(config)
        self.sa_layer_norm = LayerNorm(config.dim, _EPS)
        self.ffn = FeedForward(config)
        self.output_layer_norm = LayerNorm(config.dim, _EPS)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.sa_layer_norm(self.attention(x, batch), batch, x)
        return self.output_layer_norm(self.ffn(x, batch), batch, x)


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self._blocks = [Block(config) for _ in range(config.n_layers)]
        self.transformer = nn.ModuleDict({"layer": nn.ModuleList(self._blocks)})

    def forward(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch)
        for block in self._blocks:
            x = block(x, batch)
        return x


class DistilBert(Model):
    model_type = "distilbert"
    tasks = ("embed", "classify")
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS
    backbone = "distilbert"
    other_heads = (
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
        "pre_classifier",
        "classifier",
        "qa_outputs",
    )

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        self.distilbert = Stack(config)
        if task == "classify":
            self.pre_classifier = Head(config.dim, config.dim, bias=True, optional=True)
            self.classifier = Head(
                config.dim, config.num_labels, bias=True, resizes="labels", optional=True
            )

    def forward(self, batch: Batch) -> Tensor:
        return self.distilbert(batch)

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.classifier(self.pre_classifier(pooled, adapter).relu(), adapter)
