"""LoRA's two products. Programs stride over the host's items, and read ranks from adapters' tables.

When items are few, `shrink` splits the inputs, and the last split to finish adds the partial sums
in a fixed order, so every run gives the same bits.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import lora_items, overlap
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

PARTS = tl.constexpr(lora_items.PARTS)
ALIGNMENT = tl.constexpr(lora_items.RANK_ALIGNMENT)


@triton.jit
def find_low_rank(scratch, item, m):
    """Return the rows `m` of a tile's x A^T, and how far apart its parts are."""
    # Dividing and multiplying tells the compiler of the alignment.
    padded_rank = item.padded_rank // ALIGNMENT * ALIGNMENT
    start = item.scratch // ALIGNMENT * ALIGNMENT
    return scratch + start + m[:, None] * PARTS * padded_rank, padded_rank


@overlap.waits
@triton.jit(do_not_specialize=["site", "parts", "split_jobs"])
def shrink(
    x, arena, counts, items, scratch, partials, arrivals, site, parts, inputs, split_jobs,
    ROWS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """scratch = x A^T. The parts' ranks are taken as one list, so low ranks share a read of x."""
    jobs = load_item(counts, 0, COUNTS).items * parts
    splits = tl.minimum(SPLITS, tl.maximum(1, split_jobs // tl.maximum(jobs, 1)))
    share = tl.cdiv(tl.cdiv(inputs, splits), STEP) * STEP
    m = tl.arange(0, ROWS)
    k = tl.arange(0, STEP)
    for split_job in range(tl.program_id(0), jobs * splits, tl.num_programs(0)):
        job = split_job // splits
        split = split_job % splits
        item = load_item(items, job // parts, LORA)
        low_rank, padded_rank = find_low_rank(scratch, item, m)
        first_column = (item.chunk * parts + job % parts) * RANKS
        if first_column < parts * padded_rank:
            column = first_column + tl.arange(0, RANKS)
            part = column // padded_rank
            r = column % padded_rank
            entry = find_entry(arena, item.adapter, site + part)
            rank = tl.load(entry + RANK, part < parts, 0)
            a = find_tensor(arena, item.adapter, tl.load(entry + A, part < parts, 0)) + r * inputs
            overlap.wait_then_admit()
            if tl.max(rank - r) > 0:
                real = (m < item.size)[:, None]
                rows = x + item.token.to(tl.int64) * inputs + m[:, None] * inputs
                total = tl.zeros((ROWS, RANKS), tl.float32)
                for start in range(split * share, tl.minimum(inputs, (split + 1) * share), STEP):
                    inside = start + k < inputs
                    xs = tl.load(rows + k[None, :] + start, real & inside[None, :], 0.0)
                    is_stored = (r < rank)[None, :] & inside[:, None]
                    ws = tl.load(a[None, :] + k[:, None] + start, is_stored, 0.0)
                    total = tl.dot(xs, ws, total, input_precision="ieee")
                target = low_rank + column[None, :]
                mask = real & (column < parts * padded_rank)[None, :]
                if splits == 1:
                    tl.store(target, total, mask)
                else:
                    sums = partials + job * splits * ROWS * RANKS
                    _merge_splits(target, total, mask, sums, arrivals + job, split, splits, SPLITS)
    overlap.leave()


@triton.jit
def _merge_splits(target, total, mask, sums, arrivals, split, splits, SPLITS: tl.constexpr):
    """Store this split's partial sum. The last to arrive writes the sum of all to `target`."""
    ROWS: tl.constexpr = total.shape[0]
    RANKS: tl.constexpr = total.shape[1]
    sums += tl.arange(0, ROWS)[:, None] * RANKS + tl.arange(0, RANKS)[None, :]
    tl.store(sums + split * ROWS * RANKS, total, mask)
    tl.debug_barrier()
    if tl.atomic_add(arrivals, 1, sem="acq_rel") == splits - 1:
        tl.store(arrivals, 0)
        whole = tl.zeros((ROWS, RANKS), tl.float32)
        for other in tl.static_range(SPLITS):
            is_used = mask & (other < splits)
            whole += tl.load(sums + other * ROWS * RANKS, is_used, 0.0, cache_modifier=".cg")
        tl.store(target, whole, mask)


@triton.jit
def _share(item, lane, lanes, blocks):
    """Return a job's blocks of columns. The programs of all of a tile's items divide them."""
    share = item.chunk * lanes + lane
    shares = item.chunks * lanes
    return share * blocks // shares, (share + 1) * blocks // shares


@triton.jit
def _load_h(h, real, low, rank, RANKS: tl.constexpr):
    r = low + tl.arange(0, RANKS)[None, :]
    return tl.load(h + r, real & (r < tl.cdiv(rank, ALIGNMENT) * ALIGNMENT), 0.0)


@triton.jit
def _load_b(b, low, rank, stride, width, n, RANKS: tl.constexpr):
    r = low + tl.arange(0, RANKS)[:, None]
    return tl.load(b + r * stride + n, (r < rank) & (n < width), 0.0)


@triton.jit
def add_update(
    total, h, real, b, rank, stride, width, n, RANKS: tl.constexpr, STAGES: tl.constexpr
):
    """Return total + h B for the columns n, at any rank. h is one part of `find_low_rank`."""
    for low in tl.range(0, rank, RANKS, num_stages=STAGES):
        hs = _load_h(h, real, low, rank, RANKS)
        bs = _load_b(b, low, rank, stride, width, n, RANKS)
        total = tl.dot(hs, bs, total, input_precision="ieee")
    return total


@triton.jit
def _load_base(target, mask, n, width, arena, adapter, scale, bias, EXTRAS: tl.constexpr):
    """Return the base product, times the adapter's scale and plus its bias."""
    base = tl.load(target + n, mask, 0.0)
    if EXTRAS:
        base *= tl.load(find_floats(arena, adapter, scale) + n, (n < width) & (scale > 0), 1.0)
        base += tl.load(find_floats(arena, adapter, bias) + n, (n < width) & (bias > 0), 0.0)
    return base


@triton.jit
def _plus(base, update, y):
    """The update is rounded to the type of y first, which makes moving it between threads cheap."""
    return base.to(tl.float32) + update.to(y.dtype.element_ty)


@overlap.waits
@triton.jit(do_not_specialize=["site"])
def expand(
    y, arena, counts, items, scratch, site, width0, width1, width2, width3,
    ROWS: tl.constexpr, RANKS: tl.constexpr, LOOP_RANKS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr, ADD: tl.constexpr, EXTRAS: tl.constexpr,
):  # fmt: skip
    """y = scratch B, zeros included. With ADD, y = y * scale + bias + scratch B, where they exist.

    Up to RANKS, the scratch is read once for all columns. Higher ranks go LOOP_RANKS at a time.
    """
    count = load_item(counts, 0, COUNTS).items
    lanes = tl.maximum(1, tl.num_programs(0) // tl.maximum(count, 1))
    blocks = tl.cdiv(width0, COLUMNS) + tl.cdiv(width1, COLUMNS)
    blocks += tl.cdiv(width2, COLUMNS) + tl.cdiv(width3, COLUMNS)
    outputs = width0 + width1 + width2 + width3
    m = tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    overlap.admit_next()
    for job in range(tl.program_id(0), count * lanes, tl.num_programs(0)):
        item = load_item(items, job // lanes, LORA)
        adapter = item.adapter
        first, stop = _share(item, job % lanes, lanes, blocks)
        low_rank, padded_rank = find_low_rank(scratch, item, m)
        real = (m < item.size)[:, None]
        for part in range(PARTS):
            width = tl.where(part < 2, tl.where(part == 0, width0, width1), width2)
            width = tl.where(part == 3, width3, width)
            column = tl.where(part > 0, width0, 0) + tl.where(part > 1, width1, 0)
            column += tl.where(part > 2, width2, 0)
            start = tl.maximum(first, 0)
            end = tl.minimum(stop, tl.cdiv(width, COLUMNS))
            if start < end:
                entry = find_entry(arena, adapter, site + part)
                rank = tl.load(entry + RANK)
                b = find_tensor(arena, adapter, tl.load(entry + B))
                scale = tl.load(entry + SCALE)
                bias = tl.load(entry + BIAS)
                h = low_rank + part * padded_rank
                target = y + item.token.to(tl.int64) * outputs + column + m[:, None] * outputs
                overlap.wait()
                if rank > RANKS:
                    for block in range(start, end):
                        n = block * COLUMNS + columns
                        mask = real & (n < width)
                        if ADD:  # first, so that it arrives during the product
                            base = _load_base(
                                target, mask, n, width, arena, adapter, scale, bias, EXTRAS
                            )
                        update = tl.zeros((ROWS, COLUMNS), tl.float32)
                        update = add_update(
                            update, h, real, b, rank, width, width, n, LOOP_RANKS, STAGES
                        )
                        if ADD:
                            update = _plus(base, update, y)
                        tl.store(target + n, update, mask)
                # Without ADD, a site that the adapter leaves alone still needs its zeros.
                elif not ADD or rank + scale + bias > 0:
                    hs = _load_h(h, real, 0, rank, RANKS)
                    for block in tl.range(start, end, num_stages=STAGES):
                        n = block * COLUMNS + columns
                        mask = real & (n < width)
                        bs = _load_b(b, 0, rank, width, width, n, RANKS)
                        update = tl.dot(hs, bs, input_precision="ieee")
                        if ADD:
                            base = _load_base(
                                target, mask, n, width, arena, adapter, scale, bias, EXTRAS
                            )
                            update = _plus(base, update, y)
                        tl.store(target + n, update, mask)
            first -= tl.cdiv(width, COLUMNS)
            stop -= tl.cdiv(width, COLUMNS)
    overlap.leave()


@triton.jit(do_not_specialize=["site"])
def expand_and_activate(
    out, y, arena, counts, items, scratch, site, width,
    KIND: tl.constexpr, GATED: tl.constexpr, TWO_PARTS: tl.constexpr, ROWS: tl.constexpr,
    RANKS: tl.constexpr, LOOP_RANKS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """out = the activation of y + scratch B.

    The halves of a gated input are two parts, or one of twice the width.
    """
    count = load_item(counts, 0, COUNTS).items
    lanes = tl.maximum(1, tl.num_programs(0) // tl.maximum(count, 1))
    m = tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    stride = width * (1 + GATED - TWO_PARTS)
    for job in range(tl.program_id(0), count * lanes, tl.num_programs(0)):
        item = load_item(items, job // lanes, LORA)
        first, stop = _share(item, job % lanes, lanes, tl.cdiv(width, COLUMNS))
        real = (m < item.size)[:, None]
        rows = item.token.to(tl.int64) + m[:, None]
        source = y + rows * width * (1 + GATED)
        target = out + rows * width

        gate = find_entry(arena, item.adapter, site)
        gate_rank = tl.load(gate + RANK)
        gate_b = find_tensor(arena, item.adapter, tl.load(gate + B))
        gate_h, padded_rank = find_low_rank(scratch, item, m)
        up = find_entry(arena, item.adapter, site + TWO_PARTS)
        up_rank = tl.load(up + RANK)
        up_b = find_tensor(arena, item.adapter, tl.load(up + B)) + stride - width
        up_h = gate_h + TWO_PARTS * padded_rank

        if tl.maximum(gate_rank, up_rank) > RANKS:
            zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
            for block in range(first, stop):
                n = block * COLUMNS + columns
                mask = real & (n < width)
                gate_base = tl.load(source + n, mask, 0.0)
                if GATED:
                    up_base = tl.load(source + width + n, mask, 0.0)
                update = add_update(
                    zeros, gate_h, real, gate_b, gate_rank, stride, width, n, LOOP_RANKS, STAGES
                )
                x = activation(_plus(gate_base, update, y), KIND)
                if GATED:
                    update = add_update(
                        zeros, up_h, real, up_b, up_rank, stride, width, n, LOOP_RANKS, STAGES
                    )
                    x *= _plus(up_base, update, y)
                tl.store(target + n, x, mask)
        else:
            gate_hs = _load_h(gate_h, real, 0, gate_rank, RANKS)
            up_hs = _load_h(up_h, real, 0, up_rank, RANKS)
            for block in tl.range(first, stop, num_stages=STAGES):
                n = block * COLUMNS + columns
                mask = real & (n < width)
                bs = _load_b(gate_b, 0, gate_rank, stride, width, n, RANKS)
                update = tl.dot(gate_hs, bs, input_precision="ieee")
                x = activation(_plus(tl.load(source + n, mask, 0.0), update, y), KIND)
                if GATED:
                    bs = _load_b(up_b, 0, up_rank, stride, width, n, RANKS)
                    update = tl.dot(up_hs, bs, input_precision="ieee")
                    x *= _plus(tl.load(source + width + n, mask, 0.0), update, y)
                tl.store(target + n, x, mask)
