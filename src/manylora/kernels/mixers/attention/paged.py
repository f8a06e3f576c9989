"""Paged attention: `prefill` for long spans, and `decode` and `verify`, which split the context."""

import triton
import triton.language as tl

from manylora.config.engine import PAGE_TOKENS
from manylora.kernels.cuda import e4m3, overlap
from manylora.kernels.cuda.entries import load_item
from manylora.kernels.cuda.values import tanh
from manylora.kernels.mixers.attention.lists import DecodeItem, MergeItem, PrefillItem, VerifyItem

PAGE = tl.constexpr(PAGE_TOKENS)
DECODE = tl.constexpr(DecodeItem)
PREFILL = tl.constexpr(PrefillItem)
VERIFY = tl.constexpr(VerifyItem)
MERGE = tl.constexpr(MergeItem)
LOG2_E = tl.constexpr(1.4426950408889634)
# A finite start for the running maximum: rows with no key yet stay free of NaN.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def _accumulate(
    q, row_max, row_sum, acc, keys, values, stride, pages, oldest, start, stop, position, last_key,
    scale, MASKED: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Online softmax over the keys from start to stop. Unless MASKED, every query sees all of them.

    Pages before the `oldest` key may be another sequence's, and a mask on the scores would not hide
    a NaN there.
    """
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
            if WINDOW is not None:
                mask &= (n >= oldest)[:, None]
            k, v = tl.load(keys + at, mask, 0.0), tl.load(values + at, mask, 0.0)
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
        k, v = e4m3.from_cache(k, q), e4m3.from_cache(v, q)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        # The scores stay unscaled: `gain` joins the exponent below, which saves a pass over them.
        gain = scale * LOG2_E
        if SOFT_CAP is not None:
            scores, gain = tanh(scores * (scale / SOFT_CAP)), SOFT_CAP * LOG2_E
        if MASKED:
            distance = position - n[None, :]
            seen = n[None, :] < stop
            if CAUSAL:
                seen &= n[None, :] <= last_key
            else:
                distance = tl.abs(distance)
            if WINDOW is not None:
                seen &= distance <= WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * gain)
        weights = tl.exp2(scores * gain - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        row_max = new_max
    return row_max, row_sum, acc


@triton.jit
def _start(sinks, heads, real, ROWS: tl.constexpr):
    """The running maximum and sum before any key. A sink counts as a key whose value is zero."""
    row_max, row_sum = tl.full((ROWS,), FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        row_max = tl.where(real, tl.load(sinks + heads, real, 0.0) * LOG2_E, row_max)
        row_sum = tl.where(real, 1.0, row_sum)
    return row_max, row_sum


@triton.jit
def _finish(target, acc, row_sum, queries, mask, SIZE: tl.constexpr, GATED: tl.constexpr):
    y = acc / row_sum[:, None]
    if GATED:
        y *= tl.sigmoid(tl.load(queries + SIZE, mask, 0.0).to(tl.float32))
    tl.store(target, y, mask)


@overlap.waits
@triton.jit
def prefill(
    out, qkv, keys, values, page_table, table_width, sinks, scale, tiles, seeds, last_keys,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GATED: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One head of one of the PARTS of a listed tile.

    Without a cache, keys and values are read from the span itself. If the tile has `seen` keys,
    `out` already holds the attention over those, and `seeds` the log of its denominator. If they
    include the tile's own tokens, `out` is complete, and nothing is left to do.
    """
    overlap.admit_next()
    head, skipped = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % PARTS * QUERIES
    tile = load_item(tiles, tl.program_id(0) // (HEADS * PARTS), PREFILL)
    token, position = tile.token.to(tl.int64) + skipped, tile.position + skipped
    size = tl.minimum(tile.size - skipped, QUERIES)
    seen = 0 if seeds is None else tile.seen
    if (size <= 0) | (seen > position):
        overlap.leave()
        return
    m, d = tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    mask = (m < size) & (d < SIZE)
    queries = qkv + token * WIDTH + head * (1 + GATED) * SIZE + m * WIDTH + d
    overlap.wait()
    q = tl.load(queries, mask, 0.0)
    kv_head = head // (HEADS // KV_HEADS) * SIZE
    STRIDE: tl.constexpr = WIDTH if keys is None else KV_HEADS * SIZE
    if keys is None:
        own_keys = qkv + (token - position) * WIDTH + HEADS * (1 + GATED) * SIZE + kv_head
        own_values, pages = own_keys + KV_HEADS * SIZE, None
    else:
        own_keys, own_values, pages = (
            keys + kv_head,
            values + kv_head,
            page_table + tile.row * table_width,
        )

    row_max, row_sum = _start(sinks, head, head >= 0, QUERIES)
    acc = tl.zeros((QUERIES, PADDED), tl.float32)
    target = out + (token * HEADS + head) * SIZE
    if seeds is not None and seen > 0:
        acc = tl.load(target + m * HEADS * SIZE + d, mask, 0.0).to(tl.float32)
        row_max = tl.load(seeds + (token + tl.arange(0, QUERIES)) * HEADS + head) * LOG2_E
        row_sum += 1
    stop = position + size if CAUSAL else tile.length
    last_key = position + m
    if last_keys is not None:  # they are zeros in a step without images
        last_key = tl.maximum(last_key, tl.load(last_keys + token + m, m < size, 0))
        stop = tl.max(tl.where(m < size, last_key, 0)) + 1
    if WINDOW is None:
        oldest, start = 0, (position if CAUSAL else tile.length) // KEYS * KEYS
        row_max, row_sum, acc = _accumulate(
            q, row_max, row_sum, acc, own_keys, own_values, STRIDE, pages, oldest, seen, start,
            position + m, last_key, scale,
            False, CAUSAL, WINDOW, SOFT_CAP, SIZE, KEYS,
        )  # fmt: skip
    else:
        oldest = tl.maximum(position - WINDOW, 0)
        start = oldest // KEYS * KEYS
        if not CAUSAL:
            stop = tl.minimum(stop, position + size + WINDOW)
    row_max, row_sum, acc = _accumulate(
        q, row_max, row_sum, acc, own_keys, own_values, STRIDE, pages, oldest, start, stop,
        position + m, last_key, scale,
        True, CAUSAL, WINDOW, SOFT_CAP, SIZE, KEYS,
    )  # fmt: skip
    _finish(target + m * HEADS * SIZE + d, acc, row_sum, queries, mask, SIZE, GATED)


STATISTICS = tl.constexpr(16)
"""Floats after each head's partial result, which hold its softmax's statistics and align it."""


@overlap.waits
@triton.jit
def decode(
    out, qkv, keys, values, page_table, table_width, sinks, scale, items, partials, arrivals,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GATED: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, GROUP_PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """The heads that share one KV head, over one split of a context.

    With `arrivals`, the last split to finish merges them all. Without, that is left to `merge`.
    """
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    item = load_item(items, index, DECODE)
    token, position, split, splits = item.token.to(tl.int64), item.position, item.split, item.splits
    if splits == 0:
        overlap.leave()
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    g, d = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    mask = (g < GROUP)[:, None] & (d < SIZE)
    first_query = qkv + token * WIDTH + kv_head * GROUP * (1 + GATED) * SIZE
    queries = first_query + g[:, None] * (1 + GATED) * SIZE + d
    oldest = 0 if WINDOW is None else tl.maximum(position - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(position + 1 - oldest // KEYS * KEYS, splits), KEYS) * KEYS
    start = oldest // KEYS * KEYS + split * share
    stop, pages = tl.minimum(start + share, position + 1), page_table + item.row * table_width
    overlap.wait()
    row_max, row_sum = _start(sinks, kv_head * GROUP + g, (g < GROUP) & (split == 0), QUERIES)
    row_max, row_sum, acc = _accumulate(
        tl.load(queries, mask, 0.0), row_max, row_sum, tl.zeros((QUERIES, PADDED), tl.float32),
        keys + kv_head * SIZE,
        values + kv_head * SIZE, KV_HEADS * SIZE, pages, oldest, start, stop, position, position,
        scale, True, False, WINDOW, SOFT_CAP, SIZE, KEYS,
    )  # fmt: skip
    overlap.admit_next()  # only now, for the reason that `wait_then_admit` gives
    target = out + (token * HEADS + kv_head * GROUP) * SIZE
    if splits == 1:
        _finish(target + g[:, None] * SIZE + d, acc, row_sum, queries, mask, SIZE, GATED)
    else:
        RECORD: tl.constexpr = PADDED + STATISTICS
        first = (index - split) * KV_HEADS + kv_head
        own = partials + ((first + split * KV_HEADS) * GROUP + g) * RECORD
        tl.store(own[:, None] + d, acc, (g < GROUP)[:, None])
        tl.store(own + PADDED, row_max, g < GROUP)
        tl.store(own + PADDED + 1, row_sum, g < GROUP)
        if arrivals is not None:
            tl.debug_barrier()
            if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == splits - 1:
                tl.store(arrivals + first, 0)
                records = partials + first * GROUP * RECORD
                merge_splits(
                    target, first_query, records, splits, HEADS, GROUP, GROUP_PADDED, SIZE, PADDED,
                    GATED, MERGED,
                )  # fmt: skip


@overlap.waits
@triton.jit
def verify(
    out, qkv, keys, values, page_table, table_width, sinks, scale, items, partials, plane,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, GATED: tl.constexpr, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    GROUP_PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """As `decode`, for several tokens at once, but it always leaves splits to `merge`.

    Each token has its own `plane` floats of `partials`.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    index = tl.program_id(0) // KV_HEADS
    item = load_item(items, index, VERIFY)
    if item.splits == 0:
        overlap.leave()
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    RECORD: tl.constexpr = PADDED + STATISTICS
    token = item.token.to(tl.int64)
    ahead = tl.arange(0, QUERIES) // GROUP_PADDED
    g = tl.arange(0, QUERIES) % GROUP_PADDED
    d = tl.arange(0, PADDED)[None, :]
    real = (ahead < item.size) & (g < GROUP)
    mask = real[:, None] & (d < SIZE)
    head = kv_head * GROUP + g
    queries = qkv + ((token + ahead) * WIDTH + head * (1 + GATED) * SIZE)[:, None] + d
    positions = (item.position + ahead)[:, None]
    length = item.position + item.size
    oldest = 0 if WINDOW is None else tl.maximum(item.position - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(length - oldest // KEYS * KEYS, item.splits), KEYS) * KEYS
    start = oldest // KEYS * KEYS + item.split * share
    overlap.wait()
    row_max, row_sum = _start(sinks, head, real & (item.split == 0), QUERIES)
    row_max, row_sum, acc = _accumulate(
        tl.load(queries, mask, 0.0), row_max, row_sum,
        tl.zeros((QUERIES, PADDED), tl.float32), keys + kv_head * SIZE, values + kv_head * SIZE,
        KV_HEADS * SIZE, page_table + item.row * table_width, oldest, start,
        tl.minimum(start + share, length), positions, positions, scale,
        True, True, WINDOW, SOFT_CAP, SIZE, KEYS,
    )  # fmt: skip
    overlap.admit_next()

    if item.splits == 1:
        target = out + (((token + ahead) * HEADS + head) * SIZE)[:, None] + d
        _finish(target, acc, row_sum, queries, mask, SIZE, GATED)
    else:
        own = partials + ahead * plane + (index * HEADS + head) * RECORD
        tl.store(own[:, None] + d, acc, real[:, None])
        tl.store(own + PADDED, row_max, real)
        tl.store(own + PADDED + 1, row_sum, real)


@overlap.waits
@triton.jit
def merge(
    out, qkv, items, partials, plane,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    GATED: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """One head of one token, from the splits of its context."""
    head = tl.program_id(0) % HEADS
    item = load_item(items, tl.program_id(0) // HEADS, MERGE)
    overlap.wait_then_admit()
    if item.splits > 1:
        token = item.token.to(tl.int64)
        merge_splits(
            out + (token * HEADS + head) * SIZE, qkv + token * WIDTH + head * (1 + GATED) * SIZE,
            partials + item.offset * plane + (item.first * HEADS + head) * (PADDED + STATISTICS),
            item.splits, HEADS, 1, 1, SIZE, PADDED, GATED, MERGED,
        )  # fmt: skip


@triton.jit
def merge_splits(
    target, first_query, partials, splits,
    HEADS: tl.constexpr, GROUP: tl.constexpr, GROUP_PADDED: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, GATED: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """Write GROUP neighbouring heads. The reads of MERGED splits are under way at once.

    Each thread takes its own values through every split. A sum across threads is far slower.
    """
    RECORD: tl.constexpr = PADDED + STATISTICS
    g = tl.arange(0, GROUP_PADDED)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    row_max = tl.full((GROUP_PADDED, 1), FLOOR, tl.float32)
    row_sum = tl.zeros((GROUP_PADDED, 1), tl.float32)
    acc = tl.zeros((GROUP_PADDED, PADDED), tl.float32)
    for first in range(0, splits, MERGED):
        for offset in tl.static_range(MERGED):
            records = partials + ((first + offset) * HEADS + g) * RECORD
            real = (first + offset < splits) & (g < GROUP)
            # Other programs wrote these, so they must come from the shared cache.
            split_max = tl.load(records + PADDED, real, FLOOR, cache_modifier=".cg")
            split_sum = tl.load(records + PADDED + 1, real, 0.0, cache_modifier=".cg")
            split_acc = tl.load(records + d, real, 0.0, cache_modifier=".cg")
            new_max = tl.maximum(row_max, split_max)
            decay = tl.exp2(row_max - new_max)
            weight = tl.exp2(split_max - new_max)
            row_sum = row_sum * decay + split_sum * weight
            acc = acc * decay + split_acc * weight
            row_max = new_max
    mask = (g < GROUP) & (d < SIZE)
    queries = first_query + g * (1 + GATED) * SIZE + d if GATED else None
    _finish(target + g * SIZE + d, acc, row_sum.reshape(GROUP_PADDED), queries, mask, SIZE, GATED)
