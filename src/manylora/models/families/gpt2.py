from functools import partial
from typing import Any

from torch import Tensor, nn

from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Embedding,
    Heads,
    LayerNorm,
    Linear,
    LinearOutput,
    split,
)
from manylora.models.decoder import Decoder
from manylora.models.model import FastPath, require
from manylora.protocol import Task

_conv1d = partial(Linear, bias=True, transposed=True)


class SelfAttention(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        heads = Heads(config.n_head, config.n_head, config.n_embd // config.n_head)
        scale = heads.size**-0.5 if config.scale_attn_weights else 1.0
        self.c_attn = _conv1d(config.n_embd, heads.query + heads.key_value + heads.key_value)
        self.attention = Attention(
            heads, scale=scale / depth if config.scale_attn_by_inverse_layer_idx else scale
        )
        self.c_proj = _conv1d(heads.query, config.n_embd)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.c_proj(self.attention(self.c_attn(x, batch), batch), batch)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.n_inner or 4 * config.n_embd)
        self.c_fc = _conv1d(config.n_embd, inner)
        self.activation = Activation(config.activation_function)
        self.c_proj = _conv1d(inner, config.n_embd)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.c_proj(self.activation(self.c_fc(x, batch), batch), batch)


class Block(nn.Module):
    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = SelfAttention(config, depth)
        self.ln_2 = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = FeedForward(config)

    def forward(
        self, x: Tensor | LinearOutput, residual: Tensor, batch: Batch
    ) -> tuple[LinearOutput, Tensor]:
        hidden, residual = self.ln_1.add(x, residual, batch)
        hidden, residual = self.ln_2.add(self.attn(hidden, batch), residual, batch)
        return self.mlp(hidden, batch), residual


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd, vocabulary=True)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(config, index + 1) for index in range(config.n_layer))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        x = self.wte(batch.token_ids, batch)
        residual = self.wpe(batch.positions, batch)
        for block in self.h:
            x, residual = block(x, residual, batch)
        return self.ln_f(x, batch, residual)


class GPT2(Decoder):
    model_type = "gpt2"
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS
    backbone = "transformer"

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        require(config, add_cross_attention=False, is_causal=True)
        self.transformer = Stack(config)
        self.add_head(self.transformer.wte)
