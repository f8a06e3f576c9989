"""Rank-aware LoRA. Programs stride over work that the host lists, and ranks come from each adapter's table.

A tile is a few rows with one adapter. A unit is a tile and 16 of its ranks, so a large adapter is more units rather
than longer ones. `shrink` may split the inputs into partial sums, which `expand` adds in a fixed order: no atomics,
no zeroing, and the same bits on every run.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import work
from manylora.kernels.cuda.entries import BIAS, RANK, SCALE, A, B, find_entry, find_floats, find_tensor

CHUNK, PARTS = tl.constexpr(work.RANK_CHUNK), tl.constexpr(work.PARTS)
ITEM = tl.constexpr(work.ITEM)


@triton.jit(do_not_specialize=["site", "parts"])
def shrink(x, arena, counts, units, scratch, site, parts, inputs, ROWS: tl.constexpr, STEP: tl.constexpr):
    """scratch = x A^T, for each unit, part and split."""
    splits = tl.load(counts + 2)
    share = tl.cdiv(tl.cdiv(inputs, splits), STEP) * STEP
    m, r, k = tl.arange(0, ROWS), tl.arange(0, CHUNK), tl.arange(0, STEP)
    for job in range(tl.program_id(0), tl.load(counts + 1) * parts * splits, tl.num_programs(0)):
        part, split = job % parts, job // parts % splits
        unit = units + job // (parts * splits) * ITEM
        token, size, adapter = tl.load(unit), tl.load(unit + 1), tl.load(unit + 2)
        place, low = tl.load(unit + 3), tl.load(unit + 4)
        entry = find_entry(arena, adapter, site + part)
        rank, offset = tl.load(entry + RANK), tl.load(entry + A)
        if low < rank:
            rows = x + token.to(tl.int64) * inputs + m[:, None] * inputs + k[None, :]
            a = find_tensor(arena, adapter, offset) + (low + r)[None, :] * inputs + k[:, None]
            total = tl.zeros((ROWS, CHUNK), tl.float32)
            for start in range(split * share, tl.minimum(inputs, (split + 1) * share), STEP):
                inside = start + k < inputs
                xs = tl.load(rows + start, (m < size)[:, None] & inside[None, :], 0.0)
                ws = tl.load(a + start, (low + r < rank)[None, :] & inside[:, None], 0.0)
                total = tl.dot(xs, ws, total, input_precision="ieee")
            at = (((place + m) * PARTS + part) * splits + split) * CHUNK
            tl.store(scratch + at[:, None] + r[None, :], total, (m < size)[:, None])


@triton.jit
def low_rank_product(scratch, b, at, real, rank, size, splits, width, n, inside, SPLITS: tl.constexpr):
    """One tile's update to the columns n of one part. `at` is each row's place in the scratch."""
    r = tl.arange(0, CHUNK)
    total = tl.zeros((at.shape[0], n.shape[0]), tl.float32)
    for low in range(0, rank, CHUNK):
        ws = tl.load(b + (low + r)[:, None] * width + n[None, :], (low + r < rank)[:, None] & inside[None, :], 0.0)
        partial = scratch + ((at + low // CHUNK * size * PARTS) * splits * CHUNK)[:, None] + r[None, :]
        h = tl.load(partial, real[:, None], 0.0)
        for split in tl.static_range(1, SPLITS):
            h += tl.load(partial + split * CHUNK, real[:, None] & (split < splits), 0.0)
        total = tl.dot(h.to(ws.dtype), ws, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["site"])
def expand(
    y,
    arena,
    counts,
    tiles,
    scratch,
    site,
    width0,
    width1,
    width2,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    ADD: tl.constexpr,
    EXTRAS: tl.constexpr,
):
    """y = scratch B for every tile, zeros included; or with ADD, y = y * scale + bias + scratch B where they exist."""
    splits = tl.load(counts + 2)
    stop0 = tl.cdiv(width0, COLUMNS)
    stop1 = stop0 + tl.cdiv(width1, COLUMNS)
    blocks = stop1 + tl.cdiv(width2, COLUMNS)
    outputs = width0 + width1 + width2
    m = tl.arange(0, ROWS)
    for job in range(tl.program_id(0), tl.load(counts) * blocks, tl.num_programs(0)):
        block, tile = job % blocks, tiles + job // blocks * ITEM
        token, size, adapter, place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
        second, third = block >= stop0, block >= stop1
        part = second.to(tl.int32) + third.to(tl.int32)
        width = tl.where(third, width2, tl.where(second, width1, width0))
        column = tl.where(third, width0 + width1, tl.where(second, width0, 0))
        n = (block - tl.where(third, stop1, tl.where(second, stop0, 0))) * COLUMNS + tl.arange(0, COLUMNS)
        entry = find_entry(arena, adapter, site + part)
        rank, b = tl.load(entry + RANK), find_tensor(arena, adapter, tl.load(entry + B))
        real, inside = m < size, n < width
        target = y + token.to(tl.int64) * outputs + column + m[:, None] * outputs + n[None, :]
        mask = real[:, None] & inside[None, :]
        if EXTRAS:
            scale, bias = tl.load(entry + SCALE), tl.load(entry + BIAS)
            mask &= rank + scale + bias > 0
        elif ADD:
            mask &= rank > 0
        if ADD:
            base = tl.load(target, mask, 0.0)
        at = (place + m) * PARTS + part
        total = low_rank_product(scratch, b, at, real, rank, size, splits, width, n, inside, SPLITS)
        if EXTRAS:
            total += base * tl.load(find_floats(arena, adapter, scale) + n, inside & (scale > 0), 1.0)[None, :]
            total += tl.load(find_floats(arena, adapter, bias) + n, inside & (bias > 0), 0.0)[None, :]
        elif ADD:
            total += base
        tl.store(target, total, mask)
