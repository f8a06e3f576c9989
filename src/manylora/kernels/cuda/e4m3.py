"""FP8 inside kernels. Cards before Ada have no such type, and get the same bits as uint8."""

import triton
import triton.language as tl

from manylora.kernels.formats import rounding

LARGEST = tl.constexpr(rounding.E4M3_MAX)


@triton.jit
def decode(codes):
    """Float16, from the low bytes of integers."""
    wide = codes.to(tl.int16)
    return (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).to(tl.float16, bitcast=True) * 256


@triton.jit
def encode(x):
    """From float32 to the nearest code, ties to even. What is too large saturates."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # There, the last bit is worth the least code.
    subnormal = (size + 16384).to(tl.int32, bitcast=True) & 15
    return (
        tl.where(size < 1 / 64, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
    ).to(tl.uint8)


@triton.jit
def from_cache(x, like):
    if x.dtype == tl.uint8:
        x = decode(x)
    return x.to(like.dtype)


@triton.jit
def to_cache(x, cache):
    if cache.dtype.element_ty == tl.uint8:
        x = encode(x)
    return x


@triton.jit
def store_rounded(codes, scales, x, token, n, width):
    """A token's row in FP8, with a scale of its own. x is the whole row."""
    x = tl.where(n < width, x.to(tl.float32), 0.0)
    largest = tl.maximum(tl.max(tl.abs(x)), 1e-30)
    tl.store(scales + token, largest / LARGEST)
    tl.store(
        codes + token.to(tl.int64) * width + n,
        (x * (LARGEST / largest)).to(tl.float8e4nv),
        n < width,
    )
