"""BERT, whose stack RoBERTa shares."""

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
    split,
)
from manylora.models.model import FastPath, Model, require
from manylora.protocol import Task
from manylora.weights.sharding import Width


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._last_type = config.type_vocab_size - 1
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, positions: Tensor, batch: Batch) -> Tensor:
        types = self.token_type_embeddings(batch.token_types.clamp(max=self._last_type), batch)
        words = self.word_embeddings(batch.token_ids, batch)
        return self.LayerNorm(words + types, batch, self.position_embeddings(positions, batch))


class Output(nn.Module):
    def __init__(self, config: Any, inputs: Width) -> None:
        super().__init__()
        self.dense = Linear(inputs, config.hidden_size, bias=True)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        return self.LayerNorm(self.dense(x, batch), batch, residual)


class SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        count = config.num_attention_heads
        heads = Heads(count, count, config.hidden_size // count)
        parts = {
            "self.query": heads.query,
            "self.key": heads.key_value,
            "self.value": heads.key_value,
        }
        self.qkv = Linear(config.hidden_size, parts, bias=True)
        self.attention = Attention(heads, causal=False)
        self.output = Output(config, heads.query)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attention(self.qkv(x, batch), batch), x, batch)


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.intermediate_size)
        self.attention = SelfAttention(config)
        self.intermediate = Linear(config.hidden_size, {"intermediate.dense": inner}, bias=True)
        self.activation = Activation(config.hidden_act)
        self.output = Output(config, inner)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self._feed_forward(self.attention(x, batch), batch)

    def narrowing(self, x: Tensor, batch: Batch) -> Tensor:
        """As the last block."""
        own = self.attention
        batch, (attended, x) = batch.narrow(own.attention(own.qkv(x, batch), batch), x)
        return self._feed_forward(own.output(attended, x, batch), batch)

    def _feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.activation(self.intermediate(x, batch), batch), x, batch)


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        require(
            config, is_decoder=False, add_cross_attention=False, position_embedding_type="absolute"
        )
        self.embeddings = Embeddings(config)
        self._blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(self._blocks)})

    def forward(self, positions: Tensor, batch: Batch) -> Tensor:
        x = self.embeddings(positions, batch)
        *blocks, last = self._blocks
        for block in blocks:
            x = block(x, batch)
        return last.narrowing(x, batch) if batch.kernels.narrowed else last(x, batch)


class Bert(Model):
    model_type = "bert"
    tasks = ("embed", "classify")
    backbone = "bert"
    other_heads = ("cls", "classifier", "qa_outputs")
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS | FastPath.FIRST_TOKENS

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        self.bert = Stack(config)
        if task == "classify":
            width = config.hidden_size
            self.bert.pooler = nn.ModuleDict(
                {"dense": Head(width, width, bias=True, optional=True)}
            )
            self.classifier = Head(
                width, config.num_labels, bias=True, resizes="labels", optional=True
            )
        else:
            self.unused += ("bert.pooler",)

    def forward(self, batch: Batch) -> Tensor:
        return self.bert(batch.positions, batch)

    def classify(self, pooled: Tensor, adapter: HeadAdapter) -> Tensor:
        return self.classifier(
            self.get_submodule("bert.pooler.dense")(pooled, adapter).tanh(), adapter
        )
