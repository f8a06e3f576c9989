"""How a matrix product of our own divides among programs.

A narrow matrix has too few tiles to fill a GPU, so its inputs are split too (split-K). Each split
writes a partial sum. The kernel that reads the product adds the partials up in order, so every run
gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.interface import Launch, LinearOutput

_MOST_SPLITS = 8
_ALIGNMENT = tl.constexpr(16)
"""Partials start at multiples of this, since Triton compiles anew for each alignment of each."""
SIZES = (1, 16, 32, 64, 128, 192, 256, 384, 512)
"""Sizes of steps that between them have every tiling and split."""
STEP = 128
"""The inputs that one turn of a product's loop reads, unless its tiling says otherwise."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: float
    """The inputs are split until each multiprocessor has this many programs."""
    fewest_inputs: int = 2048
    """The shortest split, unless half of the GPU would be idle. Short ones are mostly latency."""
    step: int = STEP


def choose(tilings: Sequence[Tiling], tokens: int) -> Tiling:
    """The first tiling whose tile holds all the tokens, or else the last."""
    for tiling in tilings:
        if tokens <= tiling.rows:
            return tiling
    return tilings[-1]


@dataclass
class Partials:
    """The partial sums of a product, stacked. Kernels read them as they are; PyTorch adds them."""

    stack: Tensor
    out: Tensor
    added: bool = False

    def add(self) -> None:
        if not self.added:
            torch.sum(self.stack, 0, out=self.out)
        self.added = True


def output_of(stack: Tensor) -> LinearOutput:
    """The linear layer's output that is the sum of these partials."""
    if len(stack) == 1:
        return LinearOutput(stack[0])
    out = torch.empty_like(stack[0])
    return LinearOutput(out, pending=Partials(stack, out))


def partials_of(x: LinearOutput) -> tuple[Tensor, ...]:
    """The tensors that a kernel must add up to get x."""
    if isinstance(x.pending, Partials) and not x.pending.added:
        return x.pending.stack.unbind()
    if x.delta is None:
        return (x.settled(),)
    return x.settled(), x.delta


class MatmulPlan(NamedTuple):
    """A split-K product that is ready to launch."""

    kernel: Any
    arguments: dict[str, Any]
    """The kernel's own arguments, beside the partials, the sizes and the tiling."""
    x: Tensor
    outputs: int
    dtype: torch.dtype
    tiling: Tiling
    processors: int

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles, and the number of splits."""
        tokens, inputs = self.x.shape
        tiling = self.tiling
        tiles = triton.cdiv(tokens, tiling.rows) * triton.cdiv(self.outputs, tiling.columns)
        splits = 1
        while splits < _MOST_SPLITS:
            doubled = 2 * splits
            programs = doubled * tiles / self.processors
            fewest_inputs = STEP if programs <= 1 else tiling.fewest_inputs
            if programs > tiling.programs or inputs // doubled < fewest_inputs:
                break
            splits = doubled
        return tiles, splits

    def new_partials(self, extra: int = 0) -> Tensor:
        """A partial for each split, and `extra` more for the caller to write."""
        _, splits = self.grid
        tokens = len(self.x)
        size = triton.cdiv(tokens * self.outputs, _ALIGNMENT.value) * _ALIGNMENT.value
        shape = splits + extra, tokens, self.outputs
        return self.x.new_empty_strided(shape, (size, self.outputs, 1), dtype=self.dtype)

    def run(self, partials: Tensor, launch: Launch) -> None:
        tokens, inputs = self.x.shape
        launch(
            self.kernel,
            grid=self.grid,
            partials=partials,
            tokens=tokens,
            inputs=inputs,
            outputs=self.outputs,
            **self.arguments,
            ROWS=self.tiling.rows,
            COLUMNS=self.tiling.columns,
            STEP=self.tiling.step,
            STAGES=self.tiling.stages,
            num_warps=self.tiling.warps,
        )

    def product(self, launch: Launch) -> LinearOutput:
        partials = self.new_partials()
        self.run(partials, launch)
        return output_of(partials)


@triton.jit
def find_tile(
    tokens, inputs, outputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr
):
    """This program's first token, first output and steps.

    Neighbours share what they read through the cache.
    """
    down, across, steps = tl.cdiv(tokens, ROWS), tl.cdiv(outputs, COLUMNS), tl.cdiv(inputs, STEP)
    row, column = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8
    )
    split, splits = tl.program_id(1), tl.num_programs(1)
    return row * ROWS, column * COLUMNS, split * steps // splits, (split + 1) * steps // splits


@triton.jit
def finish(partials, total, bias, m, n, tokens, outputs):
    """Write a tile of this split's partial, from its transpose."""
    split = tl.program_id(1)
    if bias is not None:
        total += tl.load(bias + n, (n < outputs) & (split == 0), 0.0)[:, None]
    size = tl.cdiv(tokens.to(tl.int64) * outputs, _ALIGNMENT) * _ALIGNMENT
    rows = partials + split * size + m.to(tl.int64) * outputs
    tl.store(rows[None, :] + n[:, None], total, (m < tokens)[None, :] & (n < outputs)[:, None])
