"""Rank-aware LoRA. Programs stride over work that the host lists, and ranks come from each
adapter's table.

A tile is a few rows with one adapter. An item is a tile and 16 of its ranks, so a large adapter is
more items rather than longer ones. When items are few, `shrink` splits the inputs, and the last
split to finish adds the partial sums in a fixed order, so every run gives the same bits.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap, work
from manylora.kernels.cuda.entries import (
    BIAS,
    COUNTS,
    LORA,
    RANK,
    SCALE,
    A,
    B,
    find_entry,
    find_floats,
    find_tensor,
    load_item,
)
from manylora.kernels.cuda.values import activation

CHUNK = tl.constexpr(work.RANK_CHUNK)
PARTS = tl.constexpr(work.PARTS)
SPLITS = tl.constexpr(work.MOST_SPLITS)


@overlap.waits
@triton.jit(do_not_specialize=["site", "parts"])
def shrink(
    x,
    arena,
    counts,
    items,
    scratch,
    partials,
    arrivals,
    site,
    parts,
    inputs,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """scratch = x A^T, for each item and part."""
    listed = load_item(counts, 0, COUNTS)
    count, splits = listed.items, listed.splits
    share = tl.cdiv(tl.cdiv(inputs, splits), STEP) * STEP
    m, r, k = tl.arange(0, ROWS), tl.arange(0, CHUNK), tl.arange(0, STEP)
    overlap.follow()
    for job in range(tl.program_id(0), count * parts * splits, tl.num_programs(0)):
        part, split = job % parts, job // parts % splits
        item = load_item(items, job // (parts * splits), LORA)
        token, size, adapter, low = item.token, item.size, item.adapter, item.chunk * CHUNK
        scratch_row = item.scratch_row + item.chunk * size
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
            real, target = (m < size)[:, None], low_rank(scratch, scratch_row, m, part)
            if splits == 1:
                tl.store(target, total, real)
            else:
                pair = job // (parts * splits) * PARTS + part
                sums = partials + pair * splits * ROWS * CHUNK + m[:, None] * CHUNK + r[None, :]
                tl.store(sums + split * ROWS * CHUNK, total, real)
                tl.debug_barrier()
                if tl.atomic_add(arrivals + pair, 1, sem="acq_rel") == splits - 1:
                    tl.store(arrivals + pair, 0)
                    whole = tl.zeros((ROWS, CHUNK), tl.float32)
                    for other in tl.static_range(SPLITS):
                        whole += tl.load(
                            sums + other * ROWS * CHUNK,
                            real & (other < splits),
                            0.0,
                            cache_modifier=".cg",
                        )
                    tl.store(target, whole, real)


@triton.jit
def low_rank(scratch, scratch_row, m, part):
    """Pointers to one chunk of x A^T, for rows `m` of a tile. `shrink` writes it there."""
    return (
        scratch + ((scratch_row + m[:, None]) * PARTS + part) * CHUNK + tl.arange(0, CHUNK)[None, :]
    )


@triton.jit
def _share(items, job, lanes, blocks):
    """A job's tile and its blocks of columns.

    All the programs of a tile's items divide the columns among them.
    """
    item = load_item(items, job // lanes, LORA)
    share, shares = item.chunk * lanes + job % lanes, item.chunks * lanes
    first, stop = share * blocks // shares, (share + 1) * blocks // shares
    return item.token, item.size, item.adapter, item.scratch_row, first, stop


@triton.jit
def load_b(b, low, rank, stride, width, n):
    r = low + tl.arange(0, CHUNK)[:, None]
    return tl.load(b + r * stride + n, (r < rank) & (n < width), 0.0)


@triton.jit
def _long_update(
    scratch, scratch_row, size, m, part, b, rank, stride, width, n, STAGES: tl.constexpr
):
    """scratch B for the columns n, at any rank.

    Up to one chunk, kernels keep the scratch in registers instead.
    """
    update = tl.zeros((m.shape[0], n.shape[1]), tl.float32)
    for low in tl.range(0, rank, CHUNK, num_stages=STAGES):
        h = tl.load(
            low_rank(scratch, scratch_row + low // CHUNK * size, m, part), (m < size)[:, None], 0.0
        )
        update = tl.dot(h, load_b(b, low, rank, stride, width, n), update, input_precision="ieee")
    return update


@triton.jit
def _plus(source, update, real, n, width):
    return tl.load(source + n, real & (n < width), 0.0).to(tl.float32) + update.to(
        source.dtype.element_ty
    )


@triton.jit
def _store(
    target,
    update,
    mask,
    n,
    width,
    arena,
    adapter,
    scale,
    bias,
    ADD: tl.constexpr,
    EXTRAS: tl.constexpr,
):
    mask &= n < width
    if ADD:
        base = tl.load(target + n, mask, 0.0).to(tl.float32)
        if EXTRAS:
            base *= tl.load(find_floats(arena, adapter, scale) + n, (n < width) & (scale > 0), 1.0)
            base += tl.load(find_floats(arena, adapter, bias) + n, (n < width) & (bias > 0), 0.0)
        update = update.to(target.dtype.element_ty) + base
    tl.store(target + n, update, mask)


@overlap.waits
@triton.jit(do_not_specialize=["site"])
def expand(
    y, arena, counts, items, scratch, site, width0, width1, width2, width3,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, ADD: tl.constexpr,
    EXTRAS: tl.constexpr,
):  # fmt: skip
    """y = scratch B for every tile, zeros included; or with ADD, y = y * scale + bias + scratch B
    where they exist.
    """
    count = load_item(counts, 0, COUNTS).items
    lanes = tl.maximum(1, tl.num_programs(0) // tl.maximum(count, 1))
    blocks = (
        tl.cdiv(width0, COLUMNS)
        + tl.cdiv(width1, COLUMNS)
        + tl.cdiv(width2, COLUMNS)
        + tl.cdiv(width3, COLUMNS)
    )
    outputs = width0 + width1 + width2 + width3
    m, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    overlap.admit_next()
    for job in range(tl.program_id(0), count * lanes, tl.num_programs(0)):
        token, size, adapter, scratch_row, first, stop = _share(items, job, lanes, blocks)
        overlap.wait()
        real = (m < size)[:, None]
        for part in range(PARTS):
            width = tl.where(
                part == 0, width0, tl.where(part == 1, width1, tl.where(part == 2, width2, width3))
            )
            column = (
                tl.where(part > 0, width0, 0)
                + tl.where(part > 1, width1, 0)
                + tl.where(part > 2, width2, 0)
            )
            start, end = tl.maximum(first, 0), tl.minimum(stop, tl.cdiv(width, COLUMNS))
            if start < end:
                entry = find_entry(arena, adapter, site + part)
                rank, b = tl.load(entry + RANK), find_tensor(arena, adapter, tl.load(entry + B))
                scale, bias = tl.load(entry + SCALE), tl.load(entry + BIAS)
                target = y + token.to(tl.int64) * outputs + column + m[:, None] * outputs
                if rank > CHUNK:
                    for block in range(start, end):
                        n = block * COLUMNS + columns
                        update = _long_update(
                            scratch, scratch_row, size, m, part, b, rank, width, width, n, STAGES
                        )
                        _store(
                            target, update, real, n, width, arena, adapter, scale, bias, ADD, EXTRAS
                        )
                # With ADD, a site that the adapter leaves alone is skipped. Without, it gets zeros.
                elif rank + scale + bias >= ADD:
                    h = tl.load(low_rank(scratch, scratch_row, m, part), real & (rank > 0), 0.0)
                    for block in tl.range(start, end, num_stages=STAGES):
                        n = block * COLUMNS + columns
                        update = tl.dot(
                            h, load_b(b, 0, rank, width, width, n), input_precision="ieee"
                        )
                        _store(
                            target, update, real, n, width, arena, adapter, scale, bias, ADD, EXTRAS
                        )
            first -= tl.cdiv(width, COLUMNS)
            stop -= tl.cdiv(width, COLUMNS)
    overlap.leave()


@triton.jit(do_not_specialize=["site"])
def expand_and_activate(
    out, y, arena, counts, items, scratch, site, width,
    KIND: tl.constexpr, GATED: tl.constexpr, TWO_PARTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """out = the activation of y + scratch B. The halves of a gated input are two parts, or one of
    twice the width.
    """
    count = load_item(counts, 0, COUNTS).items
    lanes = tl.maximum(1, tl.num_programs(0) // tl.maximum(count, 1))
    m, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    stride = width * (1 + GATED - TWO_PARTS)
    for job in range(tl.program_id(0), count * lanes, tl.num_programs(0)):
        token, size, adapter, scratch_row, first, stop = _share(
            items, job, lanes, tl.cdiv(width, COLUMNS)
        )
        real, rows = (m < size)[:, None], token.to(tl.int64) + m[:, None]
        gate, up = find_entry(arena, adapter, site), find_entry(arena, adapter, site + TWO_PARTS)
        gate_rank, gate_b = tl.load(gate + RANK), find_tensor(arena, adapter, tl.load(gate + B))
        up_rank, up_b = (
            tl.load(up + RANK),
            find_tensor(arena, adapter, tl.load(up + B)) + stride - width,
        )
        source, target = y + rows * width * (1 + GATED), out + rows * width
        if tl.maximum(gate_rank, up_rank) > CHUNK:
            for block in range(first, stop):
                n = block * COLUMNS + columns
                x = _long_update(
                    scratch, scratch_row, size, m, 0, gate_b, gate_rank, stride, width, n, STAGES
                )
                x = activation(_plus(source, x, real, n, width), KIND)
                if GATED:
                    other = _long_update(
                        scratch,
                        scratch_row,
                        size,
                        m,
                        TWO_PARTS,
                        up_b,
                        up_rank,
                        stride,
                        width,
                        n,
                        STAGES,
                    )
                    x *= _plus(source + width, other, real, n, width)
                tl.store(target + n, x, real & (n < width))
        else:
            gate_h = tl.load(low_rank(scratch, scratch_row, m, 0), real & (gate_rank > 0), 0.0)
            up_h = tl.load(low_rank(scratch, scratch_row, m, TWO_PARTS), real & (up_rank > 0), 0.0)
            for block in tl.range(first, stop, num_stages=STAGES):
                n = block * COLUMNS + columns
                x = tl.dot(
                    gate_h, load_b(gate_b, 0, gate_rank, stride, width, n), input_precision="ieee"
                )
                x = activation(_plus(source, x, real, n, width), KIND)
                if GATED:
                    other = tl.dot(
                        up_h, load_b(up_b, 0, up_rank, stride, width, n), input_precision="ieee"
                    )
                    x *= _plus(source + width, other, real, n, width)
                tl.store(target + n, x, real & (n < width))
