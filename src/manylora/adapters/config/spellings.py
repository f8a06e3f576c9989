"""Names that a trainer gives to modules, where they are not the names in today's transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from manylora.adapters.config.settings import Settings
from manylora.adapters.config.split_products import join_parts
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import PEFT_PREFIX
from manylora.weights.sites import Base

_FORMER = (
    ("block_sparse_moe", "mlp"),  # Mixtral in transformers 4
    ("router.linear", "router"),  # Unsloth's 4-bit gpt-oss
    ("router.layer", "router"),  # Granite in transformers 4
)
_PATH_FIELDS = (
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
)
_TINKERS = re.compile(
    r"\.(experts\.w[123]|unembed_tokens|model\.model\.lm_head|in_proj_q|x_proj|attn\.[qkvo]_proj)"
    r"\.lora_A\.weight$"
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
            targets = fields["target_modules"]
            if isinstance(targets, list) and old.rpartition(".")[2] in targets:
                fields["target_modules"] = [*targets, new]  # PEFT may keep only a path's last name
            settings = replace(settings, **fields)
    by_tinker = settings.target_modules == "all-linear" and any(map(_TINKERS.search, renamed))
    settings, renamed = join_parts(settings, renamed, base)
    if by_tinker:
        for old, new in _TINKERS_NAMES:
            renamed = _rename(renamed, old, new, diagnostics)
        # Tinker writes "all-linear" whichever of attention, experts and head it trained.
        paths = [key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in renamed]
        settings = replace(settings, target_modules=sorted(set(paths)))
    return settings, renamed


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
