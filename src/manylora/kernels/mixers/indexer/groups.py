"""The indexer's kernels; see `IndexerWeights`."""

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import SCALE, load_item
from manylora.kernels.cuda.fused import norm_tensor
from manylora.kernels.cuda.values import load_product
from manylora.kernels.mixers.attention.paged import PAGE
from manylora.kernels.mixers.recurrent_lists import CHUNK_ITEM


@triton.jit
def _find_slots(page_table, table_width, row, first_token, groups, mask, GROUP: tl.constexpr):
    """Without a cache, a sequence's slots begin at its first token."""
    if page_table is None:
        return (first_token + groups).to(tl.int64)
    else:
        PER_PAGE: tl.constexpr = PAGE // GROUP
        pages = tl.load(page_table + row * table_width + groups // PER_PAGE, mask, 0)
        return pages.to(tl.int64) * PER_PAGE + groups % PER_PAGE


@triton.jit
def _partners(d, TURNED: tl.constexpr):
    """The place of the value that each one rotates with."""
    return tl.where(d < TURNED, d + TURNED, tl.where(d < 2 * TURNED, d - TURNED, d))


@triton.jit
def _rotate(x, partner, angles, d, TURNED: tl.constexpr):
    cos = tl.load(angles + d % TURNED, d < 2 * TURNED, 1.0).to(tl.float32)
    sin = tl.load(angles + TURNED + d % TURNED, d < 2 * TURNED, 0.0).to(tl.float32)
    return x * cos + partner * tl.where(d < TURNED, -sin, sin)


@triton.jit(do_not_specialize=["site"])
def prepare(
    queries, partials, cache, page_table, table_width, positions, rows, rotary, rotary_positions,
    norm, arena, adapters, site, eps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SLOT: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """Normalise and rotate a token's queries, and put its raw key in its group's slot."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    if row < 0:
        return
    d = tl.arange(0, PADDED)
    inside = d < SIZE
    partner_at = _partners(d, TURNED)
    gain = norm_tensor(norm, arena, adapters, token, site, SCALE, d, inside)
    partner_gain = norm_tensor(norm, arena, adapters, token, site, SCALE, partner_at, inside)
    angles = rotary + tl.load(rotary_positions + token) * 2 * TURNED
    for head in range(HEADS):
        at = (token * (HEADS + 1) + head) * SIZE
        x = load_product(partials, at + d, inside)
        partner = load_product(partials, at + partner_at, inside)
        query = _rotate(x * gain, partner * partner_gain, angles, d, TURNED)
        query *= tl.rsqrt(tl.sum(x * x) / SIZE + eps)
        tl.store(queries + (token * HEADS + head) * SIZE + d, query, inside)

    position = tl.load(positions + token)
    group = position // GROUP
    slot = _find_slots(page_table, table_width, row, token - position, group, row >= 0, GROUP)
    own = cache + slot * SLOT
    raw = load_product(partials, (token * (HEADS + 1) + HEADS) * SIZE + d, inside)
    tl.store(own + (1 + position % GROUP) * SIZE + d, raw, inside)
    keeps_angles = (d < 2 * TURNED) & (position % GROUP == 0)
    tl.store(own + (1 + GROUP) * SIZE + d, tl.load(angles + d, keeps_angles, 0.0), keeps_angles)


@triton.jit(do_not_specialize=["site"])
def complete(
    cache, page_table, table_width, positions, rows, norm, arena, adapters, site, eps,
    GROUP: tl.constexpr, SLOT: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TURNED: tl.constexpr,
):  # fmt: skip
    """Make a group's key, if this token is its last."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    if (row < 0) | (position % GROUP != GROUP - 1):
        return
    d = tl.arange(0, PADDED)
    inside = d < SIZE
    partner_at = _partners(d, TURNED)
    group = position // GROUP
    slot = _find_slots(page_table, table_width, row, token - position, group, row >= 0, GROUP)
    own = cache + slot * SLOT
    x = tl.zeros((PADDED,), tl.float32)
    partner = tl.zeros((PADDED,), tl.float32)
    for place in tl.static_range(1, GROUP + 1):
        x += tl.load(own + place * SIZE + d, inside, 0.0).to(tl.float32) / GROUP
        partner += tl.load(own + place * SIZE + partner_at, inside, 0.0).to(tl.float32) / GROUP
    inverse = tl.rsqrt(tl.sum(x * x) / SIZE + eps)
    x *= norm_tensor(norm, arena, adapters, token, site, SCALE, d, inside)
    partner *= norm_tensor(norm, arena, adapters, token, site, SCALE, partner_at, inside)
    tl.store(own + d, inverse * _rotate(x, partner, own + (1 + GROUP) * SIZE, d, TURNED), inside)


@triton.jit
def _load_bits(scores, at, count):
    """Scores are never negative, so as integers they keep their order. Past `count` they are -1."""
    bits = tl.load(scores + at, at < count, 0.0).to(tl.int32, bitcast=True)
    return tl.where(at < count, bits & 0x7FFFFFFF, -1)


@triton.jit
def _write_best(chosen, scores, count, TOP: tl.constexpr, SCORES: tl.constexpr):
    """Find the lowest score that is chosen, byte by byte, and list the groups that reach it."""
    n = tl.arange(0, SCORES)
    digits = tl.arange(0, 256)
    lowest = 0
    num_equal = TOP  # how many are still wanted of those that begin as `lowest` does
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, count, SCORES):
            leading = _load_bits(scores, first + n, count) >> shift
            counts += tl.histogram(leading & 255, 256, mask=leading >> 8 == lowest)
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= num_equal, digits, 0))
        num_equal -= tl.sum(tl.where(digits > digit, counts, 0))
        lowest = lowest << 8 | digit

    num_written = 0
    for first in range(0, count, SCORES):
        bits = _load_bits(scores, first + n, count)
        is_equal = (bits == lowest).to(tl.int32)
        is_chosen = (bits > lowest) | ((bits == lowest) & (tl.cumsum(is_equal, 0) <= num_equal))
        places = num_written + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(chosen + places, first + n, is_chosen)
        num_written += tl.sum(is_chosen.to(tl.int32))
        num_equal -= tl.sum(is_equal)


@triton.jit(do_not_specialize=["num_tiles"])
def choose(
    chosen, queries, tiles, num_tiles, scores, most_groups, cache, page_table, table_width,
    TOP: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, TILE: tl.constexpr,
    GROUP: tl.constexpr, SLOT: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    KEYS: tl.constexpr, SCORES: tl.constexpr,
):  # fmt: skip
    """Score and rank the groups for one tile after another, in this program's part of `scores`."""
    own_scores = scores + tl.program_id(0).to(tl.int64) * TILE * most_groups
    m = tl.arange(0, TILE * PADDED_HEADS)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    for index in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        tile = load_item(tiles, index, CHUNK_ITEM)
        if tile.size > 0:
            token = tile.token.to(tl.int64)
            heads = (token + m // PADDED_HEADS) * HEADS + m % PADDED_HEADS
            real = (m // PADDED_HEADS < tile.size) & (m % PADDED_HEADS < HEADS) & (d < SIZE)
            q = tl.load(queries + heads * SIZE + d, real, 0.0)
            count = (tile.position + tile.size) // GROUP
            for first in range(0, count, KEYS):
                n = first + tl.arange(0, KEYS)
                slots = _find_slots(
                    page_table, table_width, tile.row, token - tile.position, n, n < count, GROUP
                )
                mask = (n < count)[:, None] & (d < SIZE)
                keys = tl.load(cache + slots[:, None] * SLOT + d, mask, 0.0)
                by_head = tl.maximum(tl.dot(q, tl.trans(keys), input_precision="ieee"), 0.0)
                by_token = tl.sum(tl.reshape(by_head, (TILE, PADDED_HEADS, KEYS)), 1)
                places = own_scores + tl.arange(0, TILE)[:, None] * most_groups + n[None, :]
                tl.store(places, by_token, (n < count)[None, :])
            tl.debug_barrier()  # other threads read these scores
            for offset in range(tile.size):
                _write_best(
                    chosen + (token + offset) * TOP,
                    own_scores + offset * most_groups,
                    (tile.position + offset + 1) // GROUP,
                    TOP,
                    SCORES,
                )
            tl.debug_barrier()  # and the next tile overwrites them
