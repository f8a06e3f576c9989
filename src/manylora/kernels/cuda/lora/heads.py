"""A classifier's head for pooled rows of any adapters at once, so that launches do not grow with
their number.
"""

import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.entries import (
    BIAS,
    RANK,
    ROWS,
    SCALE,
    SIZE,
    A,
    B,
    find_entry,
    find_floats,
    find_tensor,
)
from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.interface import LinearWeights

LINES = tl.constexpr(16)
STEP = tl.constexpr(256)


@triton.jit
def _times(matrix, lines, height, x, inputs):
    """Those lines of a matrix times the vector x."""
    total = tl.zeros((LINES, STEP), tl.float32)
    for start in range(0, inputs, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        values = tl.load(
            matrix + lines[:, None] * inputs + k, (lines < height)[:, None] & (k < inputs), 0.0
        )
        total += values.to(tl.float32) * tl.load(x + k, k < inputs, 0.0)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["site", "outputs", "widest"])
def _project(out, x, weight, bias, arena, adapters, site, inputs, outputs, widest):
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * LINES + tl.arange(0, LINES)
    adapter = tl.load(adapters + row)
    vector = x + row * inputs
    entry = find_entry(arena, adapter, site)
    size = tl.load(entry + SIZE)
    rows = tl.load(entry + ROWS)
    rank = tl.load(entry + RANK)
    size = tl.where(size > 0, size, outputs)
    if rows > 0:
        y = _times(find_tensor(arena, adapter, rows), n, size, vector, inputs)
    else:
        y = _times(weight, n, outputs, vector, inputs)
    scale = tl.load(entry + SCALE)
    own_bias = tl.load(entry + BIAS)
    y *= tl.load(find_floats(arena, adapter, scale) + n, (n < size) & (scale > 0), 1.0)
    a = find_tensor(arena, adapter, tl.load(entry + A))
    b = find_tensor(arena, adapter, tl.load(entry + B))
    for low in range(0, rank, LINES):
        r = low + tl.arange(0, LINES)
        factors = tl.load(
            b + r[:, None] * size + n[None, :], (r < rank)[:, None] & (n < size)[None, :], 0.0
        )
        y += tl.sum(_times(a, r, rank, vector, inputs)[:, None] * factors, 0)
    y += tl.load(find_floats(arena, adapter, own_bias) + n, (n < size) & (own_bias > 0), 0.0)
    if bias is not None:
        y += tl.load(bias + n, (n < outputs) & (own_bias == 0), 0.0)
    tl.store(out + row * widest + n, y, n < widest)


def project(
    arena: Tensor,
    adapters: Tensor,
    x: Tensor,
    weights: LinearWeights,
    widest: int,
    launch: Launch = launch,
) -> Tensor:
    """Each row of x through its own adapter's head, in float32.

    `adapters` holds each row's start in the arena, and `widest` is the most outputs of any head.
    """
    weight = weights.weight.dense()
    out = x.new_empty(len(x), widest)
    launch(
        _project,
        grid=(len(x), triton.cdiv(widest, LINES.value)),
        out=out,
        x=x.contiguous(),
        weight=weight,
        bias=weights.bias,
        arena=arena,
        adapters=adapters,
        site=weights.site,
        inputs=x.shape[1],
        outputs=len(weight),
        widest=widest,
    )
    return out
