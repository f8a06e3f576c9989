"""Llama, and through `Traits` the families that differ from it in details."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.layers import (
    Activation,
    Attention,
    Batch,
    Embedding,
    Heads,
    Linear,
    LinearOutput,
    RMSNorm,
    Rotary,
    Vector,
    split,
)
from manylora.models.decoder import Decoder
from manylora.models.families import multimodal
from manylora.models.model import FastPath
from manylora.protocol import Task


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The ways in which a family differs from Llama."""

    activation: str
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused: bool = False
    """The checkpoint has qkv_proj and gate_up_proj in place of their parts."""
    head_norms: bool = False
    output_norms: bool = False
    """Attention and the feed-forward layer have a norm after them as well as before."""
    norm_offset: float = 0.0
    embedding_multiplier: float = 1.0
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    causal: bool = True
    sliding_window: int | None = None
    """The window of the layers that `layer_types` marks as sliding, or else of every layer."""
    scales_queries: bool = False
    gated_attention: bool = False
    sinks: bool = False
    linear_attention: Callable[[Any], nn.Module] | None = None
    """Makes the layers that `layer_types` marks so."""
    mlp_multiple: int = 1
    mlp: "Callable[[Any, Traits, int], nn.Module] | None" = None
    """Makes the feed-forward layer of the block with that number, in place of the usual one."""


def _norm(width: int, config: Any, traits: Traits) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, offset=traits.norm_offset)


def attention_heads(config: Any) -> Heads:
    count = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // count
    return Heads(count, config.num_key_value_heads, size)


def _window(traits: Traits) -> int | None:
    """A causal config's window counts the token itself; a bidirectional one's is a distance."""
    if not traits.sliding_window:
        return None
    return traits.sliding_window - 1 if traits.causal else traits.sliding_window


class SelfAttention(nn.Module):
    def __init__(
        self, config: Any, traits: Traits, heads: Heads, rotary: Rotary | None, sliding: bool
    ) -> None:
        super().__init__()
        query = heads.query
        key_value = heads.key_value
        gated = replace(heads, size=2 * heads.size).query
        parts = {
            "q_proj": gated if traits.gated_attention else query,
            "k_proj": key_value,
            "v_proj": key_value,
        }
        self.qkv_proj = Linear(
            config.hidden_size,
            query + key_value + key_value if traits.fused else parts,
            bias=traits.qkv_bias,
        )
        if traits.head_norms:
            self.q_norm = _norm(heads.size, config, traits)
            self.k_norm = _norm(heads.size, config, traits)
        self.sinks = Vector(replace(heads, size=1).query) if traits.sinks else None
        self.attention = Attention(
            heads,
            rotary=rotary,
            causal=traits.causal,
            scale=traits.attention_scale,
            window=_window(traits) if sliding else None,
            soft_cap=traits.attention_cap,
            norms=(self.q_norm, self.k_norm) if traits.head_norms else None,
            sinks=self.sinks,
            gated=traits.gated_attention,
        )
        self.o_proj = Linear(query, config.hidden_size, bias=traits.output_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        qkv = self.qkv_proj(x, batch)
        attended = self.attention(qkv, batch)
        return self.o_proj(attended, batch)


class FeedForward(nn.Module):
    def __init__(self, config: Any, traits: Traits, width: int | None = None) -> None:
        super().__init__()
        inner = split(width or config.intermediate_size * traits.mlp_multiple)
        parts = {"gate_proj": inner, "up_proj": inner}
        self.gate_up_proj = Linear(
            config.hidden_size, inner + inner if traits.fused else parts, bias=traits.mlp_bias
        )
        self.activation = Activation(traits.activation, gated=True)
        self.down_proj = Linear(inner, config.hidden_size, bias=traits.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.down_proj(self._inner(x, batch), batch)

    def unsummed(self, x: Tensor, batch: Batch) -> LinearOutput:
        """This rank's partial sum, for a caller that has an all-reduce to share."""
        return self.down_proj.unsummed(self._inner(x, batch), batch)

    def _inner(self, x: Tensor, batch: Batch) -> Tensor:
        gate_up = self.gate_up_proj(x, batch)
        return self.activation(gate_up, batch)


class Block(nn.Module):
    """`name` is the mixer's in checkpoints, if its class does not imply it."""

    def __init__(
        self, config: Any, traits: Traits, attention: nn.Module, layer: int, name: str = ""
    ) -> None:
        super().__init__()
        self.input_layernorm = _norm(config.hidden_size, config, traits)
        usual_name = "self_attn" if isinstance(attention, SelfAttention) else "linear_attn"
        self._mixer = name or usual_name
        self.add_module(self._mixer, attention)
        self.post_attention_layernorm = _norm(config.hidden_size, config, traits)
        self.mlp = traits.mlp(config, traits, layer) if traits.mlp else FeedForward(config, traits)

    def mix(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The block up to its feed-forward layer. Returns that layer's input and the residual."""
        hidden, residual = self.input_layernorm.add(x, residual, batch)
        mixed = getattr(self, self._mixer)(hidden, batch)
        return self.post_attention_layernorm.add(mixed, residual, batch)

    def finish(self, x: Tensor, batch: Batch) -> Tensor | LinearOutput:
        return self.mlp(x, batch)


class BlockWithOutputNorms(Block):
    def __init__(self, config: Any, traits: Traits, attention: nn.Module, layer: int) -> None:
        super().__init__(config, traits, attention, layer)
        self.pre_feedforward_layernorm = _norm(config.hidden_size, config, traits)
        self.post_feedforward_layernorm = _norm(config.hidden_size, config, traits)

    def mix(
        self, x: Tensor | LinearOutput, residual: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm.add(x, residual, batch)
        mixed = getattr(self, self._mixer)(hidden, batch)
        hidden = self.post_attention_layernorm(mixed, batch)
        return self.pre_feedforward_layernorm.add(hidden, residual, batch)

    def finish(self, x: Tensor, batch: Batch) -> Tensor:
        return self.post_feedforward_layernorm(self.mlp(x, batch), batch)


def _layer_types(config: Any, traits: Traits) -> list[str]:
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return ["sliding_attention"] * config.num_hidden_layers
    known = {"sliding_attention", "full_attention"}
    if traits.linear_attention:
        known.add("linear_attention")
    unknown = sorted(set(kinds) - known)
    if unknown:
        raise ConfigError(
            f"config.json has layer_types that are not implemented: {', '.join(unknown)}."
        )
    return kinds


class Stack(nn.Module):
    def __init__(self, config: Any, traits: Traits) -> None:
        super().__init__()
        width = config.hidden_size
        heads = attention_heads(config)
        kinds = _layer_types(config, traits)
        rotaries = dict.fromkeys(
            kinds, Rotary(config, heads.size, scales_queries=traits.scales_queries)
        )
        for kind in rotaries.keys() & config.rope_parameters.keys():
            rotaries[kind] = Rotary(config, heads.size, kind)
        block = BlockWithOutputNorms if traits.output_norms else Block
        self.embed_tokens = Embedding(
            config.vocab_size, width, vocabulary=True, multiplier=traits.embedding_multiplier
        )
        self.layers = nn.ModuleList()
        for layer, kind in enumerate(kinds[: config.num_hidden_layers]):
            if traits.linear_attention and kind == "linear_attention":
                mixer = traits.linear_attention(config)
            else:
                mixer = SelfAttention(
                    config, traits, heads, rotaries[kind], kind == "sliding_attention"
                )
            self.layers.append(block(config, traits, mixer, layer))
        self.norm = _norm(width, config, traits)

    def forward(self, batch: Batch) -> Tensor:
        return run_blocks(self.embed_tokens, self.layers, self.norm, batch)


def run_blocks(embedding: Embedding, blocks: nn.ModuleList, norm: RMSNorm, batch: Batch) -> Tensor:
    """The hidden states of a stack whose blocks have `mix` and `finish`, as `Block` has."""
    x = batch.with_images(embedding(batch.token_ids, batch))
    residual = None
    block: Any
    for layer, block in enumerate(blocks):
        hidden, residual = block.mix(x, residual, batch)
        residual = batch.with_deepstack(residual, layer)
        if batch.kernels.narrowed and layer == len(blocks) - 1:
            # After the last attention, only the tokens that are read need the feed-forward layer.
            batch, (hidden, residual) = batch.narrow(hidden, residual)
        x = block.finish(hidden, batch)
    return norm(x, batch, residual)


class Llama(Decoder):
    model_type = "llama"
    fast_paths = FastPath.FUSED_PRODUCT | FastPath.MIXED_HEADS | FastPath.LAST_TOKENS

    def __init__(self, config: Any, task: Task) -> None:
        whole = config
        config = multimodal.text_config(config)
        traits = self._traits(config)
        if getattr(config, "is_causal", None) is False:
            traits = replace(traits, causal=False)
        super().__init__(config, task, causal=traits.causal)
        self.traits = traits
        stack = self._stack(config, traits)
        self.model = stack if whole is config else multimodal.LanguageModel(stack, whole)
        self.unused += tuple(f"model.{tower}" for tower in multimodal.TOWERS)
        # Of Gemma 3's classes in transformers, the one with a tower leaves the logits uncapped.
        logit_cap = None if whole.model_type == "gemma3" else traits.logit_cap
        self.add_head(cast(Embedding, stack.embed_tokens), logit_cap)

    def rename(self, key: str) -> str | None:
        return super().rename(multimodal.rename(key, self.model))

    def _traits(self, config: Any) -> Traits:
        bias = config.attention_bias
        return Traits(
            activation=config.hidden_act, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias
        )

    def _stack(self, config: Any, traits: Traits) -> nn.Module:
        return Stack(config, traits)
