"""gpt-oss: attention sinks, biases throughout, and experts with a clamped activation."""

from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch, Experts, Router
from manylora.models.families.llama import Llama, Traits

_STEEPNESS = 1.702


class GptOssMixture(nn.Module):
    def __init__(self, config: Any, traits: Traits, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        count = config.num_local_experts
        top = config.num_experts_per_tok
        clamp = (
            float(getattr(config, "swiglu_limit", 7.0)),
            float(getattr(config, "swiglu_alpha", _STEEPNESS)),
        )
        self.router = Router(hidden, count, top, bias=True)
        self.experts = Experts(
            count,
            top,
            hidden,
            config.intermediate_size,
            clamp=clamp,
            bias=True,
            transposed=True,
            interleaved=True,
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.router.choose(x, batch), batch)


class GptOss(Llama):
    model_type = "gpt_oss"

    def _traits(self, config: Any) -> Traits:
        bias = config.attention_bias
        window = config.sliding_window
        return Traits(
            activation="silu",
            qkv_bias=bias,
            output_bias=bias,
            sliding_window=window,
            sinks=True,
            mlp=GptOssMixture,
        )

    def rename(self, key: str) -> str | None:
        """Unsloth's 4-bit checkpoints keep each router's weights in a linear module inside it."""
        return super().rename(key.replace(".router.linear.", ".router."))
