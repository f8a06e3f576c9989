"""How a product with quantized weights divides among programs, and how their sums come together."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_SPLITS = 8
ROWS = (16, 32, 64, 128)
"""The tokens in a tile. Each is a kernel to compile."""
STEP = 128
"""The inputs that one turn of a product's loop reads."""
_MOST_SPLIT_TILES = 2048


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: float
    """For each multiprocessor. The inputs are split until there are that many."""


def choose(tilings: Sequence[Tiling], tokens: int) -> Tiling:
    return next((tiling for tiling in tilings if tokens <= tiling.rows), tilings[-1])


def new_arrivals(device: torch.device) -> Tensor:
    return torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)


def divide(tiling: Tiling, y: Tensor, inputs: int, processors: int) -> tuple[tuple[int, int], Tensor]:
    """The grid, as tiles by splits, and memory for the splits' sums."""
    tiles = triton.cdiv(len(y), tiling.rows) * triton.cdiv(y.shape[1], tiling.columns)
    steps = triton.cdiv(inputs, STEP)
    wanted = int(tiling.programs * processors / tiles) if tiles <= _MOST_SPLIT_TILES else 1
    splits = max(1, min(MOST_SPLITS, 8 * steps // tiling.rows, wanted))  # more rows are more to add up
    sums = splits * tiles * tiling.rows * tiling.columns if splits > 1 else 4
    return (tiles, splits), y.new_empty(sums, dtype=torch.float32)


@triton.jit
def find_tile(tokens, outputs, steps, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's tokens, outputs and steps. Neighbours share their weights and inputs through the cache."""
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(outputs, COLUMNS)
    row, column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    split, splits = tl.program_id(1), tl.num_programs(1)
    m, n = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    return m, n, split * steps // splits, (split + 1) * steps // splits


@triton.jit
def _write(y, total, bias, m, n, tokens, outputs):
    if bias is not None:
        total += tl.load(bias + n, n < outputs, 0.0)[:, None]
    tl.store(y + m.to(tl.int64)[None, :] * outputs + n[:, None], total, (m < tokens)[None, :] & (n < outputs)[:, None])


@triton.jit
def finish(y, total, bias, partials, arrivals, m, n, tokens, outputs, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Write a tile of y^T. The last of its splits to arrive adds them in order, so every run gives the same bits."""
    tile, splits = tl.program_id(0), tl.num_programs(1)
    if splits == 1:
        _write(y, total, bias, m, n, tokens, outputs)
    else:
        real = (m < tokens)[None, :]
        sums = (
            partials + (tile * splits * ROWS + tl.arange(0, ROWS)[None, :]) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        )
        tl.store(sums + tl.program_id(1) * ROWS * COLUMNS, total, real)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + tile, 0)
            whole = tl.zeros((COLUMNS, ROWS), tl.float32)
            for split in tl.range(0, splits, loop_unroll_factor=4 if ROWS <= 32 else 1):
                whole += tl.load(sums + split * ROWS * COLUMNS, real, 0.0, cache_modifier=".cg")
            _write(y, whole, bias, m, n, tokens, outputs)
