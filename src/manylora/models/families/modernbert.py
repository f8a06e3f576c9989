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
    Rotary,
    split,
)
from manylora.models.model import FastPath, Model
from manylora.protocol import Task


def _norm(config: Any, optional: bool = False) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias, optional=optional)


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.tok_embeddings = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.norm = _norm(config)

    def forward(self, batch: Batch) -> Tensor:
        return self.norm(self.tok_embeddings(batch.token_ids, batch), batch)


class SelfAttention(nn.Module):
    def __init__(self, config: Any, heads: Heads, rotary: Rotary, sliding: bool) -> None:
        super().__init__()
        self.Wqkv = Linear(
            config.hidden_size,
            heads.query + heads.key_value + heads.key_value,
            bias=config.attention_bias,
        )
        window = config.local_attention // 2 if sliding else None
        self.attention = Attention(heads, rotary=rotary, causal=False, window=window)
        self.Wo = Linear(heads.query, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.Wo(self.attention(self.Wqkv(x, batch), batch), batch)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.intermediate_size)
        self.Wi = Linear(config.hidden_size, inner + inner, bias=config.mlp_bias)
        self.activation = Activation(config.hidden_activation, gated=True)
        self.Wo = Linear(inner, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.Wo(self.activation(self.Wi(x, batch), batch), batch)


class Block(nn.Module):
    def __init__(self, config: Any, attention: SelfAttention, first: bool) -> None:
        super().__init__()
        self.attn_norm = None if first else _norm(config)  # the embeddings end in a norm
        self.attn = attention
        self.mlp_norm = _norm(config)
        self.mlp = FeedForward(config)

    def forward(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[LinearOutput, Tensor]:
        hidden, skipped = self.attn_norm.add(x, residual, batch) if self.attn_norm else (x, x)
        assert isinstance(skipped, Tensor)
        hidden, residual = self.mlp_norm.add(self.attn(hidden, batch), skipped, batch)
        return self.mlp(hidden, batch), residual


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        count = config.num_attention_heads
        heads = Heads(count, count, config.hidden_size // count)
        rotaries = {kind: Rotary(config, heads.size, kind) for kind in set(config.layer_types)}
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(
            Block(
                config,
                SelfAttention(config, heads, rotaries[kind], kind == "sliding_attention"),
                index == 0,
            )
            for index, kind in enumerate(config.layer_types)
        )
        self.final_norm = _norm(config)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch)
        residual = None
        for block in self.layers:
            x, residual = block(x, residual, batch)
        return self.final_norm(x, batch, residual)


class PredictionHead(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = Head(
            config.hidden_size, config.hidden_size, bias=config.classifier_bias, optional=True
        )
        self.activation = Activation(config.classifier_activation)
        self.norm = _norm(config, optional=True)

    def forward(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.norm.outside(self.activation.outside(self.dense(pooled, adapter)), adapter)


class ModernBert(Model):
    model_type = "modernbert"
    tasks = ("embed", "classify")
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS
    other_heads = ("head", "decoder", "classifier")

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        self.model = Stack(config)
        if task == "classify":
            self.pooling = config.classifier_pooling
            self.head = PredictionHead(config)
            self.classifier = Head(
                config.hidden_size, config.num_labels, bias=True, resizes="labels", optional=True
            )

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.classifier(self.head(pooled, adapter), adapter)
