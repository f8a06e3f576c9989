"""Attention over the cached latents, which are both the keys and the values of every head.

So a program takes any (token, head) pairs of one sequence as its queries, and reads each latent
once for them all.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3, overlap
from manylora.kernels.cuda.entries import load_item
from manylora.kernels.mixers.attention.paged import (
    FLOOR,
    LOG2_E,
    PAGE,
    STATISTICS,
    VERIFY,
    merge_splits,
)


@overlap.waits
@triton.jit
def attend_latents(
    out, queries, latents, page_table, table_width, query_gain, scale, items, partials,
    HEADS: tl.constexpr, LATENT: tl.constexpr, LATENT_PADDED: tl.constexpr,
    ROTATED: tl.constexpr, ROTATED_PADDED: tl.constexpr,
    PARTS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One of the PARTS of an item's queries. A context's splits go to `partials`, to be merged.

    Without a page table, `latents` has a row for each token of the step.
    """
    WIDTH: tl.constexpr = LATENT + ROTATED
    index = tl.program_id(0) // PARTS
    first_query = tl.program_id(0) % PARTS * QUERIES
    item = load_item(items, index, VERIFY)
    count = tl.minimum(item.size * HEADS - first_query, QUERIES)
    if count <= 0:
        overlap.leave()
        return
    query = first_query + tl.arange(0, QUERIES)
    real = tl.arange(0, QUERIES) < count
    position = item.position + query // HEADS
    row = item.token.to(tl.int64) * HEADS + query
    length = item.position + (first_query + count - 1) // HEADS + 1
    share = tl.cdiv(tl.cdiv(length, item.splits), KEYS) * KEYS
    start = item.split * share
    stop = tl.minimum(start + share, length)
    gain = tl.full((QUERIES,), scale * LOG2_E, tl.float32)
    if query_gain is not None:
        gain *= tl.load(query_gain + position, real, 1.0)
    d = tl.arange(0, LATENT_PADDED)[None, :]
    e = tl.arange(0, ROTATED_PADDED)[None, :]
    overlap.wait()

    source = queries + row[:, None] * WIDTH
    q_latent = tl.load(source + d, real[:, None] & (d < LATENT), 0.0)
    q_rotated = tl.load(source + LATENT + e, real[:, None] & (e < ROTATED), 0.0)
    largest = tl.full((QUERIES,), FLOOR, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, LATENT_PADDED), tl.float32)
    for first in range(start, stop, KEYS):
        n = tl.multiple_of(first, PAGE) + tl.arange(0, KEYS)
        if page_table is None:
            slot = item.token - item.position + n
        else:
            page = tl.load(page_table + item.row * table_width + n // PAGE, n < stop, 0)
            slot = page * PAGE + n % PAGE
        at = latents + slot.to(tl.int64)[:, None] * WIDTH
        exists = (n < stop)[:, None]
        latent = e4m3.from_cache(tl.load(at + d, exists & (d < LATENT), 0.0), q_latent)
        key = e4m3.from_cache(tl.load(at + LATENT + e, exists & (e < ROTATED), 0.0), q_latent)
        scores = tl.dot(q_rotated, key.T, input_precision="ieee")
        scores = tl.dot(q_latent, latent.T, scores, input_precision="ieee")
        is_seen = exists.T & (n[None, :] <= position[:, None])
        scores = tl.where(is_seen, scores * gain[:, None], -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        decay = tl.exp2(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        acc *= decay[:, None]
        acc = tl.dot(weights.to(latent.dtype), latent, acc, input_precision="ieee")
        largest = new_largest
    overlap.admit_next()  # only now, for the reason that `wait_then_admit` gives

    mask = real[:, None] & (d < LATENT)
    if partials is None or item.splits == 1:
        tl.store(out + row[:, None] * LATENT + d, acc / total[:, None], mask)
    else:
        record = partials + (index * HEADS + query) * (LATENT_PADDED + STATISTICS)
        tl.store(record[:, None] + d, acc, real[:, None])
        tl.store(record + LATENT_PADDED, largest, real)
        tl.store(record + LATENT_PADDED + 1, total, real)


@overlap.waits
@triton.jit
def merge_latents(
    out, items, partials,
    HEADS: tl.constexpr, LATENT: tl.constexpr, LATENT_PADDED: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One head of one token, from the splits of its context, SPLITS at a time.

    They are too large for the last split's program to merge alone.
    """
    head = tl.program_id(0) % HEADS
    index = tl.program_id(0) // HEADS
    item = load_item(items, index, VERIFY)
    overlap.admit_next()
    if (item.split > 0) | (item.splits <= 1):
        overlap.leave()
        return
    overlap.wait()
    target = out + (item.token.to(tl.int64) * HEADS + head) * LATENT
    records = partials + (index * HEADS + head) * (LATENT_PADDED + STATISTICS)
    merge_splits(
        target, first_query=None, partials=records, splits=item.splits, HEADS=HEADS, GROUP=1,
        GROUP_PADDED=1, SIZE=LATENT, PADDED=LATENT_PADDED, GATED=False, MERGED=SPLITS,
    )  # fmt: skip
