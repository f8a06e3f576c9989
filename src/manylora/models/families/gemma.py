from dataclasses import replace
from typing import Any

from manylora.models.families.llama import Llama, Traits
from manylora.models.model import require


def _first_traits(config: Any, activation: str) -> Traits:
    return Traits(
        activation=activation,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        norm_offset=1.0,
        embedding_multiplier=config.hidden_size**0.5,
    )


def _later_traits(config: Any) -> Traits:
    return replace(
        _first_traits(config, config.hidden_activation),
        output_norms=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping,
        sliding_window=config.sliding_window,
    )


class Gemma(Llama):
    model_type = "gemma"

    def _traits(self, config: Any) -> Traits:
        require(config, use_bidirectional_attention=False)
        return _first_traits(config, config.hidden_act)


class Gemma2(Llama):
    model_type = "gemma2"

    def _traits(self, config: Any) -> Traits:
        require(config, use_bidirectional_attention=False)
        return replace(_later_traits(config), attention_cap=config.attn_logit_softcapping)


class Gemma3(Llama):
    model_type = "gemma3_text"

    def _traits(self, config: Any) -> Traits:
        traits = replace(_later_traits(config), head_norms=True)
        if not config.use_bidirectional_attention:
            return traits
        # The config class halves the stored window, and in some versions of transformers adds one.
        added = type(config)(use_bidirectional_attention=True, sliding_window=2).sliding_window - 1
        return replace(traits, causal=False, sliding_window=config.sliding_window - added)
