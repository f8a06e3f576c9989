from typing import Any

from manylora.models.families.llama import Llama, Traits


class Qwen2(Llama):
    """Qwen 2 and 2.5, also with a vision tower: on text, its three axes of position are one."""

    model_type = "qwen2"

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act, qkv_bias=True, sliding_window=config.sliding_window
        )


class Qwen3(Llama):
    model_type = "qwen3"

    def _traits(self, config: Any) -> Traits:
        return Traits(
            activation=config.hidden_act,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
            sliding_window=getattr(config, "sliding_window", None),
        )
