"""LoRA on routed experts. Trainers store it in three forms, and each is read into one: see
`Change.slices`.

Packed: PEFT's target_parameters, with all experts in one pair of matrices. See `packed`. Single: an
ordinary pair for each expert, from transformers 4 and from Unsloth's 4-bit gpt-oss. Stacked:
Tinker's tensors with a leading dimension for the expert, which is 1 for a factor that they all
share.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.config.choices import (
    Lora,
    choose_loras,
    module_targets,
    parameter_targets,
    without_excluded,
)
from manylora.adapters.config.patterns import Patterns
from manylora.adapters.config.settings import MERGE, Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.experts import packed
from manylora.adapters.keys import PEFT_PREFIX, WRAPPER, SiteFinder, Stored
from manylora.adapters.tensors.factors import NOT_TARGETED, times
from manylora.adapters.tensors.replacements import DAMAGED, WRONG_BASE
from manylora.weights.sites import EXPERT_PARTS, Base, Change, Pieces, Site

_GATE, _UP, _DOWN = EXPERT_PARTS
_GATE_UP = "gate_up_proj"
_PARTS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("gate_proj", "w1"), (_GATE,)),
        **dict.fromkeys(("up_proj", "w3"), (_UP,)),
        **dict.fromkeys(("down_proj", "down_projs", "w2"), (_DOWN,)),
        **dict.fromkeys(("gate_up_proj", "gate_up_projs"), (_GATE, _UP)),
    }
)
"""The sites that a module or parameter of each name stands for."""
_UNGATED_PARTS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {"up_proj": (_UP,), "w1": (_UP,), "down_proj": (_DOWN,), "w2": (_DOWN,)}
)
_NAME = "|".join(_PARTS)
_FACTOR = re.compile(
    rf"(?P<module>(?:\.base_layer)*|\.\d+\.(?:{_NAME})|\.(?:{_NAME})(?:\.\d+)?)"
    r"\.lora_(?P<side>[AB])(?:\.[^.]+)?\.weight"
)
_NUMBER_IN_PATH = re.compile(r"\.\d+")
_MISSING = "the config targets it, but the file has no tensors for it."
_NO_GATE = f"this base's experts have no gate, only up_proj and down_proj. {WRONG_BASE}"

Pair = dict[str, Stored]
"""By "A" and "B"."""
Reading = tuple[str, Callable[[], Change]]
"""A module's or parameter's name, and what builds its change once everything has been checked."""


@dataclass
class StoredExperts:
    """What the file has for one layer of experts."""

    path: str
    """As the keys spell it, and so the config."""
    sites: Mapping[str, Site]
    pairs: defaultdict[str, Pair] = field(default_factory=lambda: defaultdict(dict))
    """By what lies between the path and the factor in their keys."""

    @property
    def count(self) -> int:
        return self.sites[_DOWN].experts

    @property
    def is_gated(self) -> bool:
        return _GATE in self.sites

    @property
    def parts(self) -> Mapping[str, tuple[str, ...]]:
        """The sites that a module or parameter of each name stands for."""
        return _PARTS if self.is_gated else _UNGATED_PARTS

    @property
    def parameters(self) -> tuple[str, str]:
        """The names of transformers' stacks, in their order."""
        return (_GATE_UP if self.is_gated else _UP), _DOWN

    def shape(self, name: str) -> tuple[int, int]:
        """The outputs and inputs of one expert's module of that name."""
        sites = [self.sites[part] for part in self.parts[name]]
        return sum(site.outputs for site in sites), sites[0].inputs

    def packed_parameters(self, settings: Settings) -> dict[str, Pair]:
        """The packed pairs, by the parameter that their shapes fit."""
        pairs = {
            module: pair
            for module, pair in self.pairs.items()
            if not module.replace(".base_layer", "") and len(pair) == 2
        }
        down = self.sites[_DOWN]
        swapped = None
        if not self.is_gated:
            # Up's shape is down's transpose, so shapes tell them apart only if the sides are known.
            swapped = packed.swapped_by_version(settings, down.transposed)
            if "" in pairs and (swapped is None or down.inputs == down.outputs):
                return {_UP: pairs.get(".base_layer", pairs[""]), _DOWN: pairs[""]}
        return {
            name: pair
            for pair in pairs.values()
            for name in self.parameters
            if packed.has_sides(pair["A"].tensor, pair["B"].tensor, self.shape(name), swapped)
        }


def without_experts(base: Base) -> Base:
    return replace(
        base, sites={name: site for name, site in base.sites.items() if not site.experts}
    )


def take_experts(
    tensors: Mapping[str, Tensor], base: Base, diagnostics: Diagnostics
) -> tuple[dict[str, Tensor], list[StoredExperts]]:
    """The other tensors, and every layer of experts with those that belong to it."""
    names = [
        name for name, site in base.sites.items() if site.experts and name.endswith(f".{_DOWN}")
    ]
    if not names:
        return dict(tensors), []
    finder = SiteFinder(base)
    rest = {}
    layers = {name: _empty_layer(name, base) for name in names}
    owners: dict[str, StoredExperts | None] = {}
    for key, tensor in tensors.items():
        parent, found, ending = key.partition(".experts.")
        if found and parent not in owners:
            path = WRAPPER.sub("", f"{parent}.experts").removeprefix(PEFT_PREFIX)
            owners[parent] = layer = layers.get(finder.find(f"{path}.{_DOWN}") or "")
            if layer:
                layer.path = path.replace(PEFT_PREFIX, "")
        if not found or (layer := owners[parent]) is None:
            rest[key] = tensor
        elif not (match := _FACTOR.fullmatch("." + WRAPPER.sub("", ending))):
            diagnostics.refuse(
                key, f"experts take plain LoRA only, with no DoRA, bias or whole weight. {MERGE}"
            )
        elif not layer.is_gated and _name_of(match["module"]) not in ("", *layer.parts):
            if tensor.numel():  # Tinker writes an empty w3
                diagnostics.refuse(key, _NO_GATE)
        elif not tensor.is_floating_point():
            diagnostics.refuse(
                f"{key} ({tensor.dtype})", "not floating point. Save the adapter unquantized."
            )
        elif (
            other := layer.pairs[match["module"]].setdefault(match["side"], Stored(key, tensor))
        ).key != key:
            diagnostics.refuse(
                f"{other.key} and {key}",
                "two tensors for one place. Save one adapter in each folder.",
            )
    return rest, list(layers.values())


def _empty_layer(name: str, base: Base) -> StoredExperts:
    path = name.rpartition(".")[0]
    sites = {part: base.sites.get(f"{path}.{part}") for part in EXPERT_PARTS}
    return StoredExperts(path, {part: site for part, site in sites.items() if site})


def _name_of(module: str) -> str:
    """The matrix's name in a module such as ".3.w1". That of a packed pair is empty."""
    return _NUMBER_IN_PATH.sub("", module).replace(".base_layer", "").removeprefix(".")


def read_experts(
    layers: Sequence[StoredExperts], settings: Settings, diagnostics: Diagnostics, threads: int = 1
) -> dict[str, Change]:
    """The changes at the experts' sites, or none if the adapter is refused."""
    patterns = Patterns(diagnostics)
    changes = dict[str, Change]()
    settings = name_matrices(layers, settings, patterns)
    modules = _module_loras(layers, settings, patterns)
    parameters = [f"{layer.path}.{name}" for layer in layers for name in layer.parameters]
    loras = choose_loras(settings, parameter_targets(settings, parameters), patterns)
    found = []
    all_packed = []
    for layer in layers:
        _check_pairs(layer, diagnostics)
        matrices = _find_packed(layer, loras, settings, diagnostics)
        all_packed += matrices
        own = _read_packed(layer, matrices, loras, settings, diagnostics)
        own += _read_modules(layer, modules, diagnostics)
        found += [(layer, name, build) for name, build in own]
    if not diagnostics.refused:
        packed.check_order(all_packed, settings, diagnostics)
    if diagnostics.refused:
        return {}
    # The copies take a second for each GiB.
    with ThreadPoolExecutor(threads, "adapter-stack") as pool:
        built = list(
            (pool.map if threads > 1 else map)(operator.call, [build for _, _, build in found])
        )
    for (layer, name, _), change in zip(found, built, strict=True):
        for part, own_change in zip(layer.parts[name], _divide(change, name, layer), strict=True):
            if changes.setdefault(layer.sites[part].name, own_change) is not own_change:
                diagnostics.refuse(
                    f"{layer.path}.{part}", f"stored in two forms at once. {DAMAGED}"
                )
    return changes


def name_matrices(
    layers: Sequence[StoredExperts], settings: Settings, patterns: Patterns
) -> Settings:
    """Settings whose target_parameters name the packed matrices, where the config only implies
    them.

    prime-rl and verl name the block of experts in target_modules, and axolotl may name the gate and
    up apart.
    """
    stored = {name for layer in layers for name in layer.packed_parameters(settings)}
    if not stored:
        return settings
    parameters = [f"{layer.path}.{name}" for layer in layers for name in sorted(stored)]
    halves = {
        f"{layer.path}.{name}": f"{layer.path}.{_GATE_UP}"
        for layer in layers
        for name in (_GATE, _UP)
        if layer.is_gated
    }
    implied = {halves[path] for path in parameter_targets(settings, list(halves))}
    if not implied and not parameter_targets(settings, parameters):
        blocks = _targeted_blocks(layers, settings, patterns)
        implied = {path for path in parameters if path.rpartition(".")[0] in blocks}
        modules = [*parameters, *halves]
        for path in module_targets(settings, modules, modules, patterns):
            implied.add(halves.get(path, path))
    implied.intersection_update(parameters)
    if not implied:
        return settings
    settings = replace(settings, target_parameters=[*settings.target_parameters, *sorted(implied)])
    return _with_fused_rank(layers, settings)


def _targeted_blocks(
    layers: Sequence[StoredExperts], settings: Settings, patterns: Patterns
) -> set[str]:
    return module_targets(settings, [layer.path for layer in layers], (), patterns)


def _with_fused_rank(layers: Sequence[StoredExperts], settings: Settings) -> Settings:
    """PEFT doubles rank and alpha where it fuses the gate and up, in patterns that verl does not
    save.
    """
    if settings.rank_pattern or settings.alpha_pattern or settings.use_rslora:
        return settings
    for layer in layers:
        pair = layer.packed_parameters(settings).get(_GATE_UP)
        if pair and pair["A"].tensor.shape[:-1].numel() == 2 * settings.r * layer.count:
            return replace(
                settings,
                rank_pattern={_GATE_UP: 2 * settings.r},
                alpha_pattern={_GATE_UP: 2 * settings.lora_alpha},
            )
    return settings


def _check_pairs(layer: StoredExperts, diagnostics: Diagnostics) -> None:
    for module, pair in layer.pairs.items():
        for side in {"A", "B"} - pair.keys():
            subject = f"{layer.path}{module}.lora_{side}.weight"
            diagnostics.refuse(subject, f"missing, though the rest of its LoRA is there. {DAMAGED}")


def _divide(change: Change, name: str, layer: StoredExperts) -> Sequence[Change]:
    """Where the gate and up were trained as one, they keep one A."""
    if len(layer.parts[name]) == 1:
        return [change]
    change = change.joined()
    assert change.b is not None
    halves = (
        (change.b[::2], change.b[1::2]) if layer.sites[_GATE].interleaved else change.b.chunk(2)
    )
    return [replace(change, b=half) for half in halves]


def _find_packed(
    layer: StoredExperts, loras: Mapping[str, Lora], settings: Settings, diagnostics: Diagnostics
) -> list[packed.PackedFactors]:
    """Keys omit the parameter. PEFT wraps them in their order, so the last is outermost."""
    names = [name for name in layer.parameters if f"{layer.path}.{name}" in loras]
    wanted = {".base_layer" * depth: name for depth, name in enumerate(reversed(names))}
    stored = {module for module in layer.pairs if not module.replace(".base_layer", "")}
    for module in sorted(stored - wanted.keys()):
        cause = (
            "target_parameters does not name it, so PEFT would drop it. Use the config saved "
            "with it."
        )
        diagnostics.refuse(next(iter(layer.pairs[module].values())).key, cause)
    if not stored and layer.pairs:  # another form, under a config that PEFT has converted
        return []
    missing = sorted(wanted.keys() - stored)
    if missing:
        diagnostics.refuse(f"{layer.path}.{wanted[missing[0]]}", f"{_MISSING} {DAMAGED}")
    if stored != wanted.keys() or any(len(layer.pairs[module]) < 2 for module in stored):
        return []
    # axolotl has wrapped quantized experts in the other order.
    pairs = layer.packed_parameters(settings)
    if pairs.keys() != set(names):
        pairs = {name: layer.pairs[module] for module, name in wanted.items()}
    return [
        packed.PackedFactors(
            name,
            pair["A"],
            pair["B"],
            loras[f"{layer.path}.{name}"].rank,
            layer.count,
            *layer.shape(name),
        )
        for name, pair in pairs.items()
    ]


def _read_packed(
    layer: StoredExperts,
    matrices: Sequence[packed.PackedFactors],
    loras: Mapping[str, Lora],
    settings: Settings,
    diagnostics: Diagnostics,
) -> list[Reading]:
    factors = packed.unpack(matrices, layer.sites[_DOWN].transposed, settings, diagnostics)

    def build(name: str) -> Change:
        return _stacked(*factors[name](), loras[f"{layer.path}.{name}"], layer.count)

    return [(name, partial(build, name)) for name in factors]


def _stacked(a: Tensor, b: Tensor, lora: Lora, count: int) -> Change:
    """From A [count or 1, rank, inputs] and B [count or 1, rank, outputs]."""
    starts = torch.arange(count) * lora.rank
    slices = torch.stack(
        [torch.full((count,), lora.rank), starts * (len(a) > 1), starts * (len(b) > 1)], 1
    )
    return Change(a=a.flatten(0, 1), b=times(b.flatten(0, 1), lora.scaling).T, slices=slices.int())


def _module_loras(
    layers: Sequence[StoredExperts], settings: Settings, patterns: Patterns
) -> dict[str, dict]:
    """For each kind of module in the file, such as ".{}.w1": what the config says of it, by layer
    and by expert.
    """
    kinds = {
        _NUMBER_IN_PATH.sub(".{}", module)
        for layer in layers
        for module in layer.pairs
        if "base" not in module
    }
    places = {
        layer.path + kind.format(expert): (kind, layer.path, expert)
        for kind in kinds - {""}
        for layer in layers
        for expert in range(layer.count if "{}" in kind else 1)
    }
    found: dict[str, dict] = {kind: defaultdict(dict) for kind in sorted(kinds - {""})}
    targets = module_targets(settings, places, places, patterns)
    blocks = _targeted_blocks(layers, settings, patterns)
    if blocks:
        within = [path for path, (_, block, _) in places.items() if block in blocks]
        targets |= without_excluded(settings, within, patterns)
    for path, lora in choose_loras(settings, targets, patterns).items():
        kind, layer_path, expert = places[path]
        found[kind][layer_path][expert] = lora
    return found


def _read_modules(
    layer: StoredExperts, modules: Mapping[str, dict], diagnostics: Diagnostics
) -> list[Reading]:
    changes = list[Reading]()
    unexplained = {module for module in layer.pairs if module.replace(".base_layer", "")}
    for kind, by_layer in modules.items():
        name = _name_of(kind.format(0))
        pairs = {}
        shape = layer.shape(name)
        stack = 0 if "{}" in kind else layer.count
        for expert, lora in sorted(by_layer[layer.path].items()):
            module = kind.format(expert)
            unexplained.discard(module)
            if module not in layer.pairs:
                diagnostics.refuse(layer.path + module, f"{_MISSING} {DAMAGED}")
            elif _fits(pair := layer.pairs[module], lora.rank, shape, stack, diagnostics):
                pairs[expert] = pair["A"].tensor, pair["B"].tensor, lora
        if pairs and stack:
            a, b, lora = pairs[0]
            changes.append((name, partial(_stacked, a, b.mT, lora, stack)))
        elif pairs:
            changes.append((name, partial(_singles, pairs, layer.count)))
    for module in sorted(unexplained):
        numbers = [int(number) for number in re.findall(r"\.(\d{1,9})", module)]
        beyond = max(numbers, default=0) >= layer.count
        cause = f"the base has only {layer.count} experts. {WRONG_BASE}" if beyond else NOT_TARGETED
        diagnostics.refuse(next(iter(layer.pairs[module].values())).key, cause)
    return changes


def _fits(
    pair: Pair, rank: int, shape: tuple[int, int], stack: int, diagnostics: Diagnostics
) -> bool:
    """`stack` is the number of experts that the tensors are for, or 0 for one expert's."""
    leads = [(stack,), (1,)] if stack else [()]
    fitting = 0
    for side, stored in pair.items():
        wanted = (rank, shape[1]) if side == "A" else (shape[0], rank)
        if stored.tensor.shape in [lead + wanted for lead in leads]:
            fitting += 1
        else:
            diagnostics.refuse(f"{stored} for {[*leads[0], *wanted]}", packed.MISSHAPEN)
    return fitting == 2


def _singles(pairs: Mapping[int, tuple[Tensor, Tensor, Lora]], count: int) -> Change:
    """Each expert keeps its own rank, and one that was left alone takes no room."""
    ranks = [pairs[expert][2].rank if expert in pairs else 0 for expert in range(count)]
    slices = np.empty((count, 3), np.int32)
    slices[:, 0] = ranks
    slices[:, 1] = slices[:, 2] = np.cumsum(ranks) - ranks
    a, b, loras = zip(*pairs.values(), strict=True)
    pieces = Pieces(partial(torch.cat, a), partial(_join_b, b, loras), sum(ranks))
    return Change(pieces=pieces, slices=torch.from_numpy(slices))


def _join_b(b: Sequence[Tensor], loras: Sequence[Lora]) -> Tensor:
    if len(set(loras)) == 1:  # in a few calls, since threads hand the GIL over at each
        return times(torch.stack(tuple(b)), loras[0].scaling).mT.flatten(0, 1)
    return torch.cat([times(each.mT, lora.scaling) for each, lora in zip(b, loras, strict=True)])
