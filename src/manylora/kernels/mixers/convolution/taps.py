"""The kernels of the short convolution; see `ConvolutionWeights`."""

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import load_item
from manylora.kernels.cuda.values import activation, load_product
from manylora.kernels.mixers.recurrent_lists import CHUNK_ITEM


@triton.jit
def _load_inputs(partials, at, mask, CHANNELS: tl.constexpr, GATED: tl.constexpr):
    x = load_product(partials, at, mask)
    if GATED:
        x *= load_product(partials, at + 2 * CHANNELS, mask)
    return x


@triton.jit
def convolve(
    out, partials, items, taps, bias, histories, page_stride, page_table, table_width,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    GATED: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some channels of one chunk. With a CHUNK of 1 the item is a whole span, and is remembered."""
    item = load_item(items, tl.program_id(0), CHUNK_ITEM)
    if item.size == 0:
        return
    m = tl.arange(0, CHUNK)[:, None]
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (m < item.size) & (n < CHANNELS)
    tokens = item.token.to(tl.int64) + m
    at = tokens * WIDTH + FIRST + n
    history = histories
    if histories is not None:
        history += tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride

    y = tl.zeros((CHUNK, COLUMNS), tl.float32)
    for back in tl.static_range(TAPS):
        in_span = item.offset + m >= back
        x = _load_inputs(partials, at - back * WIDTH, mask & in_span, CHANNELS, GATED)
        if histories is not None:
            position = item.position + m - back
            places = history + (position + TAPS) % TAPS * CHANNELS + n
            if back > 0:
                x += tl.load(places, mask & ~in_span & (position >= 0), 0.0)
            elif CHUNK == 1:
                tl.store(places, x, mask)  # no tap reads this place
        y += x * tl.load(taps + (TAPS - 1 - back) * CHANNELS + n, n < CHANNELS, 0.0)
    if bias is not None:
        y += tl.load(bias + n, n < CHANNELS, 0.0)
    if GATED:
        y *= load_product(partials, at + CHANNELS, mask)
    else:
        y = activation(y, "silu")
    tl.store(out + tokens * CHANNELS + n, y, mask)


@triton.jit
def remember(
    partials, items, histories, page_stride, page_table, table_width,
    WIDTH: tl.constexpr, FIRST: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write a span's last inputs to its history, once its first chunk has read the earlier ones."""
    item = load_item(items, tl.program_id(0), CHUNK_ITEM)
    if item.size == 0:
        return
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    history = histories + tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
    for back in tl.static_range(1, TAPS):
        offset = item.size - back
        mask = (n < CHANNELS) & (offset >= 0)
        at = (item.token.to(tl.int64) + offset) * WIDTH + FIRST + n
        x = _load_inputs(partials, at, mask, CHANNELS, GATED)
        tl.store(history + (item.position + offset + TAPS) % TAPS * CHANNELS + n, x, mask)
