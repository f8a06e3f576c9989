"""The kernel of sparse attention."""

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3
from manylora.kernels.mixers.attention.paged import FLOOR, LOG2_E, PAGE


@triton.jit
def attend(
    out, qkv, chosen, positions, rows, keys, values, page_table, table_width, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TOP: tl.constexpr, GROUP: tl.constexpr, DENSE: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """The heads of one token that share a KV head. Without a cache, keys are the span's own."""
    kv_head = tl.program_id(0) % KV_HEADS
    token = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    position = tl.load(positions + token)
    if position < DENSE:  # padding has position 0
        return
    SHARING: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = 2 * (HEADS + KV_HEADS) * SIZE
    m = tl.arange(0, QUERIES)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    real = (m < SHARING) & (d < SIZE)
    heads = kv_head * SHARING + m
    queries = qkv + token * WIDTH + heads * 2 * SIZE + d
    q = tl.load(queries, real, 0.0)
    row = tl.load(rows + token)

    row_max = tl.full((QUERIES,), FLOOR, tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, PADDED), tl.float32)
    for first in range(0, DENSE, KEYS):
        n = first + tl.arange(0, KEYS)
        # The incomplete group follows the chosen ones.
        is_chosen = n // GROUP < TOP
        group = tl.load(chosen + token * TOP + n // GROUP, is_chosen, 0)
        at = tl.where(is_chosen, group, (position + 1) // GROUP) * GROUP + n % GROUP
        seen = (n < DENSE) & (at <= position)
        mask = seen[:, None] & (d < SIZE)
        if keys is None:
            own = qkv + (token - position + at)[:, None] * WIDTH + (2 * HEADS + kv_head) * SIZE + d
            k = tl.load(own, mask, 0.0)
            v = tl.load(own + KV_HEADS * SIZE, mask, 0.0)
        else:
            pages = tl.load(page_table + row * table_width + at // PAGE, seen, 0).to(tl.int64)
            slots = ((pages * PAGE + at % PAGE)[:, None] * KV_HEADS + kv_head) * SIZE + d
            k = e4m3.from_cache(tl.load(keys + slots, mask, 0.0), q)
            v = e4m3.from_cache(tl.load(values + slots, mask, 0.0), q)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shares = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(shares, 1)
        acc = tl.dot(shares.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        row_max = new_max
    gate = tl.sigmoid(tl.load(queries + SIZE, real, 0.0).to(tl.float32))
    tl.store(out + (token * HEADS + heads) * SIZE + d, acc / row_sum[:, None] * gate, real)
