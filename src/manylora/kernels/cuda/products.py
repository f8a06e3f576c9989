"""Linear layers with adapters: when and where the LoRA kernels run, relative to the base product."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda import lora, matmul
from manylora.kernels.cuda.fp8 import LONGEST_ROW, Fp8, Rounded
from manylora.kernels.cuda.launch import Launch
from manylora.kernels.cuda.work import FUSED_ROWS, MOST_SPLITS, SMALL_STEP, Capacity, LoraMode, Sections, tile_rows
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.interface import Activation, LinearWeights, Pending, Product

_STAGES = 3


class _Tuning(NamedTuple):
    step_bytes: int
    columns: int
    warps: int
    programs: int
    """For each multiprocessor."""


_SMALL, _LARGE = _Tuning(512, 128, 2, 8), _Tuning(256, 64, 4, 16)
_FUSED = _LARGE._replace(step_bytes=128)


class Products:
    def __init__(self, workspace: Workspace, capacity: Capacity, sections: Sections, launch: Launch) -> None:
        self._workspace, self._capacity, self._launch = workspace, capacity, launch
        self._work = workspace.arena, sections.lora_counts, sections.lora_items
        self._small, self._extras = capacity.tokens <= SMALL_STEP, capacity.mode == LoraMode.EXTRAS
        self._tuning = _FUSED if capacity.mode == LoraMode.FUSED else _SMALL if self._small else _LARGE
        self._rows = tile_rows(capacity.mode, capacity.tokens, capacity.prefills > 0)
        self._rounded: tuple[Tensor, Rounded] | None = None

    def rounded_copy(self, x: Tensor) -> Rounded | tuple[None, None]:
        """Where the kernel that writes x should also put it in FP8, if anywhere. That saves the product a launch."""
        if not self._workspace.rounds_early or x.ndim != 2 or x.shape[1] > LONGEST_ROW:
            return None, None
        self._rounded = x, Rounded.empty_like(x)
        return self._rounded[1]

    def _base(self, x: Tensor, weights: LinearWeights) -> Tensor:
        ready, self._rounded = self._rounded, None
        if ready and ready[0] is x and isinstance(weights.weight, Fp8):
            return weights.weight.multiply(ready[1], weights.bias, self._launch)
        return weights.weight.matmul(x, weights.bias, self._launch)

    def linear(self, x: Tensor, weights: LinearWeights) -> Product:
        if not self._capacity.mode:
            return Product(self._base(x, weights))
        x = x.contiguous()
        scratch = self._workspace.scratch
        if not self._small or self._capacity.scratch > len(scratch):
            scratch = scratch.new_empty(self._capacity.scratch)
        if self._capacity.mode == LoraMode.FUSED:
            self._shrink(x, scratch, weights)
            y = x.new_empty(len(x), sum(weights.widths))
            return Product(y, pending=Expansion(self, y, scratch, weights, x))
        # A small step leaves processors idle, so the adapters' part is computed beside the base product.
        side = self._workspace.side if self._small else None
        delta = x.new_empty(len(x), sum(weights.widths)) if self._small and not self._extras else None
        if side:
            side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._shrink(x, scratch, weights)
            if delta is not None:
                self.expand(delta, scratch, weights, add=False)
        y = self._base(x, weights)
        if side:
            main.wait_stream(side)
        if delta is not None:
            return Product(y, delta)
        if self._extras:
            self.expand(y, scratch, weights, add=True)
            return Product(y)
        return Product(y, pending=Expansion(self, y, scratch, weights))

    def _programs(self, most: int) -> tuple[int]:
        return (min(self._capacity.lora_items * most, self._tuning.programs * self._workspace.card.processors),)

    def _shrink(self, x: Tensor, scratch: Tensor, weights: LinearWeights) -> None:
        workspace, parts = self._workspace, len(weights.widths)
        self._launch(
            lora.shrink, self._programs(parts * MOST_SPLITS),
            x, *self._work, scratch, workspace.shrink_partials, workspace.shrink_arrivals, weights.site, parts,
            x.shape[1], self._rows, self._tuning.step_bytes // x.itemsize,
            num_warps=self._tuning.warps, num_stages=_STAGES,
        )  # fmt: skip

    def expand(self, y: Tensor, scratch: Tensor, weights: LinearWeights, add: bool) -> None:
        columns = self._tuning.columns
        self._launch(
            lora.expand, self._programs(sum(cdiv(width, columns) for width in weights.widths)),
            y, *self._work, scratch, weights.site, *(*weights.widths, 0, 0, 0)[:4],
            self._rows, columns, _STAGES, add, self._extras,
            num_warps=self._tuning.warps, num_stages=1,
        )  # fmt: skip

    def multiply(self, out: Tensor, pending: "Expansion", activation: Activation | None) -> None:
        weights = pending.weights
        weight, bias, site, widths = weights.weight.dense(), weights.bias, weights.site, weights.widths
        factors = (TensorDescriptor.from_tensor(each, [FUSED_ROWS, matmul.STEP.value]) for each in (pending.x, weight))
        self._launch(  # two programs share a multiprocessor, so that one multiplies while the other writes
            matmul.linear, (2 * self._workspace.card.processors,),
            out, *factors, bias, *self._work, pending.scratch, site, weight.shape[1], *(*widths, 0, 0)[:3], activation,
            num_warps=8, num_stages=_STAGES,
        )  # fmt: skip

    def activate(self, out: Tensor, pending: Pending | None, activation: Activation, gated: bool) -> bool:
        """Finish the product inside the activation, which saves a pass over the widest tensor. False if it cannot."""
        if not isinstance(pending, Expansion) or pending.added:
            return False
        if pending.x is not None:
            if not gated:
                self.multiply(out, pending, activation)
            return not gated
        widths, width = pending.weights.widths, out.shape[1]
        if widths not in ((width * (1 + gated),), (width, width)):
            return False
        self._launch(
            lora.expand_and_activate, self._programs(cdiv(width, self._tuning.columns)),
            out, pending.y, *self._work, pending.scratch, pending.weights.site, width,
            activation, gated, len(widths) == 2, self._rows, self._tuning.columns, _STAGES,
            num_warps=self._tuning.warps, num_stages=1,
        )  # fmt: skip
        return True


@dataclass
class Expansion:
    """The adapters' part of a large step's product, still at low rank."""

    products: Products
    y: Tensor
    scratch: Tensor
    weights: LinearWeights
    x: Tensor | None = None
    """For a fused product, which leaves y unwritten until it is known whether an activation follows."""
    added: bool = False

    def add(self) -> None:
        if self.added:
            return
        if self.x is None:
            self.products.expand(self.y, self.scratch, self.weights, add=True)
        else:
            self.products.multiply(self.y, self, None)
        self.added = True
