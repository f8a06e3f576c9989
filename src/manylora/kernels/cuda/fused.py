"""The steps between products. Each also adds up the terms of the product before it."""

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3, overlap
from manylora.kernels.cuda.entries import (
    BIAS,
    INDEX,
    RANK,
    ROWS,
    SCALE,
    A,
    B,
    find_entry,
    find_floats,
    find_tensor,
)
from manylora.kernels.cuda.values import activation, load_product


@triton.jit(do_not_specialize=["site", "first", "count", "adds_adapter"])
def embed(
    out, ids, weight, arena, adapters, site, first, count, adds_adapter, multiplier, width,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = n < width
    word = tl.load(ids + token).to(tl.int64)
    x = tl.load(
        weight + (word - first) * width + n, inside & (word >= first) & (word < first + count), 0.0
    )
    x = x.to(tl.float32)
    if adapters is not None:
        adapter = tl.load(adapters + token)
        entry = find_entry(arena, adapter, site)
        index, scale, rank = tl.load(entry + INDEX), tl.load(entry + SCALE), tl.load(entry + RANK)
        row = tl.load(
            find_tensor(arena, adapter, index).to(tl.pointer_type(tl.int32)) + word, index > 0, -1
        )
        if row >= 0:
            rows = find_tensor(arena, adapter, tl.load(entry + ROWS))
            x = tl.load(rows + row.to(tl.int64) * width + n, inside & (adds_adapter > 0), 0.0).to(
                tl.float32
            )
        x *= tl.load(find_floats(arena, adapter, scale) + n, inside & (scale > 0), 1.0)
        a = find_tensor(arena, adapter, tl.load(entry + A)) + word * rank
        b = find_tensor(arena, adapter, tl.load(entry + B))
        for r in range(rank * adds_adapter):
            x += tl.load(a + r).to(tl.float32) * tl.load(b + r * width + n, inside, 0.0).to(
                tl.float32
            )
    tl.store(out + token * width + n, x * multiplier, inside)


@triton.jit
def norm_tensor(base, arena, adapters, token, site, FIELD: tl.constexpr, n, inside):
    """A norm's weight or bias: the token's adapter's, or else the base's."""
    values = tl.load(base + n, inside, 0.0)
    if adapters is not None:
        adapter = tl.load(adapters + token)
        offset = tl.load(find_entry(arena, adapter, site) + FIELD)
        if offset > 0:
            values = tl.load(find_floats(arena, adapter, offset) + n, inside, 0.0)
    return values


@overlap.waits
@triton.jit(do_not_specialize=["site"])
def norm(
    out, codes, scales, total, partials, residual, onto, scale, weight, bias, arena, adapters, site,
    eps, width,
    EACH: tl.constexpr, CENTERED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = (norm(terms + residual) + onto) * scale. A token has EACH vectors."""
    token, n = tl.program_id(0) // EACH, tl.arange(0, COLUMNS)
    inside, at = n < width, tl.program_id(0).to(tl.int64) * width + n
    gain = norm_tensor(weight, arena, adapters, token, site, SCALE, n, inside)
    overlap.wait_then_admit()
    x = load_product(partials, at, inside)
    if residual is not None:
        x += tl.load(residual + at, inside, 0.0)
    if total is not None:
        tl.store(total + at, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / width + eps) * gain
    if bias is not None:
        x += norm_tensor(bias, arena, adapters, token, site, BIAS, n, inside)
    if onto is not None:
        x += tl.load(onto + at, inside, 0.0)
    if scale is not None:
        x *= tl.load(scale)
    tl.store(out + at, x, inside)
    if codes is not None:
        e4m3.store_rounded(codes, scales, x.to(out.dtype.element_ty), token, n, width)


@overlap.waits
@triton.jit
def activate(
    out, codes, scales, partials, times, times_stride, width,
    KIND: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    n = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    at = token * width * (1 + GATED) + n
    overlap.wait_then_admit()
    x = activation(load_product(partials, at, n < width), KIND)
    if GATED:
        x *= load_product(partials, at + width, n < width)
    if times is not None:
        x *= tl.load(times + token * times_stride + n, n < width, 0.0)
    tl.store(out + token * width + n, x, n < width)
    if codes is not None:
        e4m3.store_rounded(codes, scales, x.to(out.dtype.element_ty), token, n, width)


@overlap.waits
@triton.jit(do_not_specialize=["site"])
def group_norm(
    out, total, groups, partials, shares, mean_squares, norm, arena, adapters, site, eps,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One group of one token. Its share of any `partials` is added first, and kept in `total`."""
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    n = tl.arange(0, COLUMNS)
    inside = n < WIDTH
    at = (token * COUNT + group) * WIDTH + n
    gain = norm_tensor(norm, arena, adapters, token, site, SCALE, group * WIDTH + n, inside)
    overlap.wait_then_admit()
    x = tl.load(groups + at, inside, 0.0).to(tl.float32)
    if partials is not None:
        share = tl.load(shares + token * COUNT + group)
        x += share * load_product(partials, token * WIDTH + n, inside)
        tl.store(total + at, x, inside)
    mean_square = tl.sum(x * x) / WIDTH if mean_squares is None else tl.load(mean_squares + token)
    tl.store(out + at, x * tl.rsqrt(mean_square + eps) * gain, inside)
