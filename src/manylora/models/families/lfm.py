"""LFM2, 2.5 and 3, dense and mixtures: most layers mix tokens by a gated short convolution."""

import math
from typing import Any

from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Embedding,
    Experts,
    Heads,
    Linear,
    LinearOutput,
    RMSNorm,
    Rotary,
    Router,
    Vector,
    split,
)
from manylora.layers.convolution import Convolution
from manylora.models.families.llama import Llama, SelfAttention, Traits, attention_heads, run_blocks
from manylora.models.model import require, require_given


class ShortConvolution(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        channels = split(config.hidden_size)
        bias = config.conv_bias
        self.in_proj = Linear(config.hidden_size, channels + channels + channels, bias=bias)
        self.conv = Convolution(channels, config.conv_L_cache, bias=bias, gated=True)
        self.out_proj = Linear(channels, config.hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.out_proj(self.conv(batch, self.in_proj(x, batch)), batch)


class Lfm2Attention(nn.Module):
    def __init__(self, config: Any, heads: Heads, rotary: Rotary) -> None:
        super().__init__()
        parts = {"q_proj": heads.query, "k_proj": heads.key_value, "v_proj": heads.key_value}
        self.qkv_proj = Linear(config.hidden_size, parts)
        self.q_layernorm = RMSNorm(heads.size, config.norm_eps)
        self.k_layernorm = RMSNorm(heads.size, config.norm_eps)
        self.attention = Attention(heads, rotary=rotary, norms=(self.q_layernorm, self.k_layernorm))
        self.out_proj = Linear(heads.query, config.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.out_proj(self.attention(self.qkv_proj(x, batch), batch), batch)


class Lfm3Attention(SelfAttention):
    def __init__(self, config: Any, heads: Heads, rotary: Rotary, sliding: bool) -> None:
        traits = Traits(
            activation="silu",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
            sliding_window=config.sliding_window,
        )
        super().__init__(config, traits, heads, rotary, sliding)
        self.g_proj = None
        if config.use_attention_gate:
            scalars = Heads(heads.count, heads.kv_count, 1).query
            self.g_proj = Linear(config.hidden_size, scalars, quantize=False)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        attended = self.attention(self.qkv_proj(x, batch), batch)
        if self.g_proj is not None:
            gates = self.g_proj(x, batch).total().sigmoid()
            attended = (attended.view(*gates.shape, -1) * gates[:, :, None]).flatten(1)
        return self.o_proj(attended, batch)


class LfmMlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(_mlp_width(config))
        self.w13 = Linear(config.hidden_size, {"w1": inner, "w3": inner})
        self.activation = Activation("silu", gated=True)
        self.w2 = Linear(inner, config.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.w2(self.activation(self.w13(x, batch), batch), batch)


def _mlp_width(config: Any) -> int:
    """LFM2's config may give a width that is yet to be scaled and rounded."""
    if config.model_type != "lfm2" or not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    return math.ceil(width / config.block_multiple_of) * config.block_multiple_of


class LfmMixture(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        count = config.num_experts
        top = config.num_experts_per_tok
        self.gate = Router(
            hidden,
            count,
            top,
            sigmoid=True,
            normalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            eps=1e-6,
        )
        self.expert_bias = Vector(count) if config.use_expert_bias else None
        self.experts = Experts(count, top, hidden, config.moe_intermediate_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.gate.choose(x, batch, self.expert_bias), batch)


class LfmBlock(nn.Module):
    def __init__(self, config: Any, operator: nn.Module, layer: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.operator_norm = RMSNorm(width, config.norm_eps)
        self._operator = "conv" if isinstance(operator, ShortConvolution) else "self_attn"
        self.add_module(self._operator, operator)
        self.ffn_norm = RMSNorm(width, config.norm_eps)
        has_experts = config.model_type == "lfm2_moe" and layer >= config.num_dense_layers
        self.feed_forward = LfmMixture(config) if has_experts else LfmMlp(config)
        self._has_output_norms = config.model_type == "lfm3" and config.use_sandwich_norm
        if self._has_output_norms:
            self.post_operator_norm = RMSNorm(width, config.norm_eps)
            self.post_ffn_norm = RMSNorm(width, config.norm_eps)

    def mix(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.operator_norm.add(x, residual, batch)
        mixed = getattr(self, self._operator)(hidden, batch)
        if self._has_output_norms:
            mixed = self.post_operator_norm(mixed, batch)
        return self.ffn_norm.add(mixed, residual, batch)

    def finish(self, x: Tensor, batch: Batch) -> Tensor | LinearOutput:
        out = self.feed_forward(x, batch)
        return self.post_ffn_norm(out, batch) if self._has_output_norms else out


class LfmStack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        heads = attention_heads(config)
        is_lfm3 = config.model_type == "lfm3"
        rotaries = {"full_attention": Rotary(config, heads.size)}
        if is_lfm3:
            rotaries = {kind: Rotary(config, heads.size, kind) for kind in config.rope_parameters}
        self.embed_tokens = Embedding(config.vocab_size, width, vocabulary=True)
        self.layers = nn.ModuleList()
        operator: nn.Module
        for layer, kind in enumerate(config.layer_types[: config.num_hidden_layers]):
            if kind == "conv":
                operator = ShortConvolution(config)
            elif kind not in rotaries:
                raise ConfigError(f"config.json has layer_types that are not implemented: {kind}.")
            elif is_lfm3:
                operator = Lfm3Attention(config, heads, rotaries[kind], kind == "sliding_attention")
            else:
                operator = Lfm2Attention(config, heads, rotaries[kind])
            self.layers.append(LfmBlock(config, operator, layer))
        self.embedding_norm = RMSNorm(width, config.norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        return run_blocks(self.embed_tokens, self.layers, self.embedding_norm, batch)


class Lfm2(Llama):
    """Also the text of LFM2-VL."""

    model_type = "lfm2"

    def _traits(self, config: Any) -> Traits:
        require(config, is_causal=True)
        require_given(config, "layer_types")
        return Traits(activation="silu")

    def _stack(self, config: Any, traits: Traits) -> nn.Module:
        return LfmStack(config)


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"


class Lfm3(Lfm2):
    model_type = "lfm3"

    def rename(self, key: str) -> str | None:
        return super().rename(key.replace(".self_attn.gate_proj.", ".self_attn.g_proj."))
