"""The kernel between attention's first product and attention itself."""

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3, overlap
from manylora.kernels.cuda.entries import SCALE
from manylora.kernels.cuda.fused import norm_tensor
from manylora.kernels.cuda.values import load_product
from manylora.kernels.mixers.attention.paged import PAGE


@overlap.waits
@triton.jit(do_not_specialize=["query_site", "key_site"])
def prepare_heads(
    qkv, partials, positions, rotary_positions, rows, rotary, query_gain, keys, values, page_table,
    table_width, query_norm, key_norm,
    arena, adapters, query_site, key_site, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    GATED: tl.constexpr,
    NORMS_VALUES: tl.constexpr, BLOCK_HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Normalise and rotate heads into qkv, and write keys and values to the cache.

    TURNED pairs rotate.
    """
    FIRST_KEY: tl.constexpr = HEADS * (1 + GATED)
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    if TURNED == 0 or 2 * TURNED == SIZE:
        low_at, high_at = pair, pair + SIZE // 2
    else:
        low_at = tl.where(pair < TURNED, pair, pair + TURNED)
        high_at = low_at + tl.where(pair < TURNED, TURNED, SIZE // 2 - TURNED)
    paired = pair < SIZE // 2
    mask = (head < FIRST_KEY + 2 * KV_HEADS) & paired
    is_query = (head < FIRST_KEY) & (head % (1 + GATED) == 0)
    is_value = head >= FIRST_KEY + KV_HEADS
    is_key = (head >= FIRST_KEY) & ~is_value
    turns = is_query | is_key
    at = (token * (FIRST_KEY + 2 * KV_HEADS) + head) * SIZE
    position, row = tl.load(positions + token), tl.load(rows + token)
    if TURNED > 0:
        angles = rotary + tl.load(rotary_positions + token) * 2 * TURNED + pair
        cos, sin = tl.load(angles, pair < TURNED, 1.0), tl.load(angles + TURNED, pair < TURNED, 0.0)
    if keys is not None and KV_HEADS > 0:
        page = tl.load(page_table + row * table_width + position // PAGE, row >= 0, 0).to(tl.int64)
    overlap.wait_then_admit()
    low, high = (
        load_product(partials, at + low_at, mask),
        load_product(partials, at + high_at, mask),
    )

    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)
        query_low = norm_tensor(
            query_norm, arena, adapters, token, query_site, SCALE, low_at, paired
        )
        query_high = norm_tensor(
            query_norm, arena, adapters, token, query_site, SCALE, high_at, paired
        )
        key_low = norm_tensor(key_norm, arena, adapters, token, key_site, SCALE, low_at, paired)
        key_high = norm_tensor(key_norm, arena, adapters, token, key_site, SCALE, high_at, paired)
        others = tl.where(is_value, inverse, 1.0) if NORMS_VALUES else 1.0
        low *= tl.where(turns, inverse * tl.where(is_query, query_low, key_low), others)
        high *= tl.where(turns, inverse * tl.where(is_query, query_high, key_high), others)
    if TURNED > 0:
        low, high = (
            tl.where(turns, low * cos - high * sin, low),
            tl.where(turns, high * cos + low * sin, high),
        )
    if query_gain is not None:
        gain = tl.where(is_query, tl.load(query_gain + position), 1.0)
        low, high = low * gain, high * gain

    tl.store(qkv + at + low_at, low, mask)
    tl.store(qkv + at + high_at, high, mask)
    if keys is not None and KV_HEADS > 0:
        slot = ((page * PAGE + position % PAGE) * KV_HEADS + (head - FIRST_KEY) % KV_HEADS) * SIZE
        cached, low, high = mask & (row >= 0), e4m3.to_cache(low, keys), e4m3.to_cache(high, keys)
        tl.store(keys + slot + low_at, low, cached & is_key)
        tl.store(keys + slot + high_at, high, cached & is_key)
        tl.store(values + slot + low_at, low, cached & is_value)
        tl.store(values + slot + high_at, high, cached & is_value)
