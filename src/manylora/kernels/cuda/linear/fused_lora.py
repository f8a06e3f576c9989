"""A linear layer, its LoRA and its activation in one kernel, for large steps of small models on
Hopper.

It multiplies more slowly than cuBLAS. But where weights are small, a second pass over the output
costs more still.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import COUNTS, LORA, RANK, B, find_entry, find_tensor, load_item
from manylora.kernels.cuda.lora.products import add_update, find_low_rank
from manylora.kernels.cuda.lora_items import FUSED
from manylora.kernels.cuda.values import activation
from manylora.kernels.cuda.workspace import Workspace
from manylora.kernels.formats import Dense
from manylora.kernels.interface import LinearWeights

TILE = tl.constexpr(FUSED.rows)
RANKS = tl.constexpr(FUSED.ranks)
STEP = tl.constexpr(64)
_MOST_WEIGHTS = 2**22
"""In a larger matrix, cuBLAS's lead outweighs the second pass."""
_MOST_PARTS = 3


def suits(linears: Sequence[LinearWeights], workspace: Workspace) -> bool:
    """Whether the kernel can take every one of a model's linear layers on this device."""
    if workspace.device_info.capability != 90 or workspace.arena.itemsize != 2:
        return False
    return all(_fits(linear) for linear in linears)


def _fits(linear: LinearWeights) -> bool:
    weight = linear.weight
    if not isinstance(weight, Dense) or weight.shape.numel() > _MOST_WEIGHTS:
        return False
    sizes = (weight.shape[1], *linear.widths)
    return len(linear.widths) <= _MOST_PARTS and all(size % TILE.value == 0 for size in sizes)


@triton.jit(do_not_specialize=["site"])
def linear(
    y, x, weight, bias, arena, counts, items, scratch, site, inputs, width0, width1, width2,
    KIND: tl.constexpr,
):  # fmt: skip
    """y = the activation of x W^T + bias + scratch B, a square tile at a time. x and W are tensor
    descriptors.
    """
    outputs = width0 + width1 + width2
    blocks = outputs // TILE
    m = tl.arange(0, TILE)
    for job in range(
        tl.program_id(0), load_item(counts, 0, COUNTS).tiles * blocks, tl.num_programs(0)
    ):
        item = load_item(items, job // blocks, LORA)
        column = job % blocks * TILE
        token = item.token
        size = item.size
        adapter = item.adapter
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, inputs, STEP):
            total = tl.dot(
                x.load([token, start]),
                weight.load([column, start]).T,
                total,
                input_precision="ieee",
            )

        part = tl.where(column < width0, 0, tl.where(column < width0 + width1, 1, 2))
        width = tl.where(part == 0, width0, tl.where(part == 1, width1, width2))
        n = (
            column
            - tl.where(part == 0, 0, tl.where(part == 1, width0, width0 + width1))
            + m[None, :]
        )
        entry = find_entry(arena, adapter, site + part)
        rank = tl.load(entry + RANK)
        b = find_tensor(arena, adapter, tl.load(entry + B))
        low_rank, padded_rank = find_low_rank(scratch, item, m)
        h = low_rank + part * padded_rank
        total = add_update(total, h, (m < size)[:, None], b, rank, width, width, n, RANKS, 1)

        if bias is not None:
            total += tl.load(bias + column + m)[None, :]
        if KIND is not None:
            total = activation(total, KIND)
        tl.store(
            y + (token + m).to(tl.int64)[:, None] * outputs + column + m[None, :],
            total,
            (m < size)[:, None],
        )
