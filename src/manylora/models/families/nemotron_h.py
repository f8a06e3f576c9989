"""Nemotron-H and Nemotron 3. Each block is one of Mamba-2, attention, experts or a plain MLP."""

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
    split,
)
from manylora.models.decoder import Decoder
from manylora.models.families.llama import SelfAttention, Traits, attention_heads
from manylora.models.families.mamba2 import Mamba2
from manylora.models.families.moe import SigmoidRouter
from manylora.models.model import FastPath, require
from manylora.protocol import Task


class UngatedFeedForward(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.up_proj = Linear(config.hidden_size, split(width), bias=config.mlp_bias)
        self.activation = Activation(config.mlp_hidden_act)
        self.down_proj = Linear(split(width), config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.down_proj(self._inner(x, batch), batch)

    def unsummed(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.down_proj.unsummed(self._inner(x, batch), batch)

    def _inner(self, x: Tensor, batch: Batch) -> Tensor:
        return self.activation(self.up_proj(x, batch), batch)


class NemotronMixture(nn.Module):
    """With a latent size, the routed experts work at that width, and the others at the model's."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self._latent_size = config.moe_latent_size
        self.gate = SigmoidRouter(config)
        self.experts = Experts(
            config.n_routed_experts,
            config.num_experts_per_tok,
            self._latent_size or hidden,
            config.moe_intermediate_size,
            config.mlp_hidden_act,
            gated=False,
        )
        self.shared_experts = UngatedFeedForward(config, config.moe_shared_expert_intermediate_size)
        if self._latent_size:
            self.fc1_latent_proj = Linear(hidden, self._latent_size, bias=config.mlp_bias)
            self.fc2_latent_proj = Linear(self._latent_size, hidden, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared_experts
        routing = self.gate.choose(x, batch)
        if not self._latent_size:
            return self.experts(x, routing, batch, lambda: SharedExpert(shared.unsummed(x, batch)))
        routed = self.experts(self.fc1_latent_proj(x, batch).total(), routing, batch)
        widened = self.fc2_latent_proj(routed, batch).total()
        return widened + shared(x, batch).total()


def _mixer(config: Any, kind: str) -> nn.Module:
    if kind == "moe":
        return NemotronMixture(config)
    if kind == "mlp":
        return UngatedFeedForward(config, config.intermediate_size)
    if kind in ("full_attention", "attention"):
        traits = Traits(activation=config.mlp_hidden_act)
        return SelfAttention(config, traits, attention_heads(config), rotary=None, sliding=False)
    return Mamba2(
        config.hidden_size,
        Heads(config.mamba_num_heads, config.n_groups, config.mamba_head_dim),
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
        time_limits=config.time_step_limit,
        eps=config.layer_norm_epsilon,
    )


class NemotronBlock(nn.Module):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = _mixer(config, kind)


class NemotronStack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embeddings = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.layers = nn.ModuleList(
            NemotronBlock(config, kind) for kind in config.layers_block_type
        )
        self.norm_f = RMSNorm(config.hidden_size, config.layer_norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embeddings(batch.token_ids, batch)
        residual = None
        block: Any
        for block in self.layers:
            hidden, residual = block.norm.add(x, residual, batch)
            x = block.mixer(hidden, batch)
        return self.norm_f(x, batch, residual)


class NemotronH(Decoder):
    model_type = "nemotron_h"
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS

    def __init__(self, config: Any, task: Task) -> None:
        require(config, mamba_hidden_act="silu", is_causal=True)
        super().__init__(config, task)
        self.model = NemotronStack(config)
        self.add_head(self.model.embeddings)

    def rename(self, key: str) -> str | None:
        return super().rename(key.removeprefix("backbone."))
