"""What an adapter does to a vision tower and its projector."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import Placed, SiteFinder
from manylora.weights.sites import Base, Change, Site


def without_zero_tower_lora(tensors: Mapping[str, Tensor], base: Base) -> Mapping[str, Tensor]:
    """Drop the towers' LoRA if it is all that they have, and every B is still zero.

    Training on text leaves it so. It then changes nothing, however its trainer named or wrapped it.
    """
    sites = SiteFinder(base)
    tower_keys = set(filter(sites.is_of_tower, tensors))
    for key in tower_keys:
        is_zero_b = key.endswith(".lora_B.weight") and not tensors[key].any()
        has_b = key.replace(".lora_A.weight", ".lora_B.weight") in tower_keys
        is_paired_a = key.endswith(".lora_A.weight") and has_b
        if not (is_zero_b or is_paired_a):
            return tensors
    return {key: tensor for key, tensor in tensors.items() if key not in tower_keys}


def without_untrained_tower(base: Base, placed: Placed) -> Base:
    """Leave the tower out if the adapter has no tensor for it.

    It may have been trained on the class without one, where `q_proj` meant only the decoder's.
    """
    if any(base.sites[name].stage != "text" for name in placed.roles):
        return base
    sites = {name: site for name, site in base.sites.items() if site.stage == "text"}
    return replace(base, sites=sites)


def refuse_unknown_scales(
    changes: Mapping[str, Change], base: Base, diagnostics: Diagnostics
) -> None:
    """On a rescaled base, only the language model's scales are recovered."""
    if not base.has_quantized_tower:
        return
    for name in changes:
        if base.sites[name].stage != "text":
            diagnostics.refuse(
                name,
                "the base's vision tower is quantized and may be rescaled, which cannot be undone "
                "for an adapter from the original. Serve it on the original, with --quantization "
                "if that is too large.",
            )


def vision_digest(changes: Mapping[str, Change], sites: Mapping[str, Site]) -> bytes:
    """A hash of the changes that affect an image's features, or nothing if there are none."""
    names = sorted(name for name in changes if sites[name].stage != "text")
    if not names:
        return b""
    digest = hashlib.sha256()
    for name in names:
        for field, value in vars(changes[name]).items():
            if isinstance(value, Tensor):
                digest.update(f"{name} {field} {value.dtype} {list(value.shape)}".encode())
                digest.update(value.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
