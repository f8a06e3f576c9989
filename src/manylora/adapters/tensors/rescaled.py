"""Adapters from an original, on a base whose channels AWQ or SmoothQuant rescaled.

There a matrix is outputs * W * inputs, by rows and by columns. An adapter is read against the base
with its scales taken out, and what it changes is then scaled in the same way.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.keys import SiteFinder
from manylora.config.engine import Scales
from manylora.weights.sites import Base, Change, DeviceNorms, DoraFactors, Site

_UNKNOWN_SCALE = (
    "a saved norm, but the original's is zero in some channel, so the base's scale there cannot "
    "be recovered. Serve the adapter on the original, with --quantization if that is too large."
)


class SiteScales:
    """A base's scales as [experts or 1, channels], by its sites' names for this task."""

    def __init__(self, scales: Scales, base: Base) -> None:
        finder = SiteFinder(base)
        self._inputs = {finder.find(name): data for name, data in scales.inputs.items()}
        self._outputs = {finder.find(name): data for name, data in scales.outputs.items()}

    def inputs(self, site: Site) -> Tensor | None:
        return _as_tensor(self._inputs.get(site.name), site.inputs)

    def outputs(self, site: Site) -> Tensor | None:
        return _as_tensor(self._outputs.get(site.name), site.outputs)

    def remove(self, site: Site, parameter: str, tensor: Tensor, expert: int = 0) -> Tensor:
        """The base's "weight" or "bias", laid out as a checkpoint has it, in the original's
        channels.
        """
        inputs = self.inputs(site)
        outputs = self.outputs(site)
        if inputs is None and outputs is None:
            return tensor
        rows = torch.ones(1) if outputs is None else outputs[expert % len(outputs)].nan_to_num(1.0)
        if parameter == "bias":
            return tensor / rows
        if site.kind == "norm":
            return (tensor.float() + site.offset) / rows - site.offset
        columns = torch.ones(1) if inputs is None else inputs[expert % len(inputs)]
        if site.transposed:
            return tensor / rows / columns[:, None]
        return tensor / rows[:, None] / columns


def _as_tensor(data: bytes | None, width: int) -> Tensor | None:
    if data is None:
        return None
    return torch.from_numpy(np.frombuffer(data, "<f4").reshape(-1, width).copy())


def without_scales(base: Base, scales: SiteScales) -> Base:
    """The base as its original would be, but for rounding."""
    read = partial(_read_unscaled, base.read, base.sites, scales)
    norms = None
    if base.device_norms:
        norms = partial(_unscaled_norms, base.device_norms, base.sites, scales)
    return replace(base, read=read, device_norms=norms, rescaling=None)


def _unscaled_norms(
    norms: DeviceNorms,
    sites: Mapping[str, Site],
    scales: SiteScales,
    factors: Mapping[str, DoraFactors],
) -> dict[str, Tensor]:
    """A row of the original plus b a is that of W / inputs + (outputs * b) a, over `outputs`."""
    rows = {}
    scaled = {}
    for name, (a, b, columns) in factors.items():
        inputs = scales.inputs(sites[name])
        outputs = scales.outputs(sites[name])
        rows[name] = torch.ones(1) if outputs is None else outputs[0].nan_to_num(1.0)
        if inputs is not None:
            columns = columns / inputs[0]
        scaled[name] = DoraFactors(a, b * rows[name][:, None], columns)
    return {name: own / rows[name].abs() for name, own in norms(scaled).items()}


def _read_unscaled(
    read: Callable[[str], Tensor], sites: Mapping[str, Site], scales: SiteScales, name: str
) -> Tensor:
    site, _, parameter = name.rpartition(".")
    return scales.remove(sites[site], parameter, read(name))


def fold_scales(
    changes: Mapping[str, Change],
    sites: Mapping[str, Site],
    scales: SiteScales,
    diagnostics: Diagnostics,
) -> dict[str, Change]:
    """The changes that do on the rescaled base what these do on its original."""
    folded = dict(changes)
    for name, change in changes.items():
        site = sites[name]
        inputs = scales.inputs(site)
        outputs = scales.outputs(site)
        if inputs is None and outputs is None:
            continue
        if site.experts:
            folded[name] = _fold_experts(change.joined(), inputs, outputs)
        elif site.kind == "norm":
            assert outputs is not None
            if outputs.isnan().any():
                diagnostics.refuse(name, _UNKNOWN_SCALE)
            folded[name] = _fold_norm(change, outputs[0], site.offset)
        else:
            folded[name] = _fold_linear(change, inputs, outputs)
    _share_again(changes, folded)
    return folded


def _fold_norm(change: Change, scales: Tensor, offset: float) -> Change:
    if change.weight is not None:
        change = replace(change, weight=(change.weight.float() + offset) * scales - offset)
    return replace(change, bias=_times(change.bias, scales))


def _fold_linear(change: Change, inputs: Tensor | None, outputs: Tensor | None) -> Change:
    """DoRA's scale multiplies whole rows, and so stays as it is."""
    if inputs is not None:
        change = replace(change, a=_times(change.a, inputs), weight=_times(change.weight, inputs))
    if outputs is not None:
        change = replace(
            change,
            b=_times(change.b, outputs.T),
            weight=_times(change.weight, outputs.T),
            bias=_times(change.bias, outputs[0]),
        )
    return change


def _times(tensor: Tensor | None, scales: Tensor) -> Tensor | None:
    return None if tensor is None else tensor * scales


def _fold_experts(change: Change, inputs: Tensor | None, outputs: Tensor | None) -> Change:
    assert change.a is not None and change.b is not None and change.slices is not None
    ranks, a_starts, b_starts = change.slices.unbind(1)
    a, a_starts = _scale_factor(change.a, ranks, a_starts, inputs)
    b, b_starts = _scale_factor(change.b.T, ranks, b_starts, outputs)
    return replace(change, a=a, b=b.T, slices=torch.stack([ranks, a_starts, b_starts], 1).int())


def _scale_factor(
    factor: Tensor, ranks: Tensor, starts: Tensor, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The factor's rows, and where each expert's begin.

    Experts with scales of their own cannot share rows.
    """
    if scales is None:
        return factor, starts
    if len(scales) == 1:
        return factor * scales, starts
    experts = zip(starts.tolist(), ranks.tolist(), scales, strict=True)
    rows = torch.cat([factor[start : start + rank] * own for start, rank, own in experts])
    return rows, ranks.cumsum(0) - ranks


def _share_again(changes: Mapping[str, Change], folded: dict[str, Change]) -> None:
    """The experts' gate and up keep the one A that they had, so that it is stored once."""
    for up, change in changes.items():
        gate = f"{up.removesuffix('up_proj')}gate_proj"
        if change.a is None or gate not in changes or changes[gate].a is not change.a:
            continue
        gate_a = folded[gate].a
        up_a = folded[up].a
        if gate_a is not None and up_a is not None and torch.equal(gate_a, up_a):
            folded[up] = replace(folded[up], a=gate_a)
