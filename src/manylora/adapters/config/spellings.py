"""Names that a trainer gives to modules, where they are not the names in today's transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from manylora.adapters.config.settings import Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import PEFT_PREFIX
from manylora.weights.sites import Base

_FORMER = (
    ("block_sparse_moe", "mlp"),  # Mixtral in transformers 4
    ("router.linear", "router"),  # Unsloth's 4-bit gpt-oss
)
_PATH_FIELDS = (
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
)
_QKV = "in_proj_qkv"
_TINKERS = re.compile(
    r"\.(experts\.w[123]|unembed_tokens|model\.model\.lm_head|in_proj_q|attn\.[qkvo]_proj)\.lora_A\.weight$"
)
_TINKERS_NAMES = (
    (".attn.", ".self_attn."),
    *(
        (f"{PEFT_PREFIX}model.{head}.", f"{PEFT_PREFIX}lm_head.")
        for head in ("unembed_tokens", "lm_head")
    ),
)


def respell(
    settings: Settings, tensors: Mapping[str, Tensor], base: Base, diagnostics: Diagnostics
) -> tuple[Settings, dict[str, Tensor]]:
    renamed = dict(tensors)
    for old, new in _FORMER:
        if any(old in key for key in renamed) and not any(old in name for name in base.sites):
            renamed = _rename(renamed, f".{old}.", f".{new}.", diagnostics)
            fields = {name: _replace(getattr(settings, name), old, new) for name in _PATH_FIELDS}
            settings = replace(settings, **fields)
    by_tinker = settings.target_modules == "all-linear" and any(map(_TINKERS.search, renamed))
    settings, renamed = _join_qkv(settings, renamed)
    if by_tinker:
        for old, new in _TINKERS_NAMES:
            renamed = _rename(renamed, old, new, diagnostics)
        # Tinker writes "all-linear" whichever of attention, experts and head it trained.
        paths = [key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in renamed]
        settings = replace(settings, target_modules=sorted(set(paths)))
    return settings, renamed


def _join_qkv(settings: Settings, tensors: dict[str, Tensor]) -> tuple[Settings, dict[str, Tensor]]:
    """Tinker trains the thirds of Qwen3.5's in_proj_qkv apart.

    Together they are one LoRA of three times the rank.
    """
    ending = "q.lora_A.weight"
    joined = dict(tensors)
    stems = [key.removesuffix(ending) for key in tensors if key.endswith(f".in_proj_{ending}")]
    if not stems or settings.rank_pattern or settings.alpha_pattern:
        return settings, tensors
    for stem in stems:
        a, b = (
            [joined.pop(f"{stem}{part}.lora_{side}.weight", torch.empty(0)) for part in "qkv"]
            for side in "AB"
        )
        regular = all(each.ndim == 2 for each in a + b) and {each.shape[1] for each in b} == {
            settings.r
        }
        if (
            not regular
            or len({each.shape for each in a}) > 1
            or f"{stem}qkv.lora_A.weight" in tensors
        ):
            # And they are refused, as tensors of modules that the base lacks.
            return settings, tensors
        joined |= {
            f"{stem}qkv.lora_A.weight": torch.cat(a),
            f"{stem}qkv.lora_B.weight": torch.block_diag(*b),
        }
    targets = settings.target_modules
    return replace(
        settings,
        target_modules=[*targets, _QKV] if isinstance(targets, list) else targets,
        rank_pattern={_QKV: 3 * settings.r},
        alpha_pattern={_QKV: settings.lora_alpha * (3**0.5 if settings.use_rslora else 3)},
    ), joined


def _rename(
    tensors: Mapping[str, Tensor], old: str, new: str, diagnostics: Diagnostics
) -> dict[str, Tensor]:
    for key in tensors:
        if old in key and key.replace(old, new) in tensors:
            diagnostics.refuse(key, "two tensors for one place. Save one adapter in each folder.")
    return {key.replace(old, new): tensor for key, tensor in tensors.items()}


def _replace(value: Any, old: str, new: str) -> Any:
    if isinstance(value, list):
        return [_replace(item, old, new) for item in value]
    if isinstance(value, dict):
        return {_replace(key, old, new): item for key, item in value.items()}
    return value.replace(old, new).replace(re.escape(old), new) if isinstance(value, str) else value
