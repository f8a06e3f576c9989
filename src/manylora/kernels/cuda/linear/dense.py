"""Products in 16 bits for small steps on Hopper.

Unlike cuBLAS's, they overlap the kernels before and after them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda import overlap, padding, tiling
from manylora.kernels.cuda.tiling import MatmulPlan, Tiling, find_tile, finish
from manylora.kernels.cuda.workspace import DeviceInfo

_TILINGS = (
    Tiling(16, 64, 4, 5, 1.5),
    Tiling(32, 64, 4, 4, 1.5),
    Tiling(64, 64, 4, 3, 2),
    Tiling(128, 128, 8, 4, 1, step=64),
    Tiling(128, 128, 8, 5, 1, step=64),  # for more tokens than one tile holds
)
_MOST_TOKENS = 256


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, device_info: DeviceInfo, capacity: int = 0
) -> MatmulPlan | None:
    """The product x W^T + bias, or None where cuBLAS should do it.

    If the step's `capacity` is more tokens than x has, as in a tower, that chooses the kernel.
    """
    tokens = max(len(x), capacity)
    if not device_info.overlaps or x.itemsize != 2:
        return None
    if tokens > _MOST_TOKENS and len(weight) % 8 == 0:  # at other widths, cuBLAS is thrice as slow
        return None
    if x.shape[1] % 8:  # a tensor descriptor needs rows that are aligned to 16 bytes
        return None
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    tiles = tiling.choose(_TILINGS, tokens)
    arguments = {
        "x": padding.describe(x, tiles.rows, tiles.step),
        "weight": TensorDescriptor.from_tensor(weight, [tiles.columns, tiles.step]),
        "bias": bias,
    }
    return MatmulPlan(
        dense_product, arguments, x, len(weight), x.dtype, tiles, device_info.processors
    )


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def dense_product(
    partials, tokens, inputs, outputs, x, weight, bias,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """x and the weight are tensor descriptors, which give zeros beyond their edges."""
    row, column, first, stop = find_tile(tokens, inputs, outputs, ROWS, COLUMNS, STEP)
    # Those zeros are slow, so the last tile overlaps its neighbour, and stores the same bits.
    column = tl.maximum(0, tl.minimum(column, outputs - COLUMNS))
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    overlap.follow()
    for step in tl.range(first, stop, num_stages=STAGES):
        total = tl.dot(weight.load([column, step * STEP]), x.load([row, step * STEP]).T, total)
    finish(
        partials, total, bias, row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS), tokens,
        outputs,
    )  # fmt: skip
