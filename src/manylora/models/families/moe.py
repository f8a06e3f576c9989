"""Llama's layers with a mixture of experts in place of the feed-forward layer."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from manylora.kernels.interface import Routing, SharedExpert
from manylora.layers import Batch, Experts, Linear, Router, Vector
from manylora.models.families.llama import FeedForward, Llama, Traits
from manylora.models.families.qwen import Qwen3
from manylora.models.families.qwen3_5 import GatedDeltaNet, Qwen3_5


class SigmoidRouter(Router):
    """DeepSeek V3's router, which GLM and Nemotron share."""

    def __init__(self, config: Any) -> None:
        super().__init__(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            normalise=bool(config.norm_topk_prob),
            sigmoid=True,
            groups=config.n_group or 1,
            top_groups=config.topk_group or 1,
            scale=config.routed_scaling_factor,
            eps=1e-20,
            float32=True,
        )
        self.e_score_correction_bias = Vector(config.n_routed_experts)

    def choose(self, x: Tensor, batch: Batch, bias: Vector | None = None) -> Routing:
        return super().choose(x, batch, bias or self.e_score_correction_bias)


class Mixture(nn.Module):
    def __init__(self, config: Any, count: int, width: int, normalise: bool = True) -> None:
        super().__init__()
        hidden = config.hidden_size
        top = config.num_experts_per_tok
        self.gate = Router(hidden, count, top, normalise=normalise)
        self.experts = Experts(count, top, hidden, width, config.hidden_act)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.gate.choose(x, batch), batch)


class MixtureWithSharedExpert(Mixture):
    def __init__(self, config: Any, traits: Traits, layer: int) -> None:
        normalise = config.model_type == "qwen3_5_moe_text" or config.norm_topk_prob
        super().__init__(config, config.num_experts, config.moe_intermediate_size, normalise)
        self.shared_expert = FeedForward(config, traits, config.shared_expert_intermediate_size)
        self.shared_expert_gate = Linear(config.hidden_size, 1, quantize=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        def shared() -> SharedExpert:
            output = self.shared_expert.unsummed(x, batch)
            return SharedExpert(output, self.shared_expert_gate(x, batch))

        return self.experts(x, self.gate.choose(x, batch), batch, shared)


def _is_dense(config: Any, layer: int) -> bool:
    if layer in config.mlp_only_layers or not config.num_experts:
        return True
    return (layer + 1) % config.decoder_sparse_step != 0


def _qwen3_next_layer(config: Any, traits: Traits, layer: int) -> nn.Module:
    if _is_dense(config, layer):
        return FeedForward(config, traits)
    return MixtureWithSharedExpert(config, traits, layer)


def _qwen3_layer(config: Any, traits: Traits, layer: int) -> nn.Module:
    if _is_dense(config, layer):
        return FeedForward(config, traits)
    normalise = config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob
    return Mixture(config, config.num_experts, config.moe_intermediate_size, normalise)


def _mixtral_layer(config: Any, traits: Traits, layer: int) -> nn.Module:
    return Mixture(config, config.num_local_experts, config.intermediate_size)


class Qwen3Moe(Qwen3):
    """Also the text of Qwen3-VL's mixtures."""

    model_type = "qwen3_moe"

    def _traits(self, config: Any) -> Traits:
        return replace(super()._traits(config), mlp=_qwen3_layer)


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe_text"

    def _traits(self, config: Any) -> Traits:
        return replace(super()._traits(config), mlp=MixtureWithSharedExpert)


class Qwen3Next(Qwen3_5):
    model_type = "qwen3_next"

    def _traits(self, config: Any) -> Traits:
        delta = partial(GatedDeltaNet, interleaved=True)
        return replace(super()._traits(config), mlp=_qwen3_next_layer, linear_attention=delta)


class Mixtral(Llama):
    model_type = "mixtral"

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act, sliding_window=config.sliding_window, mlp=_mixtral_layer
        )

    def rename(self, key: str) -> str | None:
        return super().rename(key.replace(".block_sparse_moe.", ".mlp."))
