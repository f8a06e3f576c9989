"""The low-rank factors, with their scaling, their bias and DoRA's magnitudes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from manylora.adapters.config.choices import Lora, SiteChoices, vocabulary_sites
from manylora.adapters.config.settings import Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import Placed, Roles, Stored
from manylora.adapters.tensors.files import is_finite
from manylora.adapters.tensors.matrices import changed_height, dora_norms, same
from manylora.adapters.tensors.replacements import DAMAGED, WRONG_BASE
from manylora.weights.sites import Base, Change, Site

_PAIR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_PAIR = ("lora_embedding_A", "lora_embedding_B")
_BIAS = "lora_B.bias"
_MAGNITUDE = "lora_magnitude_vector"
NOT_TARGETED = (
    "the config does not target this module (see target_modules, exclude_modules, "
    "layers_to_transform and modules_to_save), so PEFT would drop it. Use the config saved with "
    "it."
)
_UNDECLARED_DORA = (
    "a DoRA magnitude, but use_dora is not set, as in torchtune's export, which leaves the field "
    'out. If it was trained with DoRA, add "use_dora": true to adapter_config.json.'
)
_LOST_TIE = (
    "ensure_weight_tying took the head out of target_modules, and with this embedding's name "
    'PEFT would not tie it again. Add "lm_head" to target_modules.'
)


def add_factors(
    changes: dict[str, Change],
    settings: Settings,
    choices: SiteChoices,
    placed: Placed,
    base: Base,
    diagnostics: Diagnostics,
) -> None:
    stored = {
        name: {role: tensor for role, tensor in roles.items() if role.startswith("lora_")}
        for name, roles in placed.roles.items()
    }
    if choices.mirrored:
        _mirror(stored, base, diagnostics)
    magnitudes = {}
    for name, site in base.sites.items():
        roles = stored.get(name, {})
        lora = choices.loras.get(name)
        change = changes.get(name, Change())
        if lora is None:
            for key, _ in roles.values():
                diagnostics.refuse(
                    key,
                    _LOST_TIE if site.tied_to and settings.ensure_weight_tying else NOT_TARGETED,
                )
        elif roles:
            _check(site, roles, _shapes(site, change, lora, settings), diagnostics)
            if not diagnostics.refused:
                changes[name] = _with_factors(site, change, roles, lora, base, diagnostics)
            if _MAGNITUDE in roles:
                magnitudes[name] = roles[_MAGNITUDE]
        elif lora.required:
            diagnostics.refuse(
                name,
                "in target_modules, but the file has no tensors for it. The adapter was trained "
                "on a different base model, or the file is incomplete. If it was left out on "
                "purpose, list it in exclude_modules.",
            )
    if magnitudes and not diagnostics.refused:
        _add_scales(changes, magnitudes, base, diagnostics)


def _mirror(stored: dict[str, dict[str, Stored]], base: Base, diagnostics: Diagnostics) -> None:
    """The head's factors are the embedding's, swapped and transposed."""
    embedding, head = vocabulary_sites(base)
    assert embedding and head
    for role, source_role in zip(_PAIR, reversed(_EMBEDDING_PAIR), strict=True):
        source = stored.get(embedding.name, {}).get(source_role)
        if source and source.tensor.ndim == 2:
            own = stored.setdefault(head.name, {}).setdefault(
                role, Stored(source.key, source.tensor.T)
            )
            if not same(own.tensor, source.tensor.T):
                diagnostics.refuse(
                    f"{own.key} and {source.key}",
                    "these differ, but ensure_weight_tying makes them one: the tie broke in "
                    "training. Set it to false, and list both modules in target_modules.",
                )


def _shapes(
    site: Site, change: Change, lora: Lora, settings: Settings
) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that the config calls for."""
    if site.kind == "embedding":
        (a, b), inputs, outputs = _EMBEDDING_PAIR, changed_height(site, change), site.outputs
    else:
        (a, b), inputs, outputs = _PAIR, site.inputs, changed_height(site, change)
    shapes: dict[str, tuple[int, ...]] = {a: (lora.rank, inputs), b: (outputs, lora.rank)}
    if settings.lora_bias and site.kind != "embedding":
        shapes[_BIAS] = (outputs,)
    if settings.use_dora:
        shapes[_MAGNITUDE] = (outputs,)
    return shapes


def _check(
    site: Site, roles: Roles, shapes: dict[str, tuple[int, ...]], diagnostics: Diagnostics
) -> None:
    fields = {_BIAS: "lora_bias", _MAGNITUDE: "use_dora"}
    for role in sorted(shapes.keys() - roles.keys()):
        reason = f"{fields[role]} is set" if role in fields else "the rest of its LoRA is there"
        diagnostics.refuse(f"{site.name}.{role}", f"missing, though {reason}. {DAMAGED}")
    for role, stored in roles.items():
        shape = tuple(stored.tensor.shape)
        if role == _MAGNITUDE and role not in shapes:
            diagnostics.refuse(stored.key, _UNDECLARED_DORA)
        elif role not in shapes:
            reason = (
                f"{fields[role]} is not set"
                if role in fields
                else "this kind of module has no such tensor"
            )
            diagnostics.refuse(stored.key, f"the config does not explain it: {reason}. {DAMAGED}")
        elif shape != shapes[role]:
            diagnostics.refuse(
                f"{stored} for {list(shapes[role])}",
                _why_misshapen(site, role, shape, shapes[role]),
            )


def _why_misshapen(site: Site, role: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if len(shape) != len(wanted):
        return (
            "the wrong number of dimensions, as in a flattened FSDP shard. Gather the weights "
            "and save again."
        )
    if len(shape) == 2:
        outer = 1 if "_A" in role else 0
        if shape[outer] == wanted[outer]:
            return (
                "its rank disagrees with r or rank_pattern, so its scale is unknown. Use the "
                "config saved with it."
            )
        if shape == wanted[::-1]:
            return "transposed, which PEFT never stores. Convert the adapter again."
        if site.has_token_rows and outer == (site.kind == "embedding"):
            return (
                "made for another size of vocabulary, whose embeddings are not in the file. If "
                "the base model is right, save again with save_pretrained(..., "
                "save_embedding_layers=True)."
            )
    return f"the wrong shape for this base. {WRONG_BASE}"


def _with_factors(
    site: Site, change: Change, roles: Roles, lora: Lora, base: Base, diagnostics: Diagnostics
) -> Change:
    a, b = (roles[role] for role in (_EMBEDDING_PAIR if site.kind == "embedding" else _PAIR))
    if not lora.scaling and b.tensor.any():
        diagnostics.refuse(
            site.name,
            "alpha_pattern gives it 0, which erases a trained update. Give the alpha of training.",
        )
    change = replace(change, a=a.tensor, b=times(b.tensor, lora.scaling))
    if _BIAS in roles:
        bias = roles[_BIAS].tensor.float() * lora.scaling
        if site.bias:
            bias += base.read(f"{site.name}.bias") if change.bias is None else change.bias
        change = replace(change, bias=bias)
    return change


def _add_scales(
    changes: dict[str, Change], magnitudes: dict[str, Stored], base: Base, diagnostics: Diagnostics
) -> None:
    norms = dora_norms(base, {name: changes[name] for name in magnitudes})
    for name, magnitude in magnitudes.items():
        scale = magnitude.tensor.float() / norms[name]
        if not is_finite(scale):
            diagnostics.refuse(
                magnitude.key, "DoRA divides by a norm that is zero here. Train without use_dora."
            )
        changes[name] = replace(changes[name], scale=scale)


def times(tensor: Tensor, factor: float) -> Tensor:
    """In the stored dtype where that rounds nothing."""
    if factor == 1:
        return tensor
    if tensor.dtype == torch.float32 or (
        tensor.dtype == torch.bfloat16 and math.frexp(factor)[0] == 0.5
    ):
        return tensor * factor
    return tensor.float().mul_(factor)
