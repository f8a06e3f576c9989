"""The steps around attention: the write to the cache, and each head's halves of kv_b_proj.

With KEYS, a kernel takes a head's query into the latent space by the key half. Without, it takes
the attended latent out of that space by the value half.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3, overlap
from manylora.kernels.cuda.entries import (
    BIAS,
    RANK,
    SCALE,
    A,
    B,
    find_entry,
    find_floats,
    find_tensor,
    load_item,
)
from manylora.kernels.cuda.fused import norm_tensor
from manylora.kernels.cuda.values import load_product
from manylora.kernels.mixers.attention.paged import PAGE


class AdapterTile(NamedTuple):
    """`size` neighbouring tokens with one adapter."""

    token: Any
    size: Any
    adapter: Any


ADAPTER_TILE = tl.constexpr(AdapterTile)
RANKS = tl.constexpr(16)
"""Ranks that are taken at once: the fewest that the matrix units take."""


@triton.jit
def _rotate(
    partials, at, real, angles, ROTATED: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Each pair's first and second value, rotated. `at`, `real` and `angles` are columns."""
    pair = tl.arange(0, PAIRS)[None, :]
    mask = real & (pair < ROTATED // 2)
    if INTERLEAVED:
        n = tl.arange(0, 2 * PAIRS)[None, :]
        both = load_product(partials, at + n, real & (n < ROTATED))
        low, high = tl.split(both.reshape(both.shape[0], PAIRS, 2))
    else:
        low = load_product(partials, at + pair, mask)
        high = load_product(partials, at + pair + ROTATED // 2, mask)
    cos = tl.load(angles + pair, mask, 0.0)
    sin = tl.load(angles + ROTATED // 2 + pair, mask, 0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _norm(partials, at, weight, arena, adapters, token, site, eps, n, SIZE: tl.constexpr):
    x = load_product(partials, at + n, n < SIZE)
    gain = norm_tensor(weight, arena, adapters, token, site, SCALE, n, n < SIZE)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain


@overlap.waits
@triton.jit(do_not_specialize=["query_site", "latent_site"])
def store_latents(
    queries, latents, partials, positions, rows, rotary, page_table, table_width,
    query_norm, latent_norm, arena, adapters, query_site, latent_site, eps,
    QUERY: tl.constexpr, QUERY_PADDED: tl.constexpr, LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr, ROTATED: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Norm a token's compressed query and its latent, and rotate its key.

    Without a page table, `latents` has a row for each token of the step.
    """
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    row = tl.load(rows + token)
    slot = token
    if page_table is not None:
        page = tl.load(page_table + row * table_width + position // PAGE, row >= 0, 0)
        slot = page.to(tl.int64) * PAGE + position % PAGE
    at = token * (QUERY + LATENT + ROTATED)
    target = latents + slot * (LATENT + ROTATED)
    overlap.wait_then_admit()

    if QUERY > 0:
        q = tl.arange(0, QUERY_PADDED)
        query = _norm(partials, at, query_norm, arena, adapters, token, query_site, eps, q, QUERY)
        tl.store(queries + token * QUERY + q, query, q < QUERY)

    n = tl.arange(0, LATENT_PADDED)
    at += QUERY
    latent = _norm(partials, at, latent_norm, arena, adapters, token, latent_site, eps, n, LATENT)
    tl.store(target + n, e4m3.to_cache(latent, latents), (n < LATENT) & (row >= 0))

    angles = rotary + position * ROTATED
    low, high = _rotate(partials, at + LATENT, row >= 0, angles, ROTATED, PAIRS, INTERLEAVED)
    pair = tl.arange(0, PAIRS)[None, :]
    mask = (pair < ROTATED // 2) & (row >= 0)
    tl.store(target + LATENT + pair, e4m3.to_cache(low, latents), mask)
    tl.store(target + LATENT + ROTATED // 2 + pair, e4m3.to_cache(high, latents), mask)


@triton.jit
def _load_rows(partials, at, mask, like):
    if len(partials) == 1:  # with no conversion in between, the load can be pipelined
        return tl.load(partials[0] + at, mask, 0.0)
    else:
        return load_product(partials, at, mask).to(like.dtype.element_ty)


@triton.jit
def _load_floats(arena, adapter, site, FIELD: tl.constexpr, columns, mask, default):
    """Each token's adapter's scales or biases for those outputs of kv_b_proj."""
    offset = tl.load(find_entry(arena, adapter, site) + FIELD)
    return tl.load(find_floats(arena, adapter, offset) + columns, mask & (offset > 0), default)


@triton.jit
def _find_factors(
    arena, adapter, site, first_row, LATENT: tl.constexpr, B_WIDTH: tl.constexpr, KEYS: tl.constexpr
):
    """A head's rank, and the start and stride of the factor that shrinks and the one that expands.

    With KEYS the product is (x B) A, and otherwise (x A^T) B^T.
    """
    entry = find_entry(arena, adapter, site)
    a = find_tensor(arena, adapter, tl.load(entry + A)), LATENT
    b = find_tensor(arena, adapter, tl.load(entry + B)) + first_row, B_WIDTH
    if KEYS:
        return tl.load(entry + RANK), b, a
    else:
        return tl.load(entry + RANK), a, b


@triton.jit
def _add_lora(
    total, partials, source, real, n, factors,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rank, down, up = factors
    down_start, down_stride = down
    up_start, up_stride = up
    for first in range(0, rank, RANKS):
        r = first + tl.arange(0, RANKS)[:, None]
        ups = tl.load(up_start + r * up_stride + n, (r < rank) & (n < OUTPUTS), 0.0)
        low = tl.zeros((total.shape[0], RANKS), tl.float32)
        for start in range(0, INPUTS, STEP):
            k = start + tl.arange(0, STEP)[None, :]
            x = _load_rows(partials, source + k, real & (k < INPUTS), up_start)
            downs = tl.load(down_start + r * down_stride + k, (r < rank) & (k < INPUTS), 0.0)
            low = tl.dot(x, downs.T, low, input_precision="ieee")
        total = tl.dot(low.to(ups.dtype), ups, total, input_precision="ieee")
    return total


@overlap.waits
@triton.jit(do_not_specialize=["site", "tokens", "num_tiles"])
def multiply_heads(
    out, partials, tiles, weight, positions, rotary, arena, adapters, site, tokens, num_tiles,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    ROTATED: tl.constexpr, KEYS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The base's part, with the adapters' scales and biases. With KEYS, queries are also rotated.

    With `tiles`, it takes the tokens that they list, and adds their adapters' LoRA too.
    A key's bias would add the same to all of a query's scores, so it is left out.
    """
    INPUTS: tl.constexpr = PLAIN if KEYS else LATENT
    OUTPUTS: tl.constexpr = LATENT if KEYS else VALUE
    BESIDE: tl.constexpr = ROTATED if KEYS else 0
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    B_WIDTH: tl.constexpr = HEADS * (PLAIN + VALUE)
    block = tl.program_id(0) % BLOCKS
    head = tl.program_id(0) // BLOCKS
    n = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    m = tl.arange(0, ROWS)[:, None]
    first_row = head * (PLAIN + VALUE) + (0 if KEYS else PLAIN)
    overlap.follow()

    for index in range(tl.program_id(1), num_tiles, tl.num_programs(1)):
        if tiles is None:
            tile = ADAPTER_TILE(index * ROWS, tokens - index * ROWS, 0)
        else:
            tile = load_item(tiles, index, ADAPTER_TILE)
        if tile.size > 0:
            token = tile.token + m.to(tl.int64)
            real = m < tile.size
            source = (token * HEADS + head) * (INPUTS + BESIDE)
            target = out + (token * HEADS + head) * (OUTPUTS + BESIDE)
            if adapters is not None:
                adapter = tl.load(adapters + token, real, 0)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(0, INPUTS, STEP):
                k = start + tl.arange(0, STEP)
                inside = real & (k < INPUTS)[None, :]
                x = _load_rows(partials, source + k[None, :], inside, out)
                if KEYS:
                    at = (first_row + k[:, None]) * LATENT + n
                    if adapters is not None:
                        rows = first_row + k[None, :]
                        scale = _load_floats(arena, adapter, site, SCALE, rows, inside, 1.0)
                        x = (x * scale).to(x.dtype)
                else:
                    at = (first_row + n) * LATENT + k[:, None]
                w = tl.load(weight + at, (k < INPUTS)[:, None] & (n < OUTPUTS), 0.0)
                total = tl.dot(x, w, total, input_precision="ieee")
            mask = real & (n < OUTPUTS)
            if not KEYS and adapters is not None:
                total *= _load_floats(arena, adapter, site, SCALE, first_row + n, mask, 1.0)
                total += _load_floats(arena, adapter, site, BIAS, first_row + n, mask, 0.0)
            if tiles is not None:
                factors = _find_factors(arena, tile.adapter, site, first_row, LATENT, B_WIDTH, KEYS)
                total = _add_lora(total, partials, source, real, n, factors, INPUTS, OUTPUTS, STEP)
            tl.store(target + n, total, mask)

            if KEYS and block == 0:
                angles = rotary + tl.load(positions + token, real, 0) * ROTATED
                source += PLAIN
                low, high = _rotate(partials, source, real, angles, ROTATED, PAIRS, INTERLEAVED)
                pair = tl.arange(0, PAIRS)[None, :]
                is_pair = real & (pair < ROTATED // 2)
                tl.store(target + LATENT + pair, low, is_pair)
                tl.store(target + LATENT + ROTATED // 2 + pair, high, is_pair)


@overlap.waits
@triton.jit(do_not_specialize=["site"])
def add_lora_to_heads(
    out, partials, tiles, arena, site,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    ROTATED: tl.constexpr, KEYS: tl.constexpr, INPUTS_PADDED: tl.constexpr,
    OUTPUTS_PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """LoRA's part, for one head and one tile."""
    INPUTS: tl.constexpr = PLAIN if KEYS else LATENT
    OUTPUTS: tl.constexpr = LATENT if KEYS else VALUE
    BESIDE: tl.constexpr = ROTATED if KEYS else 0
    B_WIDTH: tl.constexpr = HEADS * (PLAIN + VALUE)
    overlap.admit_next()
    head = tl.program_id(0) % HEADS
    tile = load_item(tiles, tl.program_id(0) // HEADS, ADAPTER_TILE)
    first_row = head * (PLAIN + VALUE) + (0 if KEYS else PLAIN)
    factors = _find_factors(arena, tile.adapter, site, first_row, LATENT, B_WIDTH, KEYS)
    rank, _, _ = factors
    if rank == 0:
        overlap.leave()
        return
    m = tl.arange(0, ROWS)[:, None]
    row = (tile.token.to(tl.int64) + m) * HEADS + head
    real = m < tile.size
    n = tl.arange(0, OUTPUTS_PADDED)[None, :]
    source = row * (INPUTS + BESIDE)
    target = out + row * (OUTPUTS + BESIDE) + n
    overlap.wait()

    total = tl.load(target, real & (n < OUTPUTS), 0.0).to(tl.float32)
    total = _add_lora(total, partials, source, real, n, factors, INPUTS, OUTPUTS, INPUTS_PADDED)
    tl.store(target, total, real & (n < OUTPUTS))
