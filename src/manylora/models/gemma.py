import re
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch
from manylora.models.llama import Llama, Stack, Traits
from manylora.models.model import require
from manylora.protocol import Task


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
        window=config.sliding_window,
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
        return replace(traits, causal=False, window=config.sliding_window - added)


class _TextOnly(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.language_model = stack

    def forward(self, batch: Batch) -> Tensor:
        return self.language_model(batch)


class Gemma3Multimodal(Gemma3):
    """The text part of a checkpoint that also has a vision tower."""

    model_type = "gemma3"
    fast_paths = Llama.fast_paths

    def __init__(self, config: Any, task: Task) -> None:
        text = config.text_config
        text.dtype, text.final_logit_softcapping = config.dtype or text.dtype, None
        for name in "tie_word_embeddings", "id2label", "label2id", "problem_type":
            setattr(text, name, getattr(config, name))
        super().__init__(text, task)
        self.unused += ("model.vision_tower", "model.multi_modal_projector")

    def _wrap(self, stack: Stack) -> nn.Module:
        return _TextOnly(stack)

    def rename(self, key: str) -> str | None:
        """Published checkpoints have an older layout, with a whole causal model under language_model."""
        key = key.replace("language_model.model.", "language_model.")
        return super().rename(re.sub(r"^(model\.)?language_model\.lm_head\.", "lm_head.", key))
