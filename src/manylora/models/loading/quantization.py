"""How a base is quantized, from its folder and the engine's settings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from manylora.config import EngineConfig
from manylora.errors import ConfigError
from manylora.layers.schemes import Scheme, choose_scheme
from manylora.models.loading.configs import override, read_object

_RESCALERS = (b"AWQModifier", b"SmoothQuantModifier")


def read_scheme(settings: EngineConfig, fields: Mapping[str, Any], stored: Mapping[str, Any]) -> Scheme:
    """`fields` are the `stored` ones of config.json after their overrides."""
    folder, config = Path(settings.model), fields.get("quantization_config")
    is_stored = bool(stored.get("quantization_config"))
    if fields.get("quantization") and not is_stored:
        raise ConfigError(f"{folder} is quantized for MLX, which is not implemented. Serve the model it was made from.")
    if not is_stored and (path := folder / "hf_quant_config.json").exists():  # from older ModelOpt
        described = read_object(path).get("quantization")
        if not isinstance(described, dict) or not isinstance(config or {}, dict):
            raise ConfigError(f'{path} must hold an object named "quantization". Mend it, or download it again.')
        config, is_stored = override(described | {"quant_method": "modelopt"}, config or {}), True
    wanted = settings.quantization
    if settings.load_format == "dummy":  # random weights can take any format
        return replace(choose_scheme(config, bool(config), wanted), at_load=True, read=None, rescaled=False)
    scheme, recipe = choose_scheme(config, is_stored and bool(config), wanted), folder / "recipe.yaml"
    if is_stored and recipe.is_file() and any(name in recipe.read_bytes() for name in _RESCALERS):
        return replace(scheme, rescaled=True)
    return scheme
