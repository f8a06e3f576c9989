"""Serving the language model of a checkpoint that also has towers for images or sound."""

import re
from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch

TOWERS = (
    "vision_tower",
    "multi_modal_projector",
    "visual",
    "vision_embedder",
    "audio_tower",
    "embed_vision",
    "embed_audio",
)
_OUTER_SETTINGS = ("tie_word_embeddings", "id2label", "label2id", "problem_type")
_OUTER_MODULES = re.compile(r"^(model\.|language_model\.)+")


def text_config(config: Any) -> Any:
    """The config itself, or its language model's with what the whole model decides."""
    text = config.get_text_config()
    if text is not config:
        text.dtype = config.dtype or text.dtype
        for name in _OUTER_SETTINGS:
            setattr(text, name, getattr(config, name, None))
    return text


class LanguageModel(nn.Module):
    """Stands where transformers has the towers beside the language model, so that adapters' names
    fit.
    """

    def __init__(self, stack: nn.Module) -> None:
        super().__init__()
        self.language_model = stack

    def forward(self, batch: Batch) -> Tensor:
        return self.language_model(batch)


def rename(key: str, backbone: nn.Module) -> str:
    """Checkpoints have nested the language model in several ways, whichever class they name."""
    inner = _OUTER_MODULES.sub("", key)
    wrapped = isinstance(backbone, LanguageModel)
    root = inner.partition(".")[0]
    if root in (backbone.get_submodule("language_model") if wrapped else backbone)._modules:
        return f"model.language_model.{inner}" if wrapped else f"model.{inner}"
    return inner if root == "lm_head" else key
