"""The adapters' part of the experts' products.

Kernels read only the slices of A and B that a tile's pairs use. `update` does it whole, beside the
base product. The product of low rank stays in its registers, so no buffer grows with the rank, and
one graph serves any. In the largest steps, writing and reading that update costs more than
computing it: there `shrink` stops at low rank, and the base product finishes with `add_expansion`.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap
from manylora.kernels.cuda.entries import INDEX, A, B, find_entry, find_tensor
from manylora.kernels.cuda.experts.routing import find_tile, load_tile

NARROW = tl.constexpr(16)
WIDE = tl.constexpr(64)
"""Ranks that are taken at once."""


@triton.constexpr_function
def _narrowed(size):
    """A tile's other side where it has WIDE ranks, so that it takes no more shared memory."""
    return min(size // 2, 64)


@triton.jit
def _find_slices(arena, adapter, site, expert, INPUTS: tl.constexpr, WIDTH: tl.constexpr):
    """An expert's rank, and its rows of A and B."""
    entry = find_entry(arena, adapter, site)
    index = tl.load(entry + INDEX)
    slices = find_tensor(arena, adapter, index).to(tl.pointer_type(tl.int32)) + expert * 3
    a = (
        find_tensor(arena, adapter, tl.load(entry + A))
        + tl.load(slices + 1, index > 0, 0).to(tl.int64) * INPUTS
    )
    b = (
        find_tensor(arena, adapter, tl.load(entry + B))
        + tl.load(slices + 2, index > 0, 0).to(tl.int64) * WIDTH
    )
    return tl.load(slices, index > 0, 0), a, b


@triton.jit
def _next_adapter(owners, adapter):
    return tl.max(tl.where(owners < adapter, owners, 0))


@triton.jit
def _shrink(
    source, own, rows, used, INPUTS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr
):
    """The source's rows `own`, times those of A's `rows` that are `used`."""
    total = tl.zeros((own.shape[0], rows.shape[0]), tl.float32)
    for start in tl.range(0, INPUTS, STEP, num_stages=STAGES):
        k = start + tl.arange(0, STEP)[None, :]
        xs = tl.load(source + k, own & (k < INPUTS), 0.0)
        total = tl.dot(
            xs, tl.load(rows + k, used & (k < INPUTS), 0.0).T, total, input_precision="ieee"
        )
    return total


@triton.jit
def _pass(
    target, source, own, a, b, rank, adds,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """target = source A^T B for the first RANKS ranks, in the rows `own`.

    If `adds` is given, the rows that it marks are added to, not overwritten.
    """
    r = tl.arange(0, RANKS)[:, None]
    low = _shrink(source, own & (rank > 0), a + r * INPUTS, r < rank, INPUTS, STEP, STAGES).to(
        target.dtype.element_ty
    )
    for start in tl.range(0, WIDTH, COLUMNS, num_stages=STAGES):
        n = start + tl.arange(0, COLUMNS)[None, :]
        update = tl.dot(
            low, tl.load(b + r * WIDTH + n, (r < rank) & (n < WIDTH), 0.0), input_precision="ieee"
        )
        if adds is not None:
            update += tl.load(target + n, adds & (n < WIDTH), 0.0)
        tl.store(target + n, update, own & (n < WIDTH))


@overlap.waits
@triton.jit(do_not_specialize=["site", "tokens"])
def update(
    out, x, arena, adapters, counts, pairs, site, tokens,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    """out = x A^T B for the pairs whose token has an adapter.

    LANES programs take turns at a tile's adapters. Without `counts`, each pair is a tile, and
    `pairs` has its expert.
    """
    job = tl.program_id(0)
    part = job % PARTS
    lane = job // PARTS % LANES
    overlap.follow()
    tile = job // (PARTS * LANES)
    if counts is None:
        expert = tl.load(pairs + tile)
        pair = tile + tl.zeros((ROWS,), tl.int64)
        real = tl.arange(0, ROWS) == 0
    else:
        expert, first = find_tile(counts, tile, EXPERTS, PADDED, ROWS)
        if expert >= EXPERTS:
            return
        pair, real = load_tile(counts, pairs, tokens, expert, first, ROWS)
    source = x + (pair // TOP if BY_TOKEN else pair)[:, None] * INPUTS
    target = out + (pair[:, None] * PARTS + part) * WIDTH
    owners = tl.load(adapters + pair // TOP, real, 0)
    adapter = tl.max(owners)
    turn = tl.zeros((), tl.int32)
    while adapter > 0:
        if turn % LANES == lane:
            rank, a, b = _find_slices(arena, adapter, site + part, expert, INPUTS, WIDTH)
            own = (owners == adapter)[:, None]
            if rank <= NARROW:
                _pass(
                    target, source, own, a, b, rank, None, INPUTS, WIDTH, NARROW, STEP, COLUMNS,
                    STAGES,
                )  # fmt: skip
            else:
                for low in range(0, rank, WIDE):
                    _pass(
                        target, source, own, a + low * INPUTS, b + low * WIDTH, rank - low,
                        own & (low > 0),
                        INPUTS, WIDTH, WIDE, _narrowed(STEP), _narrowed(COLUMNS), STAGES,
                    )  # fmt: skip
                    tl.debug_barrier()  # the next pass reads what other threads wrote
        adapter = _next_adapter(owners, adapter)
        turn += 1


@triton.jit(do_not_specialize=["site", "tokens"])
def shrink(
    out, x, arena, adapters, counts, pairs, site, tokens, ranks,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """out [pairs, PARTS, ranks] = x A^T. The gate and up share one pass over x for every NARROW
    ranks.
    """
    expert, first = find_tile(counts, tl.program_id(0), EXPERTS, PADDED, ROWS)
    if expert >= EXPERTS:
        return
    pair, real = load_tile(counts, pairs, tokens, expert, first, ROWS)
    source = x + (pair // TOP if BY_TOKEN else pair)[:, None] * INPUTS
    part = tl.arange(0, PARTS * NARROW) // NARROW
    r = tl.arange(0, PARTS * NARROW) % NARROW
    target = out + (pair[:, None] * PARTS + part[None, :]) * ranks + r[None, :]
    owners = tl.load(adapters + pair // TOP, real, 0)
    adapter = tl.max(owners)
    while adapter > 0:
        rank, a, _ = _find_slices(arena, adapter, site + part, expert, INPUTS, 0)
        own = (owners == adapter)[:, None]
        for low in range(0, tl.max(rank), NARROW):
            rows = (a + (low + r) * INPUTS)[:, None]
            used = (low + r < rank)[:, None]
            tl.store(target + low, _shrink(source, own, rows, used, INPUTS, STEP, STAGES), own)
        adapter = _next_adapter(owners, adapter)


@triton.jit
def _expand(total, shrunk, own, arena, adapter, site, expert, n, WIDTH: tl.constexpr):
    rank, _, b = _find_slices(arena, adapter, site, expert, 0, WIDTH)
    for low in tl.range(0, rank, NARROW, num_stages=1):
        r = low + tl.arange(0, NARROW)
        rows = tl.load(
            b + r[:, None] * WIDTH + n[None, :], (r < rank)[:, None] & (n < WIDTH)[None, :], 0.0
        )
        total = tl.dot(tl.load(shrunk + r[None, :], own, 0.0), rows, total, input_precision="ieee")
    return total


@triton.jit
def add_expansion(
    total, up, shrunk, ranks, owners, arena, site, expert, n, WIDTH: tl.constexpr,
    GATED: tl.constexpr,
):  # fmt: skip
    """A tile of the base product, and of up's if GATED, plus what `shrink` left for its rows times
    their B.
    """
    adapter = tl.max(owners)
    while adapter > 0:
        own = (owners == adapter)[:, None]
        total = _expand(total, shrunk, own, arena, adapter, site, expert, n, WIDTH)
        if GATED:
            up = _expand(up, shrunk + ranks, own, arena, adapter, site + 1, expert, n, WIDTH)
        adapter = _next_adapter(owners, adapter)
    return total, up
