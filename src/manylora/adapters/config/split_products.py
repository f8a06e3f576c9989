"""Products that Tinker trains in parts. Together, n parts are one LoRA of n times the rank."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.adapters.config.settings import Settings
from manylora.adapters.keys import SiteFinder
from manylora.weights.sites import Base

_PARTS = MappingProxyType(
    {
        "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),  # Qwen3.5's delta layer
        "in_proj": ("gate_proj", "x_proj"),  # Mamba-2, whose B, C and time steps are not trained
    }
)
"""The parts of each product, in the order of its outputs."""


def join_parts(
    settings: Settings, tensors: Mapping[str, Tensor], base: Base
) -> tuple[Settings, dict[str, Tensor]]:
    """Parts that do not fit stay apart, and are then refused as modules that the base lacks."""
    if settings.rank_pattern or settings.alpha_pattern:
        return settings, dict(tensors)
    for whole, parts in _PARTS.items():
        joined = _join_all(tensors, whole, settings.r, base)
        if joined is None:
            continue
        targets = settings.target_modules
        factor = len(parts) ** 0.5 if settings.use_rslora else len(parts)
        settings = replace(
            settings,
            target_modules=[*targets, whole] if isinstance(targets, list) else targets,
            rank_pattern={whole: len(parts) * settings.r},
            alpha_pattern={whole: settings.lora_alpha * factor},
        )
        return settings, joined
    return settings, dict(tensors)


def _join_all(
    tensors: Mapping[str, Tensor], whole: str, rank: int, base: Base
) -> dict[str, Tensor] | None:
    parts = _PARTS[whole]
    ending = f".{parts[-1]}.lora_A.weight"
    parents = [key.removesuffix(ending) for key in tensors if key.endswith(ending)]
    joined = dict(tensors)
    for parent in parents:
        a = [joined.pop(f"{parent}.{part}.lora_A.weight", torch.empty(0)) for part in parts]
        b = [joined.pop(f"{parent}.{part}.lora_B.weight", torch.empty(0)) for part in parts]
        if any(each.ndim != 2 for each in a + b) or f"{parent}.{whole}.lora_A.weight" in tensors:
            return None
        if any(each.shape[1] != rank for each in b) or len({each.shape for each in a}) > 1:
            return None
        untrained = _count_untrained(parent, b, base) if whole == "in_proj" else 0
        if untrained is None:
            return None
        joined[f"{parent}.{whole}.lora_A.weight"] = torch.cat(a)
        joined[f"{parent}.{whole}.lora_B.weight"] = F.pad(
            torch.block_diag(*b), (0, 0, 0, untrained)
        )
    return joined if parents else None


def _count_untrained(parent: str, b: list[Tensor], base: Base) -> int | None:
    """Return the outputs of Mamba's in_proj after its gate and x, if `b` is as wide as those."""
    sites = SiteFinder(base)
    in_proj = sites.find(f"{parent}.in_proj")
    out_proj = sites.find(f"{parent}.out_proj")
    if not in_proj or not out_proj or any(len(each) != base.sites[out_proj].inputs for each in b):
        return None
    return base.sites[in_proj].outputs - sum(map(len, b))
