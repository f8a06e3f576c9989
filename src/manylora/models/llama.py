from typing import Any

from torch import Tensor, nn

from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Embedding,
    Head,
    Heads,
    Linear,
    Product,
    RMSNorm,
    Rotary,
    split,
)
from manylora.models.model import Model
from manylora.protocol import Task


class SelfAttention(nn.Module):
    def __init__(self, config: Any, rotary: Rotary) -> None:
        super().__init__()
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        parts = {"q_proj": heads.query, "k_proj": heads.key_value, "v_proj": heads.key_value}
        self.qkv = Linear(config.hidden_size, parts, bias=config.attention_bias)
        self.attention = Attention(heads, rotary=rotary)
        self.o_proj = Linear(heads.query, config.hidden_size, bias=config.attention_bias)

    def forward(self, x: Tensor, batch: Batch) -> Product:
        return self.o_proj(self.attention(self.qkv(x, batch), batch), batch)


class FeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.intermediate_size)
        self.gate_up = Linear(config.hidden_size, {"gate_proj": inner, "up_proj": inner}, bias=config.mlp_bias)
        self.activation = Activation(config.hidden_act, gated=True)
        self.down_proj = Linear(inner, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Product:
        return self.down_proj(self.activation(self.gate_up(x, batch), batch), batch)


class Block(nn.Module):
    def __init__(self, config: Any, rotary: Rotary) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, rotary)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor | Product, residual: Tensor | None, batch: Batch) -> tuple[Product, Tensor]:
        hidden, residual = self.input_layernorm.add(x, residual, batch)
        hidden, residual = self.post_attention_layernorm.add(self.self_attn(hidden, batch), residual, batch)
        return self.mlp(hidden, batch), residual


class Decoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        rotary = Rotary(config, config.head_dim)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.layers = nn.ModuleList(Block(config, rotary) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.embed_tokens(batch.token_ids, batch), None
        for block in self.layers:
            x, residual = block(x, residual, batch)
        return self.norm(x, batch, residual)


class Llama(Model):
    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        self.model = Decoder(config)
        tied_to = self.model.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, resizes="vocabulary", tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)
