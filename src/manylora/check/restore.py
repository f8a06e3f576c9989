"""The adapter's folder as PEFT would have saved it from the reference model, for keys that the
loader repairs.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from manylora.adapters.config.patterns import Patterns
from manylora.adapters.config.settings import APPLIED, CONFIG_FILE, read_settings
from manylora.adapters.config.spellings import respell
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.experts.forms import name_matrices, take_experts, without_experts
from manylora.adapters.keys import PEFT_PREFIX, Placed, Roles, place, without_wrappers
from manylora.adapters.tensors.files import find_file, read_tensors
from manylora.check.case import Case
from manylora.check.experts import add_parameters, in_peft_form

_BY_PATH = "modules_to_save", "rank_pattern", "alpha_pattern"
_REWRITTEN = (
    "The factors are not stored as today's PEFT stores them, so PEFT was given manylora's "
    "reading of them, in PEFT's own layout. The comparison checks the arithmetic, not that "
    "reading."
)


def stored_tensors(case: Case, stem: str) -> dict[str, Tensor]:
    name = find_file(case.files, stem)
    return (read_tensors(name, case.files[name], Diagnostics(case.ref.name)) or {}) if name else {}


def write_folders(case: Case, root: Path, notes: list[str]) -> tuple[Path, Path | None]:
    """The folder for PEFT to read, and one with the stored keys if those had to be changed."""
    stored = stored_tensors(case, "adapter_model")
    diagnostics = Diagnostics(case.ref.name)
    settings = read_settings(case.files, diagnostics)
    assert settings
    settings, spelled = respell(settings, stored, case.base, diagnostics)
    dense, layers = take_experts(spelled, case.base, diagnostics)
    placed = place(dense, without_experts(case.base), diagnostics)
    # Only the fields that affect inference: megatron_core, for one, names a module that PEFT would
    # import.
    config = {
        name: value
        for name, value in json.loads(case.files[CONFIG_FILE]).items()
        if name in APPLIED
    }
    config = {
        name: without_wrappers(name, value, diagnostics)
        for name, value in config.items()
        if value is not None
    }
    config["peft_type"] = "LORA"
    has_head = any(
        case.base.sites[name].resizes == "labels" and "weight" in roles
        for name, roles in placed.roles.items()
    )
    is_classifier = has_head and config.get("task_type") == "SEQ_CLS"
    # PEFT activates an aLoRA only under its task type.
    if not is_classifier and not case.weights.invocation:
        config["task_type"] = None
    as_stored = _write(root / "stored", config, stored)

    paths = {name: name.removeprefix(f"{case.base.backbone}.") for name in case.base.sites}
    if case.base.task != "embed":
        paths = {name: name for name in paths}
    moved = placed.doubled or any(
        placed.trained_names.get(name) != paths[name] for name in placed.roles
    )
    foreign = spelled.keys() != stored.keys() or not in_peft_form(case, layers, settings)
    foreign |= name_matrices(layers, settings, Patterns(diagnostics)) != settings
    if foreign:
        notes.append(_REWRITTEN)
    moved |= foreign or any(
        paths[layer.sites["down_proj"].name] != f"{layer.path}.down_proj"
        for layer in layers
        if layer.pairs
    )
    if not moved and not any(
        ": repaired" in line and line.startswith(tuple(stored)) for line in case.weights.warnings
    ):
        return as_stored, None
    tensors = {
        f"{PEFT_PREFIX}{paths[name]}.{ending}": tensor
        for name, roles in placed.roles.items()
        for ending, tensor in _endings(roles).items()
    }
    if moved or any(layer.pairs for layer in layers):
        config = _retargeted(
            config | {name: getattr(settings, name) for name in _BY_PATH}, placed, paths
        )
        add_parameters(config, tensors, case, layers, paths)
    return _write(root / "restored", config, tensors), as_stored


def _endings(roles: Roles) -> dict[str, Tensor]:
    tensors = {}
    for role, (key, tensor) in roles.items():
        wrapper, _, parameter = role.rpartition(".")
        if wrapper == "modules_to_save":
            role = role if parameter in roles else parameter
        elif wrapper == "base_layer" and ".token_adapter." in key:
            role = f"token_adapter.{role}"
        elif role in ("weight", "bias") and _has_lora(roles):
            role = f"base_layer.{role}"
        tensors[role] = tensor
    return tensors


def _has_lora(roles: Roles) -> bool:
    return any(role.startswith("lora_") for role in roles)


def _retargeted(config: dict[str, Any], placed: Placed, paths: Mapping[str, str]) -> dict[str, Any]:
    """The config, with the trained class's whole paths changed to those of the reference."""
    renamed = {trained: paths[name] for name, trained in placed.trained_names.items()}
    if placed.doubled:
        renamed |= {PEFT_PREFIX + trained: path for trained, path in renamed.items()}
    config = config | dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"])
    config["target_modules"] = [
        paths[name] for name, roles in placed.roles.items() if _has_lora(roles)
    ]
    config["modules_to_save"] = [
        renamed.get(name, name) for name in config.get("modules_to_save", ())
    ] or None
    for field in "rank_pattern", "alpha_pattern":
        config[field] = {
            renamed.get(key.strip("^$"), key): value for key, value in config.get(field, {}).items()
        }
    return config


def _write(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Path:
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    save_file(
        {key: tensor.contiguous().clone() for key, tensor in tensors.items()},
        folder / "adapter_model.safetensors",
    )
    return folder
