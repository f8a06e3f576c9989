"""Names that a trainer gives to modules, where they are not the names in today's transformers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from manylora.adapters.findings import Findings
from manylora.adapters.keys import PEFT_PREFIX
from manylora.adapters.settings import Settings

_FORMER = (
    ("block_sparse_moe", "mlp"),  # Mixtral in transformers 4
    ("router.linear", "router"),  # Unsloth's 4-bit gpt-oss
)
_PATH_FIELDS = "target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern"
_TINKERS = re.compile(r"\.(experts\.w[123]|unembed_tokens|attn\.[qkvo]_proj)\.lora_A\.weight$")
_TINKERS_NAMES = ((".attn.", ".self_attn."), (f"{PEFT_PREFIX}model.unembed_tokens.", f"{PEFT_PREFIX}lm_head."))


def respell(
    settings: Settings, tensors: Mapping[str, Tensor], findings: Findings
) -> tuple[Settings, dict[str, Tensor]]:
    renamed = dict(tensors)
    for old, new in _FORMER:
        if any(f".{old}." in key for key in renamed):
            renamed = _rename(renamed, f".{old}.", f".{new}.", findings)
            fields = {name: _replace(getattr(settings, name), old, new) for name in _PATH_FIELDS}
            settings = replace(settings, **fields)
    if settings.target_modules == "all-linear" and any(map(_TINKERS.search, renamed)):
        for old, new in _TINKERS_NAMES:
            renamed = _rename(renamed, old, new, findings)
        # Tinker writes "all-linear" whichever of attention, experts and head it trained.
        paths = [key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in renamed]
        settings = replace(settings, target_modules=sorted(set(paths)))
    return settings, renamed


def _rename(tensors: Mapping[str, Tensor], old: str, new: str, findings: Findings) -> dict[str, Tensor]:
    for key in tensors:
        if old in key and key.replace(old, new) in tensors:
            findings.refuse(key, "two tensors for one place. Save one adapter in each folder.")
    return {key.replace(old, new): tensor for key, tensor in tensors.items()}


def _replace(value: Any, old: str, new: str) -> Any:
    if isinstance(value, list):
        return [_replace(item, old, new) for item in value]
    if isinstance(value, dict):
        return {_replace(key, old, new): item for key, item in value.items()}
    return value.replace(old, new).replace(re.escape(old), new) if isinstance(value, str) else value
