"""The adapters' part of the experts' products. It reads only the slices of A and B that a tile's pairs use.

The product of low rank stays in registers, so no buffer grows with the rank, and one graph serves any.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import INDEX, A, B, find_entry, find_tensor
from manylora.kernels.cuda.experts.routing import find_tile, load_tile

_NARROW, _WIDE = tl.constexpr(16), tl.constexpr(64)
"""Ranks that are taken at once."""


@triton.jit
def _pass(
    target, source, own, a, b, rank, adds,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """target = source A^T B for the first RANKS ranks, in the rows `own`. Unless `adds` is None, those keep theirs."""
    r = tl.arange(0, RANKS)[:, None]
    total = tl.zeros((own.shape[0], RANKS), tl.float32)
    for start in tl.range(0, INPUTS, STEP, num_stages=STAGES):
        k = start + tl.arange(0, STEP)[None, :]
        xs = tl.load(source + k, own & (k < INPUTS) & (rank > 0), 0.0)
        total = tl.dot(xs, tl.load(a + r * INPUTS + k, (r < rank) & (k < INPUTS), 0.0).T, total, input_precision="ieee")
    low = total.to(target.dtype.element_ty)
    for start in tl.range(0, WIDTH, COLUMNS, num_stages=STAGES):
        n = start + tl.arange(0, COLUMNS)[None, :]
        update = tl.dot(low, tl.load(b + r * WIDTH + n, (r < rank) & (n < WIDTH), 0.0), input_precision="ieee")
        if adds is not None:
            update += tl.load(target + n, adds & (n < WIDTH), 0.0)
        tl.store(target + n, update, own & (n < WIDTH))


@triton.jit(do_not_specialize=["site", "tokens"])
def update(
    out, x, arena, adapters, counts, pairs, site, tokens,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """out = x A^T B for the pairs whose token has an adapter. LANES programs take turns at a tile's adapters."""
    job = tl.program_id(0)
    part, lane = job % PARTS, job // PARTS % LANES
    expert, first = find_tile(counts, job // (PARTS * LANES), EXPERTS, PADDED, ROWS)
    if expert >= EXPERTS:
        return
    pair, real = load_tile(counts, pairs, tokens, expert, first, ROWS)
    source = x + (pair // TOP if BY_TOKEN else pair)[:, None] * INPUTS
    target = out + (pair[:, None] * PARTS + part) * WIDTH
    owners = tl.load(adapters + pair // TOP, real, 0)
    adapter, turn = tl.max(owners), tl.zeros((), tl.int32)
    while adapter > 0:
        if turn % LANES == lane:
            entry = find_entry(arena, adapter, site + part)
            index = tl.load(entry + INDEX)
            slices = find_tensor(arena, adapter, index).to(tl.pointer_type(tl.int32)) + expert * 3
            rank = tl.load(slices, index > 0, 0)
            a = (
                find_tensor(arena, adapter, tl.load(entry + A))
                + tl.load(slices + 1, index > 0, 0).to(tl.int64) * INPUTS
            )
            b = find_tensor(arena, adapter, tl.load(entry + B)) + tl.load(slices + 2, index > 0, 0).to(tl.int64) * WIDTH
            own = (owners == adapter)[:, None]
            if rank <= _NARROW:
                _pass(target, source, own, a, b, rank, None, INPUTS, WIDTH, _NARROW, STEP, COLUMNS, STAGES)
            else:
                for low in range(0, rank, _WIDE):
                    _pass(
                        target, source, own, a + low * INPUTS, b + low * WIDTH, rank - low, own & (low > 0),
                        INPUTS, WIDTH, _WIDE, STEP // 2, COLUMNS // 2, STAGES,
                    )  # fmt: skip
                    tl.debug_barrier()  # the next pass reads what other threads wrote
        adapter, turn = tl.max(tl.where(owners < adapter, owners, 0)), turn + 1
