"""Which vision tower a checkpoint has, and whether it is served."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.families.llama import Llama
from manylora.models.loading.families import is_built_in
from manylora.models.loading.spec import ModelSpec
from manylora.models.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from manylora.models.towers.pixtral import PixtralTower
from manylora.models.towers.qwen import Qwen2_5Tower, Qwen2Tower, Qwen3Tower
from manylora.models.towers.siglip import Gemma3Tower, SmolVlmTower
from manylora.models.towers.tower import Tower
from manylora.weights.checkpoint import stored_keys

logger = logging.getLogger(__name__)

_TOWERS: Mapping[str, type[Tower]] = MappingProxyType(
    {
        "qwen2_vl": Qwen2Tower,
        "qwen2_5_vl": Qwen2_5Tower,
        "qwen3_vl": Qwen3Tower,
        "qwen3_vl_moe": Qwen3Tower,
        "qwen3_5": Qwen3Tower,
        "qwen3_5_moe": Qwen3Tower,
        "qwen4": Qwen3Tower,
        "qwen4_moe": Qwen3Tower,
        "qwen4_exp": Qwen3Tower,
        "gemma3": Gemma3Tower,
        "gemma4": Gemma4Tower,
        "gemma4_unified": Gemma4UnifiedTower,
        "mistral3": PixtralTower,
        "idefics3": SmolVlmTower,
        "smolvlm": SmolVlmTower,
    }
)
"""By the whole model's type."""


def with_tower(spec: ModelSpec, settings: EngineConfig) -> ModelSpec:
    """Add the model's vision tower. A model whose tower cannot be served still serves its text."""
    if settings.language_model_only or getattr(spec.config, "vision_config", None) is None:
        return spec
    try:
        tower = _build(spec, settings)
    except ConfigError as error:
        logger.warning("Only text is served, and images are refused. %s", error)
        return spec
    tower.prepare_decoder(spec.model)
    return replace(spec, tower=tower)


def _build(spec: ModelSpec, settings: EngineConfig) -> Tower:
    model_type = spec.config.model_type
    if model_type not in _TOWERS:
        raise ConfigError(f"The vision tower of {model_type} is not implemented.")
    if not isinstance(spec.model, Llama) or not is_built_in(type(spec.model)):
        raise ConfigError("Only the built-in families take images.")
    tower = _TOWERS[model_type](spec.config)
    if settings.load_format == "dummy":
        return tower
    names = {tower.rename(key) for key in stored_keys(Path(settings.model)) if tower.owns(key)}
    for module, _ in tower.named_children():
        if not any(name and name.startswith(f"model.{module}.") for name in names):
            raise ConfigError(f"The checkpoint has no weights for {module}.")
    return tower
