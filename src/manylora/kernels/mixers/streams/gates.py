"""The kernels of `StreamOperations`."""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap
from manylora.kernels.cuda.values import activation, load_product


@overlap.waits
@triton.jit
def activate(
    out, shares, partials,
    COUNT: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    n = tl.arange(0, COLUMNS)
    overlap.wait_then_admit()
    x = load_product(partials, token * WIDTH + n, n < WIDTH) / COUNT
    tl.store(out + token * RANK + n, activation(x, "silu"), n < RANK)
    tl.store(shares + token * COUNT + n - RANK, 2 * tl.sigmoid(x), (n >= RANK) & (n < WIDTH))


@overlap.waits
@triton.jit
def blend(out, normed, partials, COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    overlap.wait_then_admit()
    total = tl.zeros((COLUMNS,), tl.float32)
    for stream in tl.static_range(COUNT):
        at = (token * COUNT + stream) * WIDTH + n
        gate = tl.sigmoid(load_product(partials, at, n < WIDTH))
        total += tl.load(normed + at, n < WIDTH, 0.0) * gate
    tl.store(out + token * WIDTH + n, total / COUNT, n < WIDTH)
