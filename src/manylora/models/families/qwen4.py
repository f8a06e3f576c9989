"""Qwen4: Qwen3.5's layers, with several residual streams and an indexer for attention."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from manylora.errors import ConfigError
from manylora.kernels.mixers.streams import Injection
from manylora.layers import Batch, Embedding, Heads, Linear, LinearOutput, RMSNorm, Rotary
from manylora.layers.indexer import GroupChooser, SparseAttention
from manylora.layers.norm import GroupNorm
from manylora.layers.streams import Streams
from manylora.models.families.llama import FeedForward, SelfAttention, Traits, attention_heads
from manylora.models.families.moe import MixtureWithSharedExpert
from manylora.models.families.qwen3_5 import GatedDeltaNet, Qwen3_5
from manylora.models.model import require_given


def _norm(width: int, config: Any) -> RMSNorm:
    return RMSNorm(width, config.rms_norm_eps, offset=1.0)


class Indexer(nn.Module):
    def __init__(self, config: Any, rotary: Rotary) -> None:
        super().__init__()
        require_given(config, "indexer_n_heads")  # transformers then checks the indexer's others
        heads = Heads(config.indexer_n_heads, 1, config.indexer_head_dim)
        width = (heads.count + 1) * heads.size
        self.index_qk_proj = Linear(config.hidden_size, width, quantize=False)
        self.q_layernorm = _norm(heads.size, config)
        self.k_layernorm = _norm(heads.size, config)
        self.chooser = GroupChooser(
            heads,
            group_size=config.indexer_compress_ratio,
            budget=config.indexer_budget,
            rotary=rotary,
            norms=(self.q_layernorm, self.k_layernorm),
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.chooser(self.index_qk_proj(x, batch), batch)


class IndexedAttention(SelfAttention):
    def __init__(self, config: Any, traits: Traits, rotary: Rotary) -> None:
        heads = attention_heads(config)
        super().__init__(config, traits, heads, rotary, sliding=False)
        del self.attention  # its replacement must follow the indexer
        self.indexer = Indexer(config, rotary)
        norms = self.q_norm, self.k_norm
        self.sparse = SparseAttention(heads, self.indexer.chooser, rotary, norms)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        chosen = self.indexer(x, batch)
        attended = self.sparse.attend_to(self.qkv_proj(x, batch), chosen, batch)
        return self.o_proj(attended, batch)


class HyperConnection(nn.Module):
    """Takes the place of the norm before a block or, if it does not `inject`, of the last norm."""

    def __init__(self, config: Any, injects: bool = True) -> None:
        super().__init__()
        count = config.hc_count
        rank = config.hc_lowrank
        width = count * config.hidden_size
        parts = {"input_mix_weight_down": rank}
        if injects:
            parts["block_inject_weight"] = count
        self.hc_norm = GroupNorm(width, config.rms_norm_eps, offset=1.0)
        self.down = Linear(width, parts, quantize=False)
        self.input_mix_weight_up = Linear(rank, width, quantize=False)
        self.blend = Streams(count, rank, self.hc_norm, self.down, self.input_mix_weight_up)


class Qwen4Block(nn.Module):
    def __init__(self, config: Any, traits: Traits, mixer: nn.Module, layer: int) -> None:
        super().__init__()
        self.attn_hyper_connection = HyperConnection(config)
        self._mixer = "linear_attn" if isinstance(mixer, GatedDeltaNet) else "self_attn"
        self.add_module(self._mixer, mixer)
        self.mlp_hyper_connection = HyperConnection(config)
        self.mlp = traits.mlp(config, traits, layer) if traits.mlp else FeedForward(config, traits)

    def forward(
        self, streams: Tensor, injection: Injection | None, batch: Batch, narrows: bool
    ) -> tuple[Tensor, Injection, Batch]:
        """With `narrows`, only the tokens that are read go on to the feed-forward layer."""
        x, streams, shares = self.attn_hyper_connection.blend(streams, injection, batch)
        injection = Injection(getattr(self, self._mixer)(x, batch), shares)
        x, streams, shares = self.mlp_hyper_connection.blend(streams, injection, batch)
        if narrows:
            batch, (x, streams, shares) = batch.narrow(x, streams, shares)
        out = self.mlp(x, batch)
        if isinstance(out, Tensor):
            out = LinearOutput(out)
        return streams, Injection(out, shares), batch


class Qwen4Stack(nn.Module):
    def __init__(self, config: Any, traits: Traits) -> None:
        super().__init__()
        self._num_streams = config.hc_count
        rotary = Rotary(config, config.head_dim)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.layers = nn.ModuleList()
        mixer: nn.Module
        for layer, kind in enumerate(config.layer_types[: config.num_hidden_layers]):
            if kind == "linear_attention":
                mixer = GatedDeltaNet(config, sigmoid_gate=config.output_gate_type == "sigmoid")
            else:
                mixer = IndexedAttention(config, traits, rotary)
            self.layers.append(Qwen4Block(config, traits, mixer, layer))
        self.hyper_connection_mixer = HyperConnection(config, injects=False)

    def forward(self, batch: Batch) -> Tensor:
        embeddings = batch.with_images(self.embed_tokens(batch.token_ids, batch))
        streams = embeddings.repeat(1, self._num_streams)
        injection = None
        for block in self.layers:
            narrows = block is self.layers[-1] and batch.kernels.narrowed is not None
            streams, injection, batch = block(streams, injection, batch, narrows)
        hidden, _, _ = self.hyper_connection_mixer.blend(streams, injection, batch)
        return hidden


class Qwen4(Qwen3_5):
    model_type = "qwen4_text"

    def _stack(self, config: Any, traits: Traits) -> nn.Module:
        if getattr(config, "ple_layer_ids", None):
            raise ConfigError(
                f"config.json sets ple_layer_ids to {config.ple_layer_ids}, and n-gram embeddings "
                "are not implemented. Serve a Qwen4 model without them."
            )
        return Qwen4Stack(config, traits)


class Qwen4Moe(Qwen4):
    model_type = "qwen4_moe_text"

    def _traits(self, config: Any) -> Traits:
        return replace(super()._traits(config), mlp=MixtureWithSharedExpert)
