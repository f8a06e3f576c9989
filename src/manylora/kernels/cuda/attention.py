"""Paged attention: `decode` for spans of one token, split along the context, and `prefill` for longer ones."""

import triton
import triton.language as tl

from manylora.config import PAGE_TOKENS
from manylora.kernels.cuda import work
from manylora.kernels.cuda.entries import tanh

PAGE, ITEM = tl.constexpr(PAGE_TOKENS), tl.constexpr(work.ITEM)
LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # a finite start for the running maximum: rows with no key yet stay free of NaN


@triton.jit
def _accumulate(
    q,
    peak,
    mass,
    total,
    keys,
    values,
    stride,
    pages,
    start,
    stop,
    position,
    scale,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    REACH: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Online softmax over the keys from start to stop. Unless MASKED, every query sees all of them."""
    d = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        n = tl.multiple_of(first, PAGE) + tl.arange(0, KEYS)
        if pages is None:
            slot = n
        elif MASKED:
            slot = tl.load(pages + n // PAGE, n < stop, 0) * PAGE + n % PAGE
        else:
            slot = tl.load(pages + n // PAGE) * PAGE + n % PAGE
        at = slot.to(tl.int64)[:, None] * stride + d
        if MASKED or q.shape[1] != SIZE:
            mask = (n < stop)[:, None] & (d < SIZE)
            k, v = tl.load(keys + at, mask, 0.0), tl.load(values + at, mask, 0.0)
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        gain = scale * LOG2_E
        if SOFT_CAP is not None:
            scores, gain = tanh(scores * (scale / SOFT_CAP)), SOFT_CAP * LOG2_E
        if MASKED:
            distance = position - n[None, :]
            seen = n[None, :] < stop
            if CAUSAL:
                seen &= distance >= 0
            if REACH is not None:
                seen &= tl.abs(distance) <= REACH
            scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        weights = tl.exp2(scores * gain - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, total


@triton.jit
def prefill(
    out,
    qkv,
    keys,
    values,
    page_table,
    table_width,
    tiles,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CAUSAL: tl.constexpr,
    REACH: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One head of one tile of queries. Without a cache, keys and values are read from the span itself."""
    head, tile = tl.program_id(0) % HEADS, tiles + tl.program_id(0) // HEADS * ITEM
    token, size, row = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    position, length = tl.load(tile + 3), tl.load(tile + 4)
    if size == 0:
        return
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    m, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    mask = (m < size) & (d < SIZE)
    q = tl.load(qkv + token * WIDTH + head * SIZE + m * WIDTH + d, mask, 0.0)
    kv_head = head // (HEADS // KV_HEADS) * SIZE
    STRIDE: tl.constexpr = WIDTH if keys is None else KV_HEADS * SIZE
    if keys is None:
        own_keys = qkv + (token - position) * WIDTH + HEADS * SIZE + kv_head
        own_values, pages = own_keys + KV_HEADS * SIZE, None
    else:
        own_keys, own_values, pages = keys + kv_head, values + kv_head, page_table + row * table_width

    peak, mass = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    stop = position + size if CAUSAL else length
    # fmt: off
    if REACH is None:
        start = (position if CAUSAL else length) // KEYS * KEYS
        peak, mass, total = _accumulate(q, peak, mass, total, own_keys, own_values, STRIDE, pages, 0, start,
                                        position + m, scale, False, CAUSAL, REACH, SOFT_CAP, SIZE, KEYS)
    else:
        start, stop = tl.maximum(position - REACH, 0) // KEYS * KEYS, tl.minimum(stop, position + size + REACH)
    peak, mass, total = _accumulate(q, peak, mass, total, own_keys, own_values, STRIDE, pages, start, stop,
                                    position + m, scale, True, CAUSAL, REACH, SOFT_CAP, SIZE, KEYS)
    # fmt: on
    tl.store(out + (token * HEADS + head) * SIZE + m * HEADS * SIZE + d, total / mass[:, None], mask)


@triton.jit
def decode(
    out,
    qkv,
    keys,
    values,
    page_table,
    table_width,
    items,
    partials,
    arrivals,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    REACH: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MERGED: tl.constexpr,
):
    """The heads that share one KV head, over one piece of a context. The last piece to finish merges them all."""
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    item = items + index * ITEM
    token, pieces, row = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    position, piece = tl.load(item + 3), tl.load(item + 4)
    if pieces == 0:
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    g, d = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    mask = (g < GROUP)[:, None] & (d < SIZE)
    q = tl.load(qkv + (token * (HEADS + 2 * KV_HEADS) + kv_head * GROUP + g[:, None]) * SIZE + d, mask, 0.0)
    oldest = 0 if REACH is None else tl.maximum(position - REACH, 0) // KEYS * KEYS
    share = tl.cdiv(tl.cdiv(position + 1 - oldest, pieces), KEYS) * KEYS
    start = oldest + piece * share
    peak, mass = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    # fmt: off
    peak, mass, total = _accumulate(
        q, peak, mass, tl.zeros((QUERIES, PADDED), tl.float32), keys + kv_head * SIZE, values + kv_head * SIZE,
        KV_HEADS * SIZE, page_table + row * table_width, start, tl.minimum(start + share, position + 1), position,
        scale, True, False, REACH, SOFT_CAP, SIZE, KEYS,
    )
    # fmt: on
    target = out + (token * HEADS + kv_head * GROUP) * SIZE
    if pieces == 1:
        tl.store(target + g[:, None] * SIZE + d, total / mass[:, None], mask)
    else:
        RECORD: tl.constexpr = PADDED + 16
        first = (index - piece) * KV_HEADS + kv_head
        own = partials + ((first + piece * KV_HEADS) * GROUP + g) * RECORD
        tl.store(own[:, None] + d, total, (g < GROUP)[:, None])
        tl.store(own + PADDED, peak, g < GROUP)
        tl.store(own + PADDED + 1, mass, g < GROUP)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == pieces - 1:
            tl.store(arrivals + first, 0)
            _merge(
                target, partials + first * GROUP * RECORD, pieces, KV_HEADS, GROUP, GROUP_PADDED, SIZE, PADDED, MERGED
            )


@triton.jit
def _merge(
    target,
    partials,
    pieces,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MERGED: tl.constexpr,
):
    RECORD: tl.constexpr = PADDED + 16
    g, d = tl.arange(0, GROUP_PADDED), tl.arange(0, PADDED)
    peak, mass = tl.full((GROUP_PADDED,), FLOOR, tl.float32), tl.zeros((GROUP_PADDED,), tl.float32)
    total = tl.zeros((GROUP_PADDED, PADDED), tl.float32)
    for first in range(0, pieces, MERGED):
        p = first + tl.arange(0, MERGED)[:, None]
        records, real = partials + (p * KV_HEADS * GROUP + g[None, :]) * RECORD, (p < pieces) & (g < GROUP)[None, :]
        # Other programs wrote these, so they must come from the shared cache.
        peaks = tl.load(records + PADDED, real, FLOOR, cache_modifier=".cg")
        masses = tl.load(records + PADDED + 1, real, 0.0, cache_modifier=".cg")
        totals = tl.load(records[:, :, None] + d[None, None, :], real[:, :, None], 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak[None, :])
        mass = mass * decay + tl.sum(masses * weights, 0)
        total = total * decay[:, None] + tl.sum(totals * weights[:, :, None], 0)
        peak = new_peak
    mask = (g < GROUP)[:, None] & (d < SIZE)[None, :]
    tl.store(target + g[:, None] * SIZE + d[None, :], total / mass[:, None], mask)
