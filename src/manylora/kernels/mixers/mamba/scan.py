"""Mamba-2's kernels; see `MambaWeights`. A program takes LINES rows of one head's state."""

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import load_item
from manylora.kernels.cuda.values import activation, load_product
from manylora.kernels.mixers.recurrent_lists import CHUNK_ITEM


@triton.jit
def _time_step(partials, at, mask, bias, least, most):
    """Zero outside the mask, where a token then neither writes nor decays."""
    time = load_product(partials, at, mask) + bias
    # log(1 + x) loses a small x, and trained steps go down to 1e-4.
    small = tl.exp(-tl.abs(time))
    softplus = tl.maximum(time, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.where(mask, tl.minimum(tl.maximum(softplus, least), most), 0.0)


@triton.jit
def decode(
    out, partials, convolved, items, states, page_stride, page_table, table_width,
    rates, time_bias, skip, least_time, most_time,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, STATE: tl.constexpr,
    PADDED_STATE: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """One token, by the recurrence itself."""
    head = tl.program_id(0) % HEADS
    item = load_item(items, tl.program_id(0) // HEADS, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    WIDTH: tl.constexpr = HEADS * SIZE + CHANNELS + HEADS
    token = item.token.to(tl.int64)
    line = tl.program_id(1) * LINES + tl.arange(0, LINES)
    column = head * SIZE + line
    d = tl.arange(0, PADDED_STATE)[None, :]

    x = tl.load(convolved + token * CHANNELS + column, line < SIZE, 0.0).to(tl.float32)
    shared = convolved + token * CHANNELS + HEADS * SIZE + head // (HEADS // GROUPS) * STATE + d
    b = tl.load(shared, d < STATE, 0.0).to(tl.float32)
    c = tl.load(shared + GROUPS * STATE, d < STATE, 0.0).to(tl.float32)
    time_at = (token + 1) * WIDTH - HEADS + head
    time = _time_step(
        partials, time_at, head >= 0, tl.load(time_bias + head), least_time, most_time
    )

    page = tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
    places = states + page + column[:, None] * STATE + d
    in_state = (line < SIZE)[:, None] & (d < STATE)
    state = tl.load(places, in_state & (item.position > 0), 0.0)
    state = state * tl.exp(tl.load(rates + head) * time) + (time * x)[:, None] * b
    tl.store(places, state, in_state)

    y = tl.sum(state * c, 1) + tl.load(skip + head) * x
    y *= activation(load_product(partials, token * WIDTH + column, line < SIZE), "silu")
    tl.store(out + token * HEADS * SIZE + column, y, line < SIZE)


@triton.jit
def prefill(
    out, partials, convolved, items, states, page_stride, page_table, table_width,
    rates, time_bias, skip, least_time, most_time,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, STATE: tl.constexpr,
    PADDED_STATE: tl.constexpr, LINES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One whole span. Within a chunk, it is attention with decaying scores and no softmax."""
    head = tl.program_id(0) % HEADS
    item = load_item(items, tl.program_id(0) // HEADS, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    WIDTH: tl.constexpr = HEADS * SIZE + CHANNELS + HEADS
    m = tl.arange(0, CHUNK)
    d = tl.arange(0, PADDED_STATE)
    line = tl.program_id(1) * LINES + tl.arange(0, LINES)[None, :]
    column = head * SIZE + line
    shared_at = HEADS * SIZE + head // (HEADS // GROUPS) * STATE + d[None, :]
    rate = tl.load(rates + head)
    bias = tl.load(time_bias + head)
    own_share = tl.load(skip + head)

    state = tl.zeros((PADDED_STATE, LINES), tl.float32)
    in_state = (d < STATE)[:, None] & (line < SIZE)
    if states is not None:
        page = tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
        places = states + page + column * STATE + d[:, None]
        state = tl.load(places, in_state & (item.position > 0), 0.0)
    for start in range(0, item.size, CHUNK):
        tokens = item.token.to(tl.int64) + start + m
        real = start + m < item.size
        in_head = real[:, None] & (line < SIZE)
        in_group = real[:, None] & (d < STATE)[None, :]
        rows = convolved + tokens[:, None] * CHANNELS
        x = tl.load(rows + column, in_head, 0.0).to(tl.float32)
        b = tl.load(rows + shared_at, in_group, 0.0)
        c = tl.load(rows + shared_at + GROUPS * STATE, in_group, 0.0)
        time_at = (tokens + 1) * WIDTH - HEADS + head
        time = _time_step(partials, time_at, real, bias, least_time, most_time)

        since_start = tl.cumsum(rate * time, 0)
        to_end = tl.min(since_start)
        between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
        between = tl.where(m[:, None] >= m[None, :], between * time[None, :], 0.0)
        scores = tl.dot(c, tl.trans(b), input_precision="ieee") * between
        y = tl.exp(since_start)[:, None] * tl.dot(c, state.to(c.dtype), input_precision="ieee")
        y = tl.dot(scores.to(c.dtype), x.to(c.dtype), y, input_precision="ieee")
        lasting = (x * (time * tl.exp(to_end - since_start))[:, None]).to(b.dtype)
        state = tl.dot(tl.trans(b), lasting, state * tl.exp(to_end), input_precision="ieee")

        gate = load_product(partials, tokens[:, None] * WIDTH + column, in_head)
        y = (y + own_share * x) * activation(gate, "silu")
        tl.store(out + tokens[:, None] * HEADS * SIZE + column, y, in_head)
    if states is not None:
        tl.store(places, state, in_state)
