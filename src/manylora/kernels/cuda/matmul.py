"""A linear layer, its LoRA and its activation in one kernel, for large steps of small models on Hopper.

It multiplies more slowly than cuBLAS. But where weights are small, a second pass over the output costs more still.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda import work
from manylora.kernels.cuda.entries import RANK, B, find_entry, find_tensor
from manylora.kernels.cuda.fused import activation
from manylora.kernels.cuda.lora import CHUNK, ITEM, load_b, low_rank
from manylora.kernels.interface import LinearWeights

TILE, STEP = tl.constexpr(work.FUSED_ROWS), tl.constexpr(64)
_MOST_WEIGHTS = 2**22


def suits(linears: Sequence[LinearWeights], like: Tensor) -> bool:
    hopper = like.is_cuda and torch.cuda.get_device_capability(like.device)[0] == 9 and like.itemsize == 2
    return hopper and all(
        weight.numel() <= _MOST_WEIGHTS and not any(size % work.FUSED_ROWS for size in (weight.shape[1], *widths))
        for weight, _, _, widths in linears
    )


@triton.jit(do_not_specialize=["site"])
def linear(y, x, weight, bias, arena, counts, units, scratch, site, inputs, width0, width1, width2, KIND: tl.constexpr):
    """y = the activation of x W^T + bias + scratch B, a square tile at a time. x and W are tensor descriptors."""
    outputs = width0 + width1 + width2
    blocks, m = outputs // TILE, tl.arange(0, TILE)
    for job in range(tl.program_id(0), tl.load(counts + 2) * blocks, tl.num_programs(0)):
        unit, column = units + job // blocks * ITEM, job % blocks * TILE
        token, size, adapter, place = tl.load(unit), tl.load(unit + 1), tl.load(unit + 2), tl.load(unit + 3)
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, inputs, STEP):
            total = tl.dot(x.load([token, start]), weight.load([column, start]).T, total, input_precision="ieee")

        part = tl.where(column < width0, 0, tl.where(column < width0 + width1, 1, 2))
        width = tl.where(part == 0, width0, tl.where(part == 1, width1, width2))
        n = column - tl.where(part == 0, 0, tl.where(part == 1, width0, width0 + width1)) + m[None, :]
        entry = find_entry(arena, adapter, site + part)
        rank, b = tl.load(entry + RANK), find_tensor(arena, adapter, tl.load(entry + B))
        for low in tl.range(0, rank, CHUNK, num_stages=1):
            h = tl.load(low_rank(scratch, place + low // CHUNK * size, m, part), (m < size)[:, None], 0.0)
            total = tl.dot(h, load_b(b, low, rank, width, width, n), total, input_precision="ieee")

        if bias is not None:
            total += tl.load(bias + column + m)[None, :]
        if KIND is not None:
            total = activation(total, KIND)
        tl.store(y + (token + m).to(tl.int64)[:, None] * outputs + column + m[None, :], total, (m < size)[:, None])
