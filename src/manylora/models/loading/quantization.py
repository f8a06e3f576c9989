"""How a base is quantized, from its folder and the engine's settings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.loading.configs import override, read_object
from manylora.weights.quantization import QuantConfig, choose_quant_config


def read_quant_config(
    settings: EngineConfig, fields: Mapping[str, Any], stored: Mapping[str, Any]
) -> QuantConfig:
    """`fields` are the `stored` ones of config.json after their overrides."""
    folder = Path(settings.model)
    config = _quantization_config(fields)
    is_stored = bool(_quantization_config(stored))
    if fields.get("quantization") and not is_stored:
        raise ConfigError(
            f"{folder} is quantized for MLX, which is not implemented. Serve the model it was "
            "made from."
        )
    if not is_stored and (folder / "hf_quant_config.json").exists():
        config = _older_modelopt_config(folder / "hf_quant_config.json", overrides=config or {})
        is_stored = True
    is_dummy = settings.load_format == "dummy"
    # Random weights can take any format.
    describes_weights = bool(config) and (is_stored or is_dummy)
    quant_config = choose_quant_config(
        config, describes_weights, settings.quantization, settings.quantize_experts
    )
    if is_dummy:
        quant_config = replace(quant_config, at_load=True, read=None)
    if settings.quantize_experts and not (quant_config.at_load and quant_config.name):
        raise ConfigError(
            "--quantize-experts needs a 16-bit base and --quantization bitsandbytes. Add that "
            "flag, or drop this one."
        )
    return quant_config


def _quantization_config(fields: Mapping[str, Any]) -> Any:
    """A model with towers may keep it with its language model's settings."""
    text = fields.get("text_config")
    if "quantization_config" not in fields and isinstance(text, Mapping):
        return text.get("quantization_config")
    return fields.get("quantization_config")


def _older_modelopt_config(path: Path, overrides: Any) -> dict[str, Any]:
    described = read_object(path).get("quantization")
    if not isinstance(described, dict) or not isinstance(overrides, dict):
        raise ConfigError(
            f'{path} must hold an object named "quantization". Mend it, or download it again.'
        )
    return override(described | {"quant_method": "modelopt"}, overrides)
