"""From config.json and its overrides to a transformers config, and the length that it allows."""

import difflib
import json
import logging
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.loading.light_import import import_config_validators
from manylora.models.model import Model

logger = logging.getLogger(__name__)

_WITHOUT_DEFAULT = (
    "is_causal",
    "is_matryoshka",
    "matryoshka_dimensions",
    "num_labels",
    "quantization_config",
    "rope_scaling",
    "rope_theta",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
    "torch_dtype",
)
"""Fields that overrides may set although no config class lists them."""
_WITHOUT_EFFECT = re.compile(
    r"^_|^auto_map$|^quantization|^classifier_from_token$|^method$|_reranker$|_token_ids?$|_version$|dropout|_pdrop$"
    r"|^initializer_|^gradient_checkpointing$|^tokenizer_class$|^unsloth_|^use_cache$"
)
"""Fields that no forward pass reads."""
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)


def read_object(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes(), object_hook=_with_infinities)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} cannot be read as JSON ({error}). Mend it, or download it again."
        ) from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} must hold a JSON object. Mend it, or download it again.")
    return fields


def _with_infinities(fields: dict[str, Any]) -> Any:
    """transformers writes them as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def read_fields(folder: Path) -> dict[str, Any]:
    if (folder / "config.json").exists():
        return read_object(folder / "config.json")
    if (folder / "adapter_config.json").exists():
        raise ConfigError(
            f"{folder} is an adapter. Serve its base model, and pass --lora-modules NAME={folder}."
        )
    raise ConfigError(
        f"{folder} has no config.json. Name a folder that transformers' save_pretrained wrote."
    )


def override(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge, but for the label names, and the older names of fields reach the newer."""
    merged = deepcopy(dict(fields))
    for name, value in deepcopy(dict(overrides)).items():
        rope = merged.get("rope_parameters")
        if (
            name in ("rope_scaling", "rope_theta")
            and isinstance(rope, dict)
            and "rope_theta" in rope
        ):
            scaling = (
                {"rope_theta": rope["rope_theta"]} | (value or {})
                if name == "rope_scaling"
                else None
            )
            merged["rope_parameters"] = scaling or rope | {name: value}
        elif name in ("id2label", "num_labels"):
            stale = {"id2label", "label2id", "num_labels"} - overrides.keys()
            merged = {key: kept for key, kept in merged.items() if key not in stale} | {name: value}
        elif (
            isinstance(value, Mapping) and isinstance(merged.get(name), dict) and name != "label2id"
        ):
            merged[name] = override(merged[name], value)
        else:
            merged[name] = value
    return merged


def check_fields(fields: Mapping[str, Any], folder: Path) -> None:
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f'architectures is {names!r} for {folder}; use a list, such as ["LlamaForCausalLM"].'
        )
    if not isinstance(fields.get("model_type", ""), str) or not (names or fields.get("model_type")):
        raise ConfigError(
            f"{folder / 'config.json'} must name its model_type or its architectures."
        )


def make_config(fields: Mapping[str, Any], family: type[Model], settings: EngineConfig) -> Any:
    try:
        config = _config_class(fields, family, settings).from_dict(deepcopy(dict(fields)))
        text = config.get_text_config()
    except ConfigError:
        raise
    except Exception as error:  # transformers' validation raises many kinds
        raise ConfigError(
            f"The config of {settings.model} is not valid: {' '.join(str(error).split())} "
            "Mend config.json or --hf-overrides."
        ) from error
    for name in _SIZES:
        if (
            not isinstance(size := vars(text).get(text.attribute_map.get(name, name), 1), int)
            or size < 1
        ):
            raise ConfigError(
                f"{name} is {size!r} in the config of {settings.model}; it must be 1 or more."
            )
    return config


def _config_class(fields: Mapping[str, Any], family: type[Model], settings: EngineConfig) -> Any:
    from transformers import CONFIG_MAPPING, PreTrainedConfig, __version__

    import_config_validators()
    if fields.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[fields["model_type"]]
    if settings.trust_remote_code and (
        reference := (fields.get("auto_map") or {}).get("AutoConfig")
    ):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(reference, settings.model)
    if not family.model_type:
        return PreTrainedConfig
    if family.model_type not in CONFIG_MAPPING:
        raise ConfigError(
            f"transformers {__version__} is too old to read the config of a {family.model_type} "
            "model. Run: pip install --upgrade transformers"
        )
    return CONFIG_MAPPING[family.model_type]


def check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], config: Any) -> None:
    """Refuse an override that nothing would read."""
    if not overrides.keys() - stored.keys():
        return
    known = {*stored, *type(config)().to_dict(), *config.attribute_map, *_WITHOUT_DEFAULT}
    for name in overrides.keys() - known:
        near = difflib.get_close_matches(name, known, n=1)
        raise ConfigError(
            f"--hf-overrides sets {name}, which is not a field of a {config.model_type} config. "
            + (f"Did you mean {near[0]}?" if near else "Remove it.")
        )


def check_borrowed(
    stored: Mapping[str, Any], fields: Mapping[str, Any], family: type[Model]
) -> None:
    """Refuse to serve one model type by another's family, if it has settings that the family would
    pass over.
    """
    from transformers import CONFIG_MAPPING

    own_type = str(stored.get("model_type"))
    overridden = any(
        stored.get(name) != fields.get(name) for name in ("architectures", "model_type")
    )
    # Its publisher says that it is of this family.
    if not overridden and own_type not in CONFIG_MAPPING:
        return
    defaults = CONFIG_MAPPING[own_type]().to_dict() if own_type in CONFIG_MAPPING else {}
    theirs = CONFIG_MAPPING[str(family.model_type)]()
    known = {*theirs.to_dict(), *theirs.attribute_map, *_WITHOUT_DEFAULT}
    settings = defaults | dict(fields)
    text = settings.get("text_config")
    if isinstance(text, dict):
        settings = text
    ignored = [
        name
        for name, value in settings.items()
        if name not in known
        and value is not None
        and value is not False
        and not _WITHOUT_EFFECT.search(name)
    ]
    if ignored:
        raise ConfigError(
            f"A {own_type} model would be served as {family.model_type}, which ignores "
            f"{', '.join(sorted(ignored))}. Leave `architectures` as it was published; if those "
            "settings change nothing, override each with null."
        )


def choose_length(model: Model, wanted: int | None) -> int:
    """The most tokens in a sequence: by default what the model was trained for, at most what it can
    address.
    """
    rope = getattr(model.config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    default = model.max_positions
    original = rope.get("original_max_position_embeddings") or default
    limit = default
    if kind in ("linear", "dynamic", "yarn"):
        limit = max(limit, int(original * (rope.get("factor") or 1)))
    if kind == "longrope":
        default = min(default, original)
    if wanted and wanted > limit:
        raise ConfigError(
            f"max_model_len is {wanted}, but the model has {limit} positions. Use {limit} or less."
        )
    if wanted and wanted > default and kind in ("longrope", "dynamic"):
        logger.warning(
            "With max_model_len above %d, every sequence gets the %s frequencies of %d tokens, "
            "while transformers chooses them by each sequence's length. Results for shorter "
            "sequences differ from transformers'.",
            *(default, kind, wanted),
        )
    return wanted or default


def end_tokens(folder: Path, *configs: Any) -> tuple[int, ...]:
    found = [getattr(config, "eos_token_id", None) for config in configs]
    path = folder / "generation_config.json"
    if path.exists():
        found.append(read_object(path).get("eos_token_id"))
    tokens = [
        token
        for ids in found
        if ids is not None
        for token in (ids if isinstance(ids, list) else [ids])
    ]
    if not all(isinstance(token, int) for token in tokens):
        raise ConfigError(
            f"eos_token_id in {folder} must be a token id or a list of them, not {tokens}."
        )
    return tuple(sorted(set(tokens)))
