"""Gemma 4. Its sizes differ in what they use of shared keys and values, keys as values, and
per-layer embeddings.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.kernels.interface import Routing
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
)
from manylora.models.families.llama import FeedForward, Llama, Traits
from manylora.models.model import FastPath, require
from manylora.protocol import Task


class SelfAttention(nn.Module):
    def __init__(
        self, config: Any, traits: Traits, layer: int, rotary: Rotary, shares: Attention | None
    ) -> None:
        super().__init__()
        own = config.per_layer_config[layer]
        self._kind = config.layer_types[layer]
        heads = Heads(config.num_attention_heads, own.num_key_value_heads, own.head_dim)
        sliding = self._kind == "sliding_attention"
        self._keys_as_values = config.attention_k_eq_v and not sliding and not shares
        parts = {"q_proj": heads.query}
        if not shares:
            parts |= dict.fromkeys(
                ["k_proj"] if self._keys_as_values else ["k_proj", "v_proj"], heads.key_value
            )
        self.qkv_proj = Linear(config.hidden_size, parts, bias=traits.qkv_bias)
        self.q_norm = RMSNorm(heads.size, config.rms_norm_eps)
        self.k_norm = None if shares else RMSNorm(heads.size, config.rms_norm_eps)
        self.attention = Attention(
            heads,
            rotary=rotary,
            scale=1.0,
            window=config.sliding_window - 1 if sliding else None,
            norms=(self.q_norm, self.k_norm or self.q_norm),
            norms_values=True,
            shares=shares,
        )
        self.o_proj = Linear(heads.query, config.hidden_size, bias=traits.output_bias)

    def forward(self, x: Tensor, stored: dict[str, Tensor], batch: Batch) -> LinearOutput:
        """`stored` has the heads of the latest layer of each kind that has keys of its own."""
        qkv = self.qkv_proj(x, batch)
        weights = self.attention.weights
        if self._keys_as_values:
            both = qkv.total()
            qkv = LinearOutput(torch.cat([both, both[:, weights.heads * weights.head_size :]], 1))
        heads = self.attention.store(qkv, batch)
        if weights.stores:
            stored[self._kind] = heads
        return self.o_proj(
            self.attention.attend(heads, batch, None if weights.stores else stored.get(self._kind)),
            batch,
        )


class Block(nn.Module):
    def __init__(self, config: Any, traits: Traits, attention: SelfAttention) -> None:
        super().__init__()
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.pre_feedforward_layernorm = RMSNorm(width, eps)
        self.mlp = FeedForward(config, traits)
        self.post_feedforward_layernorm = RMSNorm(width, eps)
        inner = _per_layer_width(config)
        if inner:
            self.per_layer_input_gate = Linear(width, inner)
            self.activation = Activation(traits.activation)
            self.per_layer_projection = Linear(inner, width)
            self.post_per_layer_input_norm = RMSNorm(width, eps)
        self.layer_scalar = Vector(1)

    def forward(
        self, x: Tensor, own_input: Tensor | None, stored: dict[str, Tensor], batch: Batch
    ) -> Tensor:
        attended = self.post_attention_layernorm(
            self.self_attn(self.input_layernorm(x, batch), stored, batch), batch
        )
        normed, x = self.pre_feedforward_layernorm.add(attended, x, batch)
        hidden = self._feed_forward(normed, x, batch)
        if own_input is None:
            return self.post_feedforward_layernorm.onto(
                hidden, x, batch, scale=self.layer_scalar.values
            )
        x = self.post_feedforward_layernorm.onto(hidden, x, batch)
        gated = self.activation(self.per_layer_input_gate(x, batch), batch, times=own_input)
        hidden = self.per_layer_projection(gated, batch)
        return self.post_per_layer_input_norm.onto(hidden, x, batch, scale=self.layer_scalar.values)

    def _feed_forward(
        self, hidden: Tensor, residual: Tensor, batch: Batch
    ) -> Tensor | LinearOutput:
        return self.mlp(hidden, batch)


class ScaledRouter(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        # See Gemma4.rename.
        self.scale = RMSNorm(width, config.rms_norm_eps, multiplier=width**-0.5)
        self.proj = Router(width, config.num_experts, config.top_k_experts, is_linear_module=True)
        self.per_expert_scale = Vector(config.num_experts)

    def forward(self, x: Tensor, batch: Batch) -> Routing:
        experts, shares = self.proj.choose(self.scale(x, batch), batch)
        scales = self.per_expert_scale.values
        # While the kernels are only being compiled, `experts` is never written.
        return Routing(experts, shares * scales[experts.clamp(0, len(scales) - 1)])


class BlockWithExperts(Block):
    """The experts work beside the feed-forward layer, with norms of their own."""

    def __init__(self, config: Any, traits: Traits, attention: SelfAttention) -> None:
        super().__init__(config, traits, attention)
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.router = ScaledRouter(config)
        self.pre_feedforward_layernorm_2 = RMSNorm(width, eps)
        self.experts = Experts(
            config.num_experts,
            config.top_k_experts,
            width,
            config.moe_intermediate_size,
            traits.activation,
        )
        self.post_feedforward_layernorm_1 = RMSNorm(width, eps)
        self.post_feedforward_layernorm_2 = RMSNorm(width, eps)

    def _feed_forward(self, hidden: Tensor, residual: Tensor, batch: Batch) -> LinearOutput:
        x = self.pre_feedforward_layernorm_2(residual, batch)
        routing = self.router(residual, batch)
        routed, dense = self.experts.beside(x, routing, self.mlp.unsummed(hidden, batch), batch)
        return LinearOutput(
            self.post_feedforward_layernorm_1(dense, batch),
            self.post_feedforward_layernorm_2(routed, batch),
        )


class Stack(nn.Module):
    """`lenders` has, by their kind, another model's layers whose keys this one's may share."""

    def __init__(
        self,
        config: Any,
        traits: Traits,
        block: type[Block],
        lenders: Mapping[str, Attention] | None = None,
    ) -> None:
        super().__init__()
        width = config.hidden_size
        kinds = config.layer_types
        self._per_layer = _per_layer_width(config)
        self._padding = config.pad_token_id
        self.embed_tokens = Embedding(
            config.vocab_size, width, vocabulary=True, multiplier=width**0.5
        )
        if self._per_layer:
            words = config.vocab_size_per_layer_input
            every_layer = len(kinds) * self._per_layer
            self.embed_tokens_per_layer = Embedding(
                words, every_layer, multiplier=self._per_layer**0.5
            )
            self.per_layer_model_projection = Linear(width, every_layer)
            self.per_layer_projection_norm = RMSNorm(self._per_layer, config.rms_norm_eps)
        configs = {kind: config.per_layer_config[kinds.index(kind)] for kind in kinds}
        rotaries = {kind: Rotary(own, own.head_dim, kind) for kind, own in configs.items()}
        latest = dict(lenders or {})
        self.layers = nn.ModuleList()
        for layer, kind in enumerate(kinds):
            shares = layer >= len(kinds) - config.num_kv_shared_layers
            if shares and kind not in latest:
                raise ConfigError(
                    f"Layer {layer} shares keys that no earlier one makes. Serve the model that "
                    "it assists."
                )
            attention = SelfAttention(
                config, traits, layer, rotaries[kind], latest[kind] if shares else None
            )
            latest[kind] = latest[kind] if shares else attention.attention
            wide = shares and config.use_double_wide_mlp
            self.layers.append(block(config, replace(traits, mlp_multiple=1 + wide), attention))
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.lenders = latest

    def forward(self, batch: Batch) -> Tensor:
        return self.run(batch.with_images(self.embed_tokens(batch.token_ids, batch)), batch)

    def run(self, x: Tensor, batch: Batch) -> Tensor:
        stored = dict[str, Tensor]()
        inputs = self._per_layer_inputs(x, batch) if self._per_layer else [None] * len(self.layers)
        for block, own_input in zip(self.layers, inputs, strict=True):
            x = block(x, own_input, stored, batch)
        return self.norm(x, batch)

    def _per_layer_inputs(self, x: Tensor, batch: Batch) -> list[Tensor]:
        projected = self.per_layer_model_projection(x, batch).total() * x.shape[1] ** -0.5
        normed = self.per_layer_projection_norm.each(projected, batch)
        token_ids = batch.token_ids
        if batch.images:
            token_ids = token_ids.index_fill(0, batch.images.indices, self._padding)
        looked_up = self.embed_tokens_per_layer(token_ids, batch)
        return list(((normed + looked_up) * 2**-0.5).split(self._per_layer, 1))


def _per_layer_width(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", 0) or 0


class Gemma4(Llama):
    model_type = "gemma4_text"
    fast_paths = Llama.fast_paths & ~FastPath.LAST_TOKENS

    def __init__(self, config: Any, task: Task) -> None:
        super().__init__(config, task)
        # Checkpoints keep the keys and values of the layers that share another's, and transformers
        # ignores them.
        for path, module in self.named_modules():
            if isinstance(module, SelfAttention) and module.k_norm is None:
                self.unused += tuple(f"{path}.{name}" for name in ("k_proj", "v_proj", "k_norm"))

    def rename(self, key: str) -> str | None:
        """A router's scale is its norm's weight, but for a constant factor."""
        return super().rename(f"{key}.weight" if key.endswith(".router.scale") else key)

    def _traits(self, config: Any) -> Traits:
        require(config, is_causal=True)
        bias = config.attention_bias
        cap = config.final_logit_softcapping
        return Traits(
            activation=config.hidden_activation, qkv_bias=bias, output_bias=bias, logit_cap=cap
        )

    def _stack(self, config: Any, traits: Traits) -> nn.Module:
        return Stack(
            config,
            traits,
            BlockWithExperts if getattr(config, "enable_moe_block", False) else Block,
        )
