"""How a product of our own divides among programs.

A narrow matrix has too few tiles to fill a GPU, so its inputs are split too. Each split writes its
own term, and the kernel that reads the product adds them up in order, so every run gives the same
bits.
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
SIZES = (1, 2, 4, 16, 32, 64, 128, 192, 256, 384, 512)
"""Steps that between them have every tiling, number of splits and alignment of terms."""
STEP = 128


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: float
    """For each multiprocessor. The inputs are split until there are that many."""
    fewest_inputs: int = 2048
    """For a split, unless half of the multiprocessors would be idle.

    Short splits are mostly their first loads.
    """
    step: int = STEP
    """The inputs that one turn of the loop reads."""


def choose(tilings: Sequence[Tiling], tokens: int) -> Tiling:
    return next((tiling for tiling in tilings if tokens <= tiling.rows), tilings[-1])


@dataclass
class Partials:
    """What is pending of a product in several terms. Kernels read them as they are."""

    stack: Tensor
    out: Tensor
    added: bool = False

    def add(self) -> None:
        if not self.added:
            torch.sum(self.stack, 0, out=self.out)
        self.added = True


def output_of(stack: Tensor) -> LinearOutput:
    first = stack[0]
    return (
        LinearOutput(first)
        if len(stack) == 1
        else LinearOutput(out := torch.empty_like(first), pending=Partials(stack, out))
    )


def partials_of(x: LinearOutput) -> tuple[Tensor, ...]:
    if isinstance(x.pending, Partials) and not x.pending.added:
        return x.pending.stack.unbind()
    return (x.settled(),) if x.delta is None else (x.settled(), x.delta)


class MatmulPlan(NamedTuple):
    """A product that is ready to launch.

    Its kernel takes the terms, the sizes, the arguments and the tiling.
    """

    kernel: Any
    arguments: tuple
    x: Tensor
    outputs: int
    dtype: torch.dtype
    tiling: Tiling
    processors: int

    @property
    def grid(self) -> tuple[int, int]:
        (tokens, inputs), tiling, splits = self.x.shape, self.tiling, 1
        tiles = triton.cdiv(tokens, tiling.rows) * triton.cdiv(self.outputs, tiling.columns)
        while splits < _MOST_SPLITS:
            programs, share = 2 * splits * tiles / self.processors, inputs // (2 * splits)
            if programs > tiling.programs or share < (
                STEP if programs <= 1 else tiling.fewest_inputs
            ):
                break
            splits *= 2
        return tiles, splits

    def new_partials(self, extra: int = 0) -> Tensor:
        return self.x.new_empty(self.grid[1] + extra, len(self.x), self.outputs, dtype=self.dtype)

    def run(self, partials: Tensor, launch: Launch) -> None:
        tiling = self.tiling
        launch(
            self.kernel, self.grid,
            partials, *self.x.shape, self.outputs, *self.arguments,
            tiling.rows, tiling.columns, tiling.step, tiling.stages,
            num_warps=tiling.warps,
        )  # fmt: skip

    def product(self, launch: Launch) -> LinearOutput:
        self.run(partials := self.new_partials(), launch)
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
    """Write a tile of this split's term, from its transpose."""
    split = tl.program_id(1)
    if bias is not None:
        total += tl.load(bias + n, (n < outputs) & (split == 0), 0.0)[:, None]
    rows = partials + (split * tokens + m).to(tl.int64) * outputs
    tl.store(rows[None, :] + n[:, None], total, (m < tokens)[None, :] & (n < outputs)[:, None])
