"""Whole weights and biases that an adapter brings in place of the base's."""

from dataclasses import replace

from torch import Tensor

from manylora.adapters.config.choices import SiteChoices, vocabulary_sites
from manylora.adapters.config.settings import Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import Placed, Roles, Stored
from manylora.adapters.tensors.matrices import base_weight, differing_rows, height, same, width
from manylora.weights.sites import Base, Change, Site

WRONG_BASE = "The adapter was trained on a different base model. Serve it on that one."
DAMAGED = (
    "The file is incomplete, or the config is not the one saved with it. Save the adapter again."
)


def replacements(
    settings: Settings, choices: SiteChoices, placed: Placed, base: Base, diagnostics: Diagnostics
) -> dict[str, Change]:
    weights = {}
    biases = {}
    for name, site in base.sites.items():
        roles = placed.roles.get(name, {})
        weights[name] = _live(site, "weight", roles, choices, diagnostics)
        biases[name] = _live(site, "bias", roles, choices, diagnostics)
    _tie(weights, choices, placed, base, diagnostics)

    changes = {}
    for name, site in base.sites.items():
        weight = weights[name]
        bias = biases[name]
        _check_present(site, weight, bias, settings, choices, diagnostics)
        if not (weight or bias):
            continue
        matrix = _checked_weight(site, weight, diagnostics) if weight else None
        change = Change(bias=_own_bias(site, bias, matrix, base, diagnostics))
        if weight and matrix is not None:
            change = _own_weight(site, matrix, change, base)
            if change.weight is not None and not (
                name in choices.saved or site.resizes or site.untrained
            ):
                diagnostics.refuse(
                    weight.key,
                    "a whole weight that differs from the base's, and that the config does not "
                    "explain. If it was trained, list its module in modules_to_save. If not, "
                    "this is the wrong base model.",
                )
        changes[name] = change
    return changes


def _live(
    site: Site, parameter: str, roles: Roles, choices: SiteChoices, diagnostics: Diagnostics
) -> Stored | None:
    """Of the copies that PEFT may store of one parameter, the one that it computes with."""
    plain = roles.get(parameter)
    copy = roles.get(f"modules_to_save.{parameter}")
    wrapped = roles.get(f"base_layer.{parameter}")
    if site.name in choices.saved:
        if copy and not plain:
            diagnostics.warn(
                copy.key, "repaired: read as the saved module, which a raw state dict names so."
            )
        return plain or copy
    if copy:
        diagnostics.refuse(
            copy.key, f"a saved module that modules_to_save does not name. {DAMAGED}"
        )
    if plain and wrapped and not same(plain.tensor, wrapped.tensor):
        diagnostics.refuse(
            f"{plain.key} and {wrapped.key}", f"two different tensors for one place. {DAMAGED}"
        )
    if plain and not wrapped and site.name in choices.loras:
        diagnostics.warn(
            plain.key, "repaired: read as the base layer's, which older PEFT names so."
        )
    return wrapped or plain or roles.get(f"original_module.{parameter}")


def _tie(
    weights: dict[str, Stored | None],
    choices: SiteChoices,
    placed: Placed,
    base: Base,
    diagnostics: Diagnostics,
) -> None:
    """A saved module has a private copy.

    Any other weight overwrites the matrix that both sides share.
    """
    embedding, head = vocabulary_sites(base)
    if not (embedding and head and head.tied_to):
        return
    pair = [embedding.name, head.name]
    if choices.mirrored and embedding.name in choices.saved:
        sharing = pair
        copies = [weights[name] for name in pair]
        cure = "Set ensure_weight_tying to false to serve each side its own."
    else:
        sharing = [name for name in pair if name not in choices.saved]
        copies = [
            weights[name]
            if name in sharing
            else placed.roles.get(name, {}).get("original_module.weight")
            for name in pair
        ]
        cure = (
            "It was trained untied: serve a base with tie_word_embeddings false, or list both in "
            "modules_to_save."
        )
    if sharing and (found := [copy for copy in copies if copy]):
        if len(found) == 2 and not same(found[0].tensor, found[1].tensor):
            diagnostics.refuse(
                f"{found[0].key} and {found[1].key}", f"these differ, but the two are tied. {cure}"
            )
        weights.update(dict.fromkeys(sharing, found[0]))


def _check_present(
    site: Site,
    weight: Stored | None,
    bias: Stored | None,
    settings: Settings,
    choices: SiteChoices,
    diagnostics: Diagnostics,
) -> None:
    missing = [] if weight else ["weight"]
    if site.bias and not bias:
        missing.append("bias")
    for parameter in missing:
        subject = f"{site.name}.{parameter}"
        if site.untrained:
            diagnostics.refuse(
                subject,
                "in neither the base nor the adapter, so it would stay randomly initialised. "
                'Train with task_type="SEQ_CLS" and any other new module in modules_to_save, or '
                "serve a base that has it.",
            )
        elif site.name in choices.saved:
            diagnostics.refuse(
                subject, f"missing, though modules_to_save or task_type names its module. {DAMAGED}"
            )
        elif parameter == "bias" and (
            (settings.bias == "all" and site.kind != "head")
            or (settings.bias != "none" and site.name in choices.loras)
        ):
            diagnostics.refuse(
                subject,
                f'missing, though bias = "{settings.bias}" trained it. Save again with a current '
                'PEFT, or set bias to "none" to serve the adapter without it.',
            )


def _checked_weight(site: Site, stored: Stored, diagnostics: Diagnostics) -> Tensor | None:
    """The weight laid out as in a Change, if it has the site's shape."""
    tensor = stored.tensor
    shape = [site.outputs] if site.kind == "norm" else [height(site), width(site)]
    if site.resizes and tensor.ndim == 2:
        shape[0] = len(tensor)
    if site.transposed:
        shape.reverse()
    if list(tensor.shape) != shape:
        diagnostics.refuse(f"{stored} for {shape}", f"the wrong shape for this base. {WRONG_BASE}")
        return None
    return tensor.T if site.transposed else tensor


def _own_bias(
    site: Site, stored: Stored | None, weight: Tensor | None, base: Base, diagnostics: Diagnostics
) -> Tensor | None:
    outputs = len(weight) if weight is not None and site.kind == "head" else site.outputs
    if stored is None:
        if site.bias and outputs != site.outputs and not site.untrained:
            diagnostics.refuse(
                f"{site.name}.bias", f"missing, though the weight has another size. {DAMAGED}"
            )
    elif not site.bias:
        diagnostics.refuse(stored.key, f"that module of the base has no bias. {WRONG_BASE}")
    elif stored.tensor.shape != (outputs,):
        diagnostics.refuse(
            f"{stored} for {[outputs]}", f"the wrong shape for this base. {WRONG_BASE}"
        )
    elif site.untrained or not same(stored.tensor, base.read(f"{site.name}.bias")):
        return stored.tensor
    return None


def _own_weight(site: Site, weight: Tensor, change: Change, base: Base) -> Change:
    """Keep only what differs from the base: PEFT stores whole matrices of which it trained little
    or nothing.
    """
    if not site.untrained:
        ids = differing_rows(weight, base_weight(base, site))
        if not len(ids) and len(weight) == height(site):
            return change
        if site.has_token_rows and 2 * len(ids) <= len(weight):
            change = replace(change, size=None if len(weight) == height(site) else len(weight))
            return replace(change, row_ids=ids, rows=weight[ids]) if len(ids) else change
    return replace(change, weight=weight)
