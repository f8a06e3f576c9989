"""Experts' and routers' factors in the one form that today's PEFT reads, whichever form they were
stored in.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.adapters import Change
from manylora.adapters.config.settings import Settings
from manylora.adapters.experts.forms import StoredExperts
from manylora.adapters.keys import PEFT_PREFIX
from manylora.check.case import Case
from manylora.weights.sites import EXPERT_PARTS


def routers(case: Case) -> list[str]:
    """Those that have plain LoRA. They are the linear layers that are never quantized."""
    plain = [
        name
        for name, change in case.weights.changes.items()
        if change.a is not None and change.scale is None
    ]
    return [
        name
        for name in plain
        if case.base.sites[name].kind == "linear" and not case.base.sites[name].quantizes
    ]


def in_peft_form(case: Case, layers: Sequence[StoredExperts], settings: Settings) -> bool:
    if any(layout != "rank_major" for layout in settings.b_layouts.values()):
        return False
    for layer in layers:
        ours = {nesting: a for _, nesting, a, _ in _parameters(case, layer)}
        if ours.keys() != layer.pairs.keys():
            return False
        if not all(
            torch.equal(a, layer.pairs[nesting]["A"].tensor.float()) for nesting, a in ours.items()
        ):
            return False
    return True


def add_parameters(
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    case: Case,
    layers: Sequence[StoredExperts],
    paths: Mapping[str, str],
) -> None:
    """`paths` has each site's in the reference model.

    B is scaled already, so alpha is set to leave it as it is.
    """
    found = []
    for layer in layers:
        module = paths[layer.sites["down_proj"].name].rpartition(".")[0]
        found += [(module, *each, layer.count) for each in _parameters(case, layer)]
    for name in routers(case):
        a = case.weights.changes[name].a
        b = case.weights.changes[name].b
        assert a is not None and b is not None
        found.append((paths[name], "weight", "", a, b, 1))
    ranks = {}
    for module, parameter, nesting, a, b, count in found:
        ranks[f"{module}.{parameter}"] = len(a) // count
        tensors[f"{PEFT_PREFIX}{module}{nesting}.lora_A.weight"] = a
        tensors[f"{PEFT_PREFIX}{module}{nesting}.lora_B.weight"] = b
    if ranks:
        power = 0.5 if config.get("use_rslora") else 1
        config["target_parameters"] = list(ranks)
        config["target_modules"] = [
            name for name in config["target_modules"] if f"{name}.weight" not in ranks
        ]
        config["rank_pattern"] = {re.escape(name): rank for name, rank in ranks.items()} | config[
            "rank_pattern"
        ]
        alphas = {re.escape(name): rank**power for name, rank in ranks.items()}
        config["alpha_pattern"] = alphas | config["alpha_pattern"]


def _parameters(case: Case, layer: StoredExperts) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """Each adapted parameter, its keys' part after the module's path, and its packed A and B."""
    changes = {part: case.weights.changes.get(site.name) for part, site in layer.sites.items()}
    gate, up, down = map(changes.get, EXPERT_PARTS)
    if up and not layer.is_gated:
        a, b = _stacks(up, layer, "up_proj")
        yield "up_proj", ".base_layer" if down else "", *_packed(a, b)
    elif gate or up:
        (gate_a, gate_b), (up_a, up_b) = (
            _stacks(gate, layer, "gate_proj"),
            _stacks(up, layer, "up_proj"),
        )
        a = gate_a
        if not (gate and up and gate.a is up.a):  # their ranks lie side by side
            a = torch.cat([gate_a, up_a], 1)
            gate_b = F.pad(gate_b, (0, 0, 0, up_a.shape[1]))
            up_b = F.pad(up_b, (0, 0, gate_a.shape[1], 0))
        b = torch.stack([gate_b, up_b], 3 if layer.sites["gate_proj"].interleaved else 2).flatten(2)
        yield "gate_up_proj", ".base_layer" if down else "", *_packed(a, b)
    if down:
        a, b = _stacks(down, layer, "down_proj")
        yield "down_proj", "", *_packed(a, b)


def _packed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.flatten(0, 1), b.permute(2, 1, 0).flatten(1)


def _stacks(change: Change | None, layer: StoredExperts, part: str) -> tuple[Tensor, Tensor]:
    """A [experts, rank, inputs] and B [experts, rank, outputs], padded with zeros to the largest
    rank.
    """
    site = layer.sites[part]
    most = change.rank if change else 0
    a = torch.zeros(layer.count, most, site.inputs)
    b = torch.zeros(layer.count, most, site.outputs)
    if change:
        assert change.a is not None and change.b is not None and change.slices is not None
        for expert, (rank, a_row, b_row) in enumerate(change.slices.tolist()):
            a[expert, :rank], b[expert, :rank] = (
                change.a[a_row : a_row + rank],
                change.b.T[b_row : b_row + rank],
            )
    return a, b
