"""What the config says of each site, by PEFT's rules of matching."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from manylora.adapters.config.patterns import Patterns, tails
from manylora.adapters.config.settings import Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import PEFT_PREFIX, Placed
from manylora.weights.sites import Base, Site
from manylora.weights.tower_names import as_clamping_module

_DEFAULT_TARGETS = ("q_proj", "v_proj", "query", "value", "c_attn")
_CLASSIFIER_NAMES = ("classifier", "score", "pre_classifier")
_TIED_NAMES = ("embed_tokens", "lm_head")


class Lora(NamedTuple):
    rank: int
    scaling: float
    patterns: int
    """How many of rank_pattern and alpha_pattern name it."""
    required: bool = True
    """False where versions of PEFT differ on whether the site is a target."""


@dataclass(frozen=True)
class SiteChoices:
    loras: Mapping[str, Lora]
    saved: Collection[str]
    """Sites that the adapter replaces whole."""
    token_ids: Mapping[str, list[int]]
    """The trainable tokens of each site that has its own."""
    mirrored: bool
    """The tied head has the embedding's LoRA, or its saved copy."""
    misfits: int
    """How badly the config fits the tensors under the names that these choices were made with."""


def vocabulary_sites(base: Base) -> tuple[Site | None, Site | None]:
    """The token embedding, and the head over the vocabulary."""
    by_kind = {site.kind: site for site in base.sites.values() if site.resizes == "vocabulary"}
    return by_kind.get("embedding"), by_kind.get("head")


def choose_sites(
    settings: Settings, placed: Placed, base: Base, diagnostics: Diagnostics
) -> SiteChoices:
    """The config names modules as the keys do, unless a tool has renamed the keys since."""
    patterns = Patterns(diagnostics)
    namings = [placed.trained_names, {name: name for name in base.sites}]
    if namings[0] == namings[1]:
        namings.pop()
    clamping = {name: as_clamping_module(path) for name, path in placed.trained_names.items()}
    if clamping != placed.trained_names:
        namings.append(clamping)
    if placed.doubled:
        namings.append({name: PEFT_PREFIX + path for name, path in placed.trained_names.items()})
    plans = [_choose(settings, placed, base, names, patterns) for names in namings]
    return min(plans, key=lambda choices: choices.misfits)


def _choose(
    settings: Settings, placed: Placed, base: Base, names: Mapping[str, str], patterns: Patterns
) -> SiteChoices:
    sites = {path: base.sites[name] for name, path in names.items()}
    saved = _saved(settings, sites, placed)
    linear = [
        path
        for path, site in sites.items()
        if site.kind in ("linear", "head") and not site.resizes and not _is_bare_in_tower(site)
    ]
    targets = module_targets(settings, sites, linear, patterns)

    mirrored = False
    embedding, head = vocabulary_sites(base)
    if settings.ensure_weight_tying and embedding and head and head.tied_to and head.name in names:
        pair = {names[embedding.name], names[head.name]}
        mirrored = _names_tied("modules_to_save", settings.modules_to_save, patterns)
        if mirrored:
            saved |= pair
        elif mirrored := _names_tied("target_modules", settings.target_modules, patterns):
            targets |= pair

    targets -= saved
    # A router is no nn.Linear in transformers 5, so PEFT reaches it through its weight.
    weights = [
        f"{path}.weight"
        for path, site in sites.items()
        if site.kind == "linear" and not site.transposed
    ]
    chosen = choose_loras(settings, targets | parameter_targets(settings, weights), patterns)
    loras = {}
    for path, site in sites.items():
        lora = chosen.get(path) or chosen.get(f"{path}.weight")
        if lora and site.kind != "norm":
            loras[site.name] = lora._replace(
                required=not (_is_all_linear(settings) and site.kind == "head")
            )

    saved_sites = {sites[path].name for path in saved}
    stored = {
        name
        for name, roles in placed.roles.items()
        if any(role.startswith("lora_") for role in roles)
    }
    whole = {name for name, roles in placed.roles.items() if "weight" in roles}
    misfits = (
        len(stored ^ loras.keys())
        + len(whole ^ saved_sites)
        - sum(lora.patterns for lora in chosen.values())
    )
    return SiteChoices(
        loras, saved_sites, _token_ids(settings, sites, embedding), mirrored, misfits
    )


def _is_bare_in_tower(site: Site) -> bool:
    """Whether it is a convolution or a bare matrix there, which "all-linear" passes over."""
    return site.stage != "text" and not site.is_linear_module


def module_targets(
    settings: Settings, paths: Collection[str], linear: Collection[str], patterns: Patterns
) -> set[str]:
    """Those of the modules that get LoRA. `linear` has the ones that "all-linear" means."""
    targets = set(linear) if _is_all_linear(settings) else _targets(settings, paths, patterns)
    return without_excluded(settings, targets, patterns)


def without_excluded(settings: Settings, paths: Collection[str], patterns: Patterns) -> set[str]:
    return set(paths) - _named("exclude_modules", settings.exclude_modules, paths, patterns)


def parameter_targets(settings: Settings, paths: Collection[str]) -> set[str]:
    return _ending_in(settings.target_parameters, paths)


def choose_loras(
    settings: Settings, targets: Collection[str], patterns: Patterns
) -> dict[str, Lora]:
    rank_keys = patterns.first_keys("rank_pattern", settings.rank_pattern, targets)
    alpha_keys = patterns.first_keys("alpha_pattern", settings.alpha_pattern, targets)
    loras = {}
    for path in targets:
        rank = settings.rank_pattern[rank_keys[path]] if path in rank_keys else settings.r
        alpha = (
            settings.alpha_pattern[alpha_keys[path]] if path in alpha_keys else settings.lora_alpha
        )
        scaling = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        loras[path] = Lora(rank, scaling, (path in rank_keys) + (path in alpha_keys))
    return loras


def _is_all_linear(settings: Settings) -> bool:
    return (
        isinstance(settings.target_modules, str) and settings.target_modules.lower() == "all-linear"
    )


def _named(
    field: str, value: str | Collection[str] | None, paths: Collection[str], patterns: Patterns
) -> set[str]:
    """A string is an expression over the whole path; a list holds dotted tails."""
    if isinstance(value, str):
        return set(patterns.search(field, value, paths))
    return _ending_in(value or (), paths)


def _ending_in(names: Collection[str], paths: Collection[str]) -> set[str]:
    """Single experts make tens of thousands of paths, so each path's last part is tried first."""
    wanted = set(names)
    if not wanted:
        return set()
    return {
        path
        for path in paths
        if path.rpartition(".")[2] in wanted or not wanted.isdisjoint(tails(path))
    }


def _targets(settings: Settings, paths: Collection[str], patterns: Patterns) -> set[str]:
    default = () if settings.target_parameters else _DEFAULT_TARGETS
    modules = default if settings.target_modules is None else settings.target_modules
    targets = _named("target_modules", modules, paths, patterns)
    layers = settings.layers_to_transform
    if isinstance(modules, str) or layers is None or layers == []:
        return targets
    lists = settings.layers_pattern or r"(?<=\.)[^.]*"
    numbers: dict[str, int] = {}
    for name in [lists] if isinstance(lists, str) else lists:
        found = patterns.search(
            "layers_pattern", name, targets, around=r"(?:^|.*?\.){}\.(?P<layer>\d+)\."
        )
        numbers = {
            path: int(match["layer"]) for path, match in found.items() if match["layer"]
        } | numbers
    kept = {layers} if isinstance(layers, int) else set(layers)
    return {path for path in targets if numbers.get(path) in kept} | targets.intersection(modules)


def _saved(settings: Settings, sites: Mapping[str, Site], placed: Placed) -> set[str]:
    if not settings.modules_to_save and settings.task_type != "SEQ_CLS":
        return set()
    stored = {path for path, site in sites.items() if "weight" in placed.roles.get(site.name, ())}
    wanted = set(settings.modules_to_save)
    # transformers' add_adapter, which sentence-transformers uses, leaves the head frozen whatever
    # the task_type.
    if settings.task_type == "SEQ_CLS" and any(
        path.startswith(_CLASSIFIER_NAMES) for path in stored
    ):
        wanted.update(_CLASSIFIER_NAMES)
    saved = {
        path
        for path in sites
        if any(wanted.intersection(tails(parent)) for parent in _lineage(path))
    }
    # Older PEFT matched any ending, so that "norm" also saved "input_layernorm".
    return saved | {
        path for path in stored if any(path[start:] in wanted for start in range(len(path)))
    }


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:stop]) for stop in range(len(parts), 0, -1)]


def _names_tied(field: str, value: str | list[str] | None, patterns: Patterns) -> bool:
    if isinstance(value, str):
        return bool(patterns.search(field, value, _TIED_NAMES))
    return any(name.rpartition(".")[2] in _TIED_NAMES for name in value or ())


def _token_ids(
    settings: Settings, sites: Mapping[str, Site], embedding: Site | None
) -> dict[str, list[int]]:
    indices = settings.trainable_token_indices
    if isinstance(indices, list):
        return {embedding.name: indices} if embedding and indices else {}
    if not indices:
        return {}
    return {
        site.name: indices[tail]
        for path, site in sites.items()
        for tail in tails(path)
        if indices.get(tail)
    }
