"""Granite 4: Mamba-2 or attention, and then a shared MLP with or without experts beside it.

Granite multiplies each block's output by `residual_multiplier`. Here the residual is kept divided
by that instead, which only the embedding and the norms' epsilon need to know.
"""

import math
from typing import Any

from torch import Tensor, nn

from manylora.kernels.interface import SharedExpert
from manylora.layers import (
    Activation,
    Batch,
    Embedding,
    Experts,
    Heads,
    Linear,
    LinearOutput,
    RMSNorm,
    Rotary,
    Router,
    split,
)
from manylora.models.decoder import Decoder
from manylora.models.families.llama import SelfAttention, Traits, attention_heads, run_blocks
from manylora.models.families.mamba2 import Mamba2
from manylora.models.model import FastPath, require
from manylora.protocol import Task

_STORED_NAMES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.router.layer.", "block_sparse_moe.router."),
)


def _norm(config: Any) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps / config.residual_multiplier**2)


def _mamba(config: Any) -> Mamba2:
    require(config, hidden_act="silu")
    return Mamba2(
        config.hidden_size,
        Heads(config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head),
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
        time_limits=config.time_step_limit or (0.0, math.inf),
        eps=config.rms_norm_eps,
    )


class SharedMlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = split(config.shared_intermediate_size)
        self.input_linear = Linear(config.hidden_size, inner + inner)
        self.activation = Activation(config.hidden_act, gated=True)
        self.output_linear = Linear(inner, config.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.output_linear(self._inner(x, batch), batch)

    def unsummed(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.output_linear.unsummed(self._inner(x, batch), batch)

    def _inner(self, x: Tensor, batch: Batch) -> Tensor:
        return self.activation(self.input_linear(x, batch), batch)


class GraniteMixture(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        count = config.num_local_experts
        top = config.num_experts_per_tok
        self.router = Router(hidden, count, top)
        self.experts = Experts(count, top, hidden, config.intermediate_size, config.hidden_act)

    def forward(self, x: Tensor, shared: SharedMlp, batch: Batch) -> Tensor:
        routing = self.router.choose(x, batch)
        return self.experts(x, routing, batch, lambda: SharedExpert(shared.unsummed(x, batch)))


class GraniteBlock(nn.Module):
    def __init__(self, config: Any, mixer: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self._mixer = "mamba" if isinstance(mixer, Mamba2) else "self_attn"
        self.add_module(self._mixer, mixer)
        self.post_attention_layernorm = _norm(config)
        self.block_sparse_moe = GraniteMixture(config) if config.num_local_experts else None
        self.shared_mlp = SharedMlp(config)

    def mix(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm.add(x, residual, batch)
        mixed = getattr(self, self._mixer)(hidden, batch)
        return self.post_attention_layernorm.add(mixed, residual, batch)

    def finish(self, x: Tensor, batch: Batch) -> Tensor | LinearOutput:
        if self.block_sparse_moe is None:
            return self.shared_mlp(x, batch)
        return self.block_sparse_moe(x, self.shared_mlp, batch)


class GraniteStack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        heads = attention_heads(config)
        rotary = Rotary(config, heads.size) if config.position_embedding_type == "rope" else None
        traits = Traits(
            activation=config.hidden_act,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            attention_scale=config.attention_multiplier,
        )
        multiplier = config.embedding_multiplier / config.residual_multiplier
        self.embed_tokens = Embedding(
            config.vocab_size, width, vocabulary=True, multiplier=multiplier
        )
        self.layers = nn.ModuleList()
        for kind in config.layers_block_type[: config.num_hidden_layers]:
            if kind in ("linear_attention", "mamba"):
                self.layers.append(GraniteBlock(config, _mamba(config)))
            else:
                attention = SelfAttention(config, traits, heads, rotary, sliding=False)
                self.layers.append(GraniteBlock(config, attention))
        self.norm = _norm(config)

    def forward(self, batch: Batch) -> Tensor:
        return run_blocks(self.embed_tokens, self.layers, self.norm, batch)


class GraniteMoeHybrid(Decoder):
    model_type = "granitemoehybrid"
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS | FastPath.LAST_TOKENS

    def __init__(self, config: Any, task: Task) -> None:
        require(config, is_causal=True)
        super().__init__(config, task)
        self.model = GraniteStack(config)
        self.add_head(self.model.embed_tokens, multiplier=1 / config.logits_scaling)

    def rename(self, key: str) -> str | None:
        for stored, ours in _STORED_NAMES:
            key = key.replace(stored, ours)
        return super().rename(key)
