"""Qwen3.5, 3.6 and 3.8: three gated delta layers to one of gated attention."""

from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch, Heads, Linear, LinearOutput, RMSNorm, Vector
from manylora.layers.delta import GatedDelta
from manylora.models.families.llama import Llama, Traits
from manylora.models.model import require


class GatedDeltaNet(nn.Module):
    """If `interleaved`, the checkpoint has two products, with each key head's outputs together."""

    def __init__(self, config: Any, sigmoid_gate: bool = False, interleaved: bool = False) -> None:
        super().__init__()
        counts = (config.linear_num_value_heads, config.linear_num_key_heads)
        value_size = config.linear_value_head_dim
        heads = Heads(*counts, config.linear_key_head_dim)
        values = Heads(*counts, value_size).query
        scalars = Heads(*counts, 1).query
        channels = heads.key_value + heads.key_value + values
        parts = {
            "in_proj_qkv": channels,
            "in_proj_z": values,
            "in_proj_b": scalars,
            "in_proj_a": scalars,
        }
        if interleaved:
            parts = {
                "in_proj_qkvz": (channels + values).interleaved(heads.kv_count),
                "in_proj_ba": (scalars + scalars).interleaved(heads.kv_count),
            }
        self.in_proj = Linear(config.hidden_size, parts)
        self.conv1d = Vector(channels, 1, config.linear_conv_kernel_dim, suffix=".weight")
        self.A_log = Vector(scalars)
        self.dt_bias = Vector(scalars)
        self.norm = RMSNorm(value_size, config.rms_norm_eps)
        self.delta = GatedDelta(
            heads, value_size, self.conv1d, self.A_log, self.dt_bias, self.norm, sigmoid_gate
        )
        self.out_proj = Linear(values, config.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> LinearOutput:
        return self.out_proj(self.delta(batch, self.in_proj(x, batch)), batch)


class Qwen3_5(Llama):
    model_type = "qwen3_5_text"

    def _traits(self, config: Any) -> Traits:
        require(config, hidden_act="silu", is_causal=True)
        return Traits(
            activation=config.hidden_act,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
            norm_offset=1.0,
            gated_attention=True,
            linear_attention=GatedDeltaNet,
        )
