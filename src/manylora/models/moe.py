"""Llama's layers with a mixture of experts in place of the feed-forward layer."""

import re
from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch, Experts, Router
from manylora.models.llama import FeedForward, Llama, Traits
from manylora.models.model import FastPath

_MIXTRAL_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Mixture(nn.Module):
    def __init__(self, config: Any, count: int, width: int, normalise: bool = True) -> None:
        super().__init__()
        hidden, top = config.hidden_size, config.num_experts_per_tok
        self.gate = Router(hidden, count, top, normalise=normalise)
        self.experts = Experts(count, top, hidden, width, config.hidden_act)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.gate.choose(x, batch), batch)


def _qwen3_layer(config: Any, traits: Traits, layer: int) -> nn.Module:
    if layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step:
        return FeedForward(config, traits)
    return Mixture(config, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)


def _mixtral_layer(config: Any, traits: Traits, layer: int) -> nn.Module:
    return Mixture(config, config.num_local_experts, config.intermediate_size)


class Qwen3Moe(Llama):
    model_type = "qwen3_moe"
    fast_paths = FastPath.MIXED_HEADS

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
            window=config.sliding_window,
            mlp=_qwen3_layer,
        )


class Mixtral(Llama):
    model_type = "mixtral"
    fast_paths = FastPath.MIXED_HEADS

    def _traits(self, config: Any) -> Traits:
        return Traits(activation=config.hidden_act, window=config.sliding_window, mlp=_mixtral_layer)

    def rename(self, key: str) -> str | None:
        key = re.sub(r"(?<=\.)w[123](?=\.)", lambda found: _MIXTRAL_PARTS[found[0]], key)
        return super().rename(key.replace(".block_sparse_moe.", ".mlp."))
