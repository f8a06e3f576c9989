"""Linear layers with adapters: when and where the LoRA kernels run, relative to the base product."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.linear import dense, fused_lora
from manylora.kernels.cuda.lora import products as lora
from manylora.kernels.cuda.quantized.fp8 import LONGEST_ROW, Fp8, Fp8Activations, split_fp8_copy
from manylora.kernels.cuda.quantized.packed import PackedWeight
from manylora.kernels.cuda.tiling import MatmulPlan, output_of
from manylora.kernels.cuda.work import (
    CROWD,
    FUSED_ROWS,
    MOST_SPLITS,
    SMALL_STEP,
    Capacity,
    LoraMode,
    Sections,
)
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense
from manylora.kernels.interface import Activation, LinearOutput, LinearWeights, Pending

_STAGES = 3


class _Tuning(NamedTuple):
    width: int
    """The bytes of a row that `shrink` reads in one turn of its loop, or the columns that `expand`
    writes.
    """
    warps: int
    stages: int
    programs: int
    """For each multiprocessor."""


# For shrink, and for expand. In a small step they must fit in the shared memory that the base
# product leaves.
_FEW = _Tuning(256, 2, 5, 8), _Tuning(128, 2, 4, 3)
_SMALL = _FEW[0], _FEW[1]._replace(programs=4)
_LARGE = _Tuning(256, 2, 4, 16), _Tuning(64, 4, 3, 16)
_FUSED = _Tuning(128, 4, 3, 16), _LARGE[1]


class LinearLauncher:
    def __init__(
        self, workspace: Workspace, capacity: Capacity, sections: Sections, launch: Launch
    ) -> None:
        self._workspace, self._capacity, self._launch = workspace, capacity, launch
        self._work = workspace.arena, sections.lora_counts, sections.lora_items
        self._beside, self._extras = (
            capacity.tokens <= workspace.side_by_side,
            capacity.mode == LoraMode.EXTRAS,
        )
        by_size = _FEW if capacity.tokens <= CROWD else _SMALL if self._beside else _LARGE
        self._shrinking, self._expanding = _FUSED if capacity.mode == LoraMode.FUSED else by_size
        self._rows = capacity.tile_rows

    def rounded_copy(self, x: Tensor) -> Fp8Activations | tuple[None, None]:
        """Where the kernel that writes x should also put it in FP8, if anywhere.

        That saves the product a launch.
        """
        if not self._workspace.rounds_early or x.ndim != 2 or x.shape[1] > LONGEST_ROW:
            return None, None
        return Fp8Activations.empty_like(x)

    def _base(self, x: Tensor, rounded: Fp8Activations | None, weights: LinearWeights) -> Tensor:
        if isinstance(weights.weight, Fp8):
            return weights.weight.multiply(
                rounded or Fp8Activations.of(x, self._launch), weights.bias, self._launch
            )
        return weights.weight.matmul(x, weights.bias, self._launch)

    def _plan(
        self, x: Tensor, rounded: Fp8Activations | None, weights: LinearWeights
    ) -> MatmulPlan | None:
        """For a product of our own, which can be left in terms."""
        if self._capacity.tokens > SMALL_STEP:
            return None
        weight, bias = weights.weight, weights.bias
        if isinstance(weight, Dense):
            return dense.plan(x, weight.tensor, bias, self._workspace.device_info)
        if isinstance(weight, Fp8) and weight.plans(len(x)):
            return weight.plan(rounded or Fp8Activations.of(x, self._launch), bias)
        return weight.plan(x, bias) if isinstance(weight, PackedWeight) else None

    def linear(self, x: Tensor, weights: LinearWeights) -> LinearOutput:
        x, rounded = split_fp8_copy(x)
        if not self._capacity.mode:
            plan = self._plan(x, rounded, weights)
            return (
                plan.product(self._launch)
                if plan
                else LinearOutput(self._base(x, rounded, weights))
            )
        x = x.contiguous()
        scratch = self._workspace.scratch
        if not self._beside or self._capacity.scratch > len(scratch):
            scratch = scratch.new_empty(self._capacity.scratch)
        if self._beside:
            return self._side_by_side(x, rounded, scratch, weights)
        self._shrink(x, scratch, weights)
        if self._capacity.mode == LoraMode.FUSED:
            y = x.new_empty(len(x), sum(weights.widths))
            return LinearOutput(y, pending=Expansion(self, y, scratch, weights, x))
        y = self._base(x, rounded, weights)
        if self._extras:
            self.expand(y, scratch, weights, add=True)
            return LinearOutput(y)
        return LinearOutput(y, pending=Expansion(self, y, scratch, weights))

    def _side_by_side(
        self, x: Tensor, rounded: Fp8Activations | None, scratch: Tensor, weights: LinearWeights
    ) -> LinearOutput:
        """A small step leaves processors idle, so the adapters' part is computed beside the base
        product.
        """
        if side := self._workspace.side:
            side.wait_stream(main := torch.cuda.current_stream())
        plan = self._plan(x, rounded, weights)
        partials = (
            plan.new_partials(extra=not self._extras)
            if plan
            else x.new_empty(1, len(x), sum(weights.widths))
        )
        with torch.cuda.stream(side):
            self._shrink(x, scratch, weights)
            if not self._extras:
                self.expand(partials[-1], scratch, weights, add=False)
        if plan:
            plan.run(partials, self._launch)
            product = output_of(partials)
        else:
            product = LinearOutput(
                self._base(x, rounded, weights), None if self._extras else partials[0]
            )
        if side:
            main.wait_stream(side)
        if self._extras:  # these scale the whole of the base product
            self.expand(y := product.settled(), scratch, weights, add=True)
            return LinearOutput(y)
        return product

    def _programs(self, tuning: _Tuning, most: int) -> tuple[int]:
        return (
            min(
                self._capacity.lora_items * most,
                tuning.programs * self._workspace.device_info.processors,
            ),
        )

    def _shrink(self, x: Tensor, scratch: Tensor, weights: LinearWeights) -> None:
        workspace, parts, tuning = self._workspace, len(weights.widths), self._shrinking
        self._launch(
            lora.shrink, self._programs(tuning, parts * MOST_SPLITS),
            x, *self._work, scratch, workspace.shrink_partials, workspace.shrink_arrivals,
            weights.site, parts,
            x.shape[1], self._rows, tuning.width // x.itemsize,
            num_warps=tuning.warps, num_stages=tuning.stages,
        )  # fmt: skip

    def expand(self, y: Tensor, scratch: Tensor, weights: LinearWeights, add: bool) -> None:
        tuning = self._expanding
        self._launch(
            lora.expand,
            self._programs(tuning, sum(cdiv(width, tuning.width) for width in weights.widths)),
            y, *self._work, scratch, weights.site, *(*weights.widths, 0, 0, 0)[:4],
            self._rows, tuning.width, tuning.stages, add, self._extras,
            num_warps=tuning.warps, num_stages=1,
        )  # fmt: skip

    def multiply(self, out: Tensor, pending: "Expansion", activation: Activation | None) -> None:
        weights = pending.weights
        weight, bias, site, widths = (
            weights.weight.dense(),
            weights.bias,
            weights.site,
            weights.widths,
        )
        factors = (
            TensorDescriptor.from_tensor(each, [FUSED_ROWS, fused_lora.STEP.value])
            for each in (pending.x, weight)
        )
        # Two programs share a multiprocessor, so that one multiplies while the other writes.
        self._launch(
            fused_lora.linear, (2 * self._workspace.device_info.processors,),
            out, *factors, bias, *self._work, pending.scratch, site, weight.shape[1],
            *(*widths, 0, 0)[:3], activation,
            num_warps=8, num_stages=_STAGES,
        )  # fmt: skip

    def activate(
        self, out: Tensor, pending: Pending | None, activation: Activation, gated: bool
    ) -> bool:
        """Finish the product inside the activation, which saves a pass over the widest tensor.

        False if it cannot.
        """
        if not isinstance(pending, Expansion) or pending.added:
            return False
        if pending.x is not None:
            if not gated:
                self.multiply(out, pending, activation)
            return not gated
        widths, width, tuning = pending.weights.widths, out.shape[1], self._expanding
        if widths not in ((width * (1 + gated),), (width, width)):
            return False
        self._launch(
            lora.expand_and_activate, self._programs(tuning, cdiv(width, tuning.width)),
            out, pending.y, *self._work, pending.scratch, pending.weights.site, width,
            activation, gated, len(widths) == 2, self._rows, tuning.width, tuning.stages,
            num_warps=tuning.warps, num_stages=1,
        )  # fmt: skip
        return True


@dataclass
class Expansion:
    """The adapters' part of a large step's product, still at low rank."""

    products: LinearLauncher
    y: Tensor
    scratch: Tensor
    weights: LinearWeights
    x: Tensor | None = None
    """For a fused product, which leaves y unwritten until it is known whether an activation
    follows.
    """
    added: bool = False

    def add(self) -> None:
        if self.added:
            return
        if self.x is None:
            self.products.expand(self.y, self.scratch, self.weights, add=True)
        else:
            self.products.multiply(self.y, self, None)
        self.added = True
