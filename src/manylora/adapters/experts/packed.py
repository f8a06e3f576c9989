"""PEFT's target_parameters on a stack of E experts: A is [E * rank, inputs], and B is [outputs,
rank * E].

Trainers differ in two ways that keys do not show. Some versions of PEFT swap inputs and outputs,
which the shapes reveal unless the matrix is square. And Unsloth once trained B's columns in another
order: see `column_order`.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from manylora.adapters.config.settings import B_LAYOUTS, CONFIG_FILE, Settings
from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.experts.column_order import contradicts
from manylora.adapters.keys import Stored

MISSHAPEN = (
    "the wrong shape for this base's experts at the rank that r and rank_pattern give. Serve the "
    "adapter on the model that it was trained on, with the config saved with it."
)
_UNKNOWN_SIDES = (
    "the experts' matrices are square, and versions of PEFT differ on which side is the input. "
    f'Set peft_version in {CONFIG_FILE} to the release that trained it, such as "0.18.1" or '
    '"0.19.1".'
)
_UNKNOWN_ORDER = (
    "Unsloth trained this, and the files do not say in which order B holds the experts. Add "
    f'"lora_B_layout" to {CONFIG_FILE}: "grouped_by_expert" for the default of Unsloth 2026.9.5 '
    'and earlier, or "rank_major", which is '
    "PEFT's order, if it ran with UNSLOTH_MOE_LORA_MERGED=1 or is later."
)
_OTHER_ORDER = (
    "the columns of B are alike in groups that are not the experts of PEFT's order, as when "
    'Unsloth 2026.9.5 or earlier trained it. Add "lora_B_layout": "grouped_by_expert" to '
    f'{CONFIG_FILE}, or "rank_major" if you know that it has PEFT\'s order.'
)
_DOUBTFUL_ORDER = (
    "the values of B suggest the other order than lora_B_layout states. Check that field."
)


class PackedFactors(NamedTuple):
    parameter: str
    a: Stored
    b: Stored
    rank: int
    experts: int
    outputs: int
    inputs: int

    def fits(self, swapped: bool) -> bool:
        outputs, inputs = (self.inputs, self.outputs) if swapped else (self.outputs, self.inputs)
        flat = (self.experts * self.rank, inputs), (outputs, self.rank * self.experts)
        # By Megatron-Bridge.
        unflattened = (self.experts, self.rank, inputs), (outputs, self.rank, self.experts)
        return (self.a.tensor.shape, self.b.tensor.shape) in (flat, unflattened)


def has_sides(a: Tensor, b: Tensor, shape: tuple[int, int], swapped: bool | None) -> bool:
    """Whether the factors are for a matrix of that shape, at any rank. None allows either order."""
    sides = b.shape[:1] + a.shape[-1:]
    if swapped is None:
        return sorted(sides) == sorted(shape)
    return sides == (shape[::-1] if swapped else shape)


def check_order(
    matrices: Sequence[PackedFactors], settings: Settings, diagnostics: Diagnostics
) -> None:
    """Compare the order that is assumed, or stated, with B's values in all layers together."""
    for parameter in dict.fromkeys(each.parameter for each in matrices):
        own = [each for each in matrices if each.parameter == parameter]
        stated = settings.b_layouts.get(parameter)
        flat = [each.b.tensor.flatten(1) for each in own if each.experts == own[0].experts]
        if not contradicts(flat, own[0].experts, rank_major=stated != "grouped_by_expert"):
            continue
        if stated:
            diagnostics.warn(own[0].b.key, _DOUBTFUL_ORDER)
        else:
            diagnostics.refuse(own[0].b.key, _OTHER_ORDER)


def unpack(
    layer: Sequence[PackedFactors], transposed: bool, settings: Settings, diagnostics: Diagnostics
) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
    """What gives A [E, rank, inputs] and B [E, rank, outputs], by parameter.

    Nothing if the layer is refused.
    """
    if not layer or (swapped := _is_swapped(layer, transposed, settings, diagnostics)) is None:
        return {}
    layouts = {
        each.parameter: settings.b_layouts.get(each.parameter, B_LAYOUTS[0]) for each in layer
    }
    for each in layer:
        if layouts[each.parameter] not in B_LAYOUTS and each.rank > 1:
            diagnostics.refuse(each.b.key, _UNKNOWN_ORDER)
    return {
        each.parameter: partial(_factors, each, swapped, layouts[each.parameter] == B_LAYOUTS[0])
        for each in layer
    }


def _factors(matrix: PackedFactors, swapped: bool, rank_major: bool) -> tuple[Tensor, Tensor]:
    experts = matrix.experts
    rank = matrix.rank
    # PyTorch is quick at this, and slow at a permutation of three.
    columns = matrix.b.tensor.flatten(1).T.contiguous()
    right = (
        columns.view(rank, experts, -1).transpose(0, 1)
        if rank_major
        else columns.view(experts, rank, -1)
    )
    left = matrix.a.tensor.reshape(experts, rank, -1)
    return (right, left) if swapped else (left, right)


def _is_swapped(
    layer: Sequence[PackedFactors], transposed: bool, settings: Settings, diagnostics: Diagnostics
) -> bool | None:
    """One PEFT wrote the whole layer, so any matrix that is not square decides for all."""
    possible = [swapped for swapped in (False, True) if all(each.fits(swapped) for each in layer)]
    if len(possible) == 1:
        return possible[0]
    if not possible:
        for each in [each for each in layer if not each.fits(False)]:
            wanted = (
                [each.experts * each.rank, each.inputs],
                [each.outputs, each.rank * each.experts],
            )
            diagnostics.refuse(
                f"{each.a} and B {list(each.b.tensor.shape)} for {wanted[0]} and {wanted[1]}",
                MISSHAPEN,
            )
        return None
    swapped = swapped_by_version(settings, transposed)
    if swapped is None:
        diagnostics.refuse(layer[0].a.key, _UNKNOWN_SIDES)
    return swapped


def swapped_by_version(settings: Settings, transposed: bool) -> bool | None:
    """Whether the config's release of PEFT swaps inputs and outputs, or None if that is unknown."""
    match = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)", settings.peft_version or "")
    version = tuple(map(int, match.groups()[:3])) if match else None
    # Between two releases.
    if not match or version is None or (match[4] and (0, 18, 1) <= version <= (0, 19, 1)):
        return None
    return version == (0, 19, 0) or (version < (0, 19, 0) and not transposed)
