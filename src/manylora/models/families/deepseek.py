"""DeepSeek V2 and V3, and the families that are made of their latent attention and experts."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from manylora.kernels.interface import SharedExpert
from manylora.layers import Batch, Embedding, Experts, Linear, LinearOutput, RMSNorm, Rotary, Router
from manylora.layers.latent import LatentAttention, LatentSizes
from manylora.models.families.llama import Block, FeedForward, Llama, Traits, run_blocks
from manylora.models.families.moe import SigmoidRouter
from manylora.models.model import require

_LATENT_EPS = 1e-6
"""transformers gives the two inner norms this, whatever rms_norm_eps says."""


def _softmax_scale(config: Any) -> float:
    """YaRN's `mscale_all_dim` also scales the values that do not rotate."""
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


class LatentSelfAttention(nn.Module):
    def __init__(self, config: Any, rotary: Rotary) -> None:
        super().__init__()
        hidden = config.hidden_size
        sizes = LatentSizes(
            heads=config.num_attention_heads,
            latent=config.kv_lora_rank,
            plain=config.qk_nope_head_dim,
            rotated=config.qk_rope_head_dim,
            value=config.v_head_dim,
        )
        queries = sizes.by_head(sizes.plain + sizes.rotated)
        parts = {"kv_a_proj_with_mqa": sizes.latent + sizes.rotated}
        self.q_a_layernorm = None
        if config.q_lora_rank:
            parts = {"q_a_proj": config.q_lora_rank} | parts
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPS)
            self.q_b_proj = Linear(config.q_lora_rank, queries)
        else:
            self.q_proj = Linear(hidden, queries)
        self.compress = Linear(hidden, parts, bias=config.attention_bias)
        self.kv_a_layernorm = RMSNorm(sizes.latent, _LATENT_EPS)
        self.kv_b_proj = LatentAttention(
            sizes,
            rotary,
            scale=_softmax_scale(config),
            interleaved=bool(getattr(config, "rope_interleave", True)),
            latent_norm=self.kv_a_layernorm,
            query_norm=self.q_a_layernorm,
        )
        self.o_proj = Linear(sizes.by_head(sizes.value), hidden, bias=config.attention_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        compressed, latents = self.kv_b_proj.store(self.compress(x, batch), batch)
        queries = self.q_b_proj(compressed, batch) if self.q_a_layernorm else self.q_proj(x, batch)
        return self.o_proj(self.kv_b_proj(queries, latents, batch), batch)


class DeepseekMixture(nn.Module):
    def __init__(self, config: Any, traits: Traits, router: Router) -> None:
        super().__init__()
        width = config.moe_intermediate_size
        count = config.n_routed_experts
        top = config.num_experts_per_tok
        self.gate = router
        self.experts = Experts(count, top, config.hidden_size, width, config.hidden_act)
        self.shared_experts = FeedForward(config, traits, width * config.n_shared_experts)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        def shared() -> SharedExpert:
            return SharedExpert(self.shared_experts.unsummed(x, batch))

        return self.experts(x, self.gate.choose(x, batch), batch, shared)


class LatentStack(nn.Module):
    def __init__(self, config: Any, traits: Traits) -> None:
        super().__init__()
        rotary = Rotary(config, config.head_dim, scales_queries=traits.scales_queries)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.layers = nn.ModuleList(
            Block(config, traits, LatentSelfAttention(config, rotary), layer, name="self_attn")
            for layer in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, batch: Batch) -> Tensor:
        return run_blocks(self.embed_tokens, self.layers, self.norm, batch)


class DeepseekV3(Llama):
    """Also R1, V3.1 and Kimi K2."""

    model_type = "deepseek_v3"

    def _traits(self, config: Any) -> Traits:
        require(config, is_causal=True, moe_layer_freq=1)
        return Traits(activation=config.hidden_act, mlp=self._feed_forward)

    def _stack(self, config: Any, traits: Traits) -> nn.Module:
        # The layers that follow the last one only draft tokens.
        drafting = range(getattr(config, "num_nextn_predict_layers", None) or 0)
        self.unused += tuple(f"model.layers.{config.num_hidden_layers + n}" for n in drafting)
        return LatentStack(config, traits)

    def _feed_forward(self, config: Any, traits: Traits, layer: int) -> nn.Module:
        if self._is_dense(config, layer):
            return FeedForward(config, traits)
        return DeepseekMixture(config, traits, self._router(config))

    def _is_dense(self, config: Any, layer: int) -> bool:
        return layer < config.first_k_dense_replace

    def _router(self, config: Any) -> Router:
        require(config, scoring_func="sigmoid", topk_method="noaux_tc")
        return SigmoidRouter(config)


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    model_type = "glm4_moe_lite"

    def _is_dense(self, config: Any, layer: int) -> bool:
        return config.mlp_layer_types[layer] != "sparse"


class Youtu(DeepseekV3):
    model_type = "youtu"

    def _is_dense(self, config: Any, layer: int) -> bool:
        return True


class DeepseekV2(DeepseekV3):
    model_type = "deepseek_v2"

    def _traits(self, config: Any) -> Traits:
        require(config, rope_interleave=True)
        return replace(super()._traits(config), mlp_bias=config.mlp_bias)

    def _router(self, config: Any) -> Router:
        # The checkpoints' own code would normalise, and transformers would not.
        require(config, scoring_func="softmax", norm_topk_prob=False)
        groups = top_groups = 1
        if config.topk_method == "group_limited_greedy":
            groups = config.n_group or 1
            top_groups = config.topk_group or 1
        else:
            require(config, topk_method="greedy")
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok or 0,
            normalise=False,
            groups=groups,
            top_groups=top_groups,
            scale=config.routed_scaling_factor,
            float32=True,
        )


class Mistral4(DeepseekV3):
    """Mistral Small 4."""

    model_type = "mistral4"

    def _traits(self, config: Any) -> Traits:
        return replace(super()._traits(config), scales_queries=True)

    def _router(self, config: Any) -> Router:
        require(config, n_group=1)
        return Router(
            config.hidden_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            normalise=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )
