"""Checkpoints that name model code of their own, which is never run."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from manylora.errors import ConfigError
from manylora.models.decoder import Decoder
from manylora.models.model import Model

_AUTO_CLASSES = MappingProxyType(
    {
        "generate": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
        "embed": ("AutoModel",),
        "classify": ("AutoModelForSequenceClassification",),
    }
)
"""The entries of auto_map through which a model is opened for each task."""


def check_auto_map(fields: Mapping[str, Any], model: Model) -> None:
    """Refuse to serve, by a built-in family, a model that its own class may compute otherwise."""
    classes = _own_classes(fields)
    task = "generate" if model.label_tokens else model.task
    for auto_class in _AUTO_CLASSES[task]:
        name = classes.get(auto_class)
        if name is None:
            continue
        cause = (
            f"auto_map in config.json opens this model as {name}, from code of its own that is "
            "not run."
        )
        if name not in _transformers_names():
            raise ConfigError(
                f"{cause} Add the architecture with ModelRegistry.register_model. If the class "
                "computes just what transformers does for its model_type, pass --hf-overrides "
                """'{"auto_map": null}'; if it only makes attention bidirectional, """
                """'{"auto_map": null, "is_causal": false}'."""
            )
        if _may_be_bidirectional(model) and fields.get("is_causal") is None:
            raise ConfigError(
                f"{cause} Such copies of a decoder often attend both ways, and config.json does "
                """not say. Look at the code, and pass --hf-overrides '{"is_causal": false}' or """
                """'{"is_causal": true}'."""
            )


def served_classes(stored: Mapping[str, Any], model: Model) -> frozenset[str]:
    """The names of the classes, wherever they are defined, whose adapters this model serves."""
    names = set(_own_classes(stored).values())
    if not _may_be_bidirectional(model):
        names |= _transformers_names()
    return frozenset(names)


def _may_be_bidirectional(model: Model) -> bool:
    """Embedders keep a decoder's name for a class that has lost its causal mask."""
    return model.task == "embed" and isinstance(model, Decoder)


def _own_classes(fields: Mapping[str, Any]) -> dict[str, str]:
    auto_map = fields.get("auto_map") or {}
    if not isinstance(auto_map, dict):
        raise ConfigError(
            f"auto_map is {auto_map!r:.100}; it must be a JSON object. Mend config.json."
        )
    return {
        auto_class: str(path).rpartition(".")[2] for auto_class, path in auto_map.items() if path
    }


def _transformers_names() -> set[str]:
    import transformers

    return {name for name in dir(transformers) if "For" in name or name.endswith("Model")}
