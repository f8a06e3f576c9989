"""The class that an adapter was trained through, which PEFT notes in auto_mapping."""

from collections.abc import Mapping
from typing import Any

from manylora.adapters.config.settings import CONFIG_FILE
from manylora.adapters.diagnostics import Diagnostics
from manylora.weights.sites import Base

_FAITHFUL_LIBRARIES = frozenset(
    {
        "transformers",
        "sentence_transformers",
        "peft",
        "trl",
        "torch",
        "accelerate",
        "deepspeed",
        "liger_kernel",
    }
)
"""Their classes are transformers' models, or wrap one and leave its output alone."""


def check_trained_class(config: Mapping[str, Any], base: Base, diagnostics: Diagnostics) -> None:
    mapping = config.get("auto_mapping")
    if base.classes is None or not isinstance(mapping, dict):
        return
    name = mapping.get("base_model_class")
    module = mapping.get("parent_library")
    if not isinstance(name, str) or not isinstance(module, str):
        return
    library = module.partition(".")[0]
    if name in base.classes or library in _FAITHFUL_LIBRARIES or library.startswith("unsloth"):
        return
    diagnostics.refuse(
        f"auto_mapping names {module}.{name}",
        "the adapter was trained through that class, whose code is not run, and the served "
        f"{base.architecture} may compute something else. Add it with "
        "ModelRegistry.register_model. If it only makes attention bidirectional, "
        """serve the base with --hf-overrides '{"is_causal": false}'. In that case, or if it """
        f"changes nothing, remove auto_mapping from {CONFIG_FILE}.",
    )
