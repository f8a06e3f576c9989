"""Serving the language model of a checkpoint that also has towers for images or sound."""

import re
from typing import Any

from torch import Tensor, nn

from manylora.layers import Batch

TOWERS = (
    "vision_tower",
    "vision_model",
    "connector",
    "image_newline",
    "multi_modal_projector",
    "visual",
    "vision_embedder",
    "audio_tower",
    "embed_vision",
    "embed_audio",
)
_OUTER_SETTINGS = ("tie_word_embeddings", "id2label", "label2id", "problem_type")
_OUTER_MODULES = re.compile(r"^(model\.|language_model\.|text_model\.)+")
_NAMED_TEXT_MODEL = ("idefics2", "idefics3", "smolvlm")


def text_config(config: Any) -> Any:
    """The config itself, or its language model's with what the whole model decides."""
    text = config.get_text_config()
    if text is not config:
        text.dtype = config.dtype or text.dtype
        for name in _OUTER_SETTINGS:
            setattr(text, name, getattr(config, name, getattr(text, name, None)))
    return text


class LanguageModel(nn.Module):
    """Stands where transformers has the towers beside the language model, so that adapters' names
    fit.
    """

    def __init__(self, stack: nn.Module, config: Any) -> None:
        super().__init__()
        self.name = "text_model" if config.model_type in _NAMED_TEXT_MODEL else "language_model"
        self.add_module(self.name, stack)

    def forward(self, batch: Batch) -> Tensor:
        return self.get_submodule(self.name)(batch)


def rename(key: str, backbone: nn.Module) -> str:
    """Checkpoints have nested the language model in several ways, whichever class they name."""
    inner = _OUTER_MODULES.sub("", key)
    path = "model"
    if isinstance(backbone, LanguageModel):
        path = f"model.{backbone.name}"
        backbone = backbone.get_submodule(backbone.name)
    root = inner.partition(".")[0]
    if root in backbone._modules:
        return f"{path}.{inner}"
    if root == "lm_head":
        return inner
    return f"model.{inner}" if root in TOWERS else key
