"""The gated delta rule; see `DeltaWeights`. `decode` takes single tokens through the whole layer.

Longer spans go in chunks. `convolve` and `solve` do, for all chunks at once, whatever needs no
state. `scan` then carries the state through a span's chunks with matrix products alone.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda.entries import SCALE, load_item
from manylora.kernels.cuda.fused import norm_tensor
from manylora.kernels.cuda.values import activation, load_product
from manylora.kernels.mixers.recurrent_lists import CHUNK_ITEM


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@triton.jit
def _open(gate, SIGMOID: tl.constexpr):
    return tl.sigmoid(gate) if SIGMOID else activation(gate, "silu")


@triton.jit
def _gates(partials, at, mask, rates, time_bias, head, HEADS: tl.constexpr):
    """How much a token writes, and the logarithm of the state's decay before it.

    Both are 0 outside the mask.
    """
    write = tl.sigmoid(load_product(partials, at + head, mask))
    time = load_product(partials, at + HEADS + head, mask) + tl.load(time_bias + head)
    softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
    return tl.where(mask, write, 0.0), tl.where(mask, tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _convolve_token(
    partials, at, taps, history, position, n, CHANNELS: tl.constexpr, TAPS: tl.constexpr
):
    """Heads that share a key all store the same input, in the one place of the history that none of
    them reads.
    """
    x = load_product(partials, at + n, n >= 0)
    y = x * tl.load(taps + (TAPS - 1) * CHANNELS + n)
    for back in tl.static_range(1, TAPS):
        earlier = tl.load(
            history + (position + TAPS - back) % TAPS * CHANNELS + n, position >= back, 0.0
        )
        y += earlier * tl.load(taps + (TAPS - 1 - back) * CHANNELS + n)
    tl.store(history + position % TAPS * CHANNELS + n, x)
    return activation(y, "silu")


@triton.jit(do_not_specialize=["site"])
def decode(
    out, partials, items, states, histories, page_stride, page_table, table_width, taps, rates,
    time_bias,
    norm, arena, adapters, site, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    TAPS: tl.constexpr, SIGMOID_GATE: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """One value head of one token. The state passes through in blocks of LINES of its rows."""
    head, item = tl.program_id(0) % HEADS, load_item(items, tl.program_id(0) // HEADS, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    token, position = item.token.to(tl.int64), item.position
    at = token * (CHANNELS + HEADS * VALUE + 2 * HEADS)
    page = tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
    history, d = histories + page, tl.arange(0, KEY)
    channel = head // (HEADS // KEY_HEADS) * KEY + d
    q = (
        _unit(_convolve_token(partials, at, taps, history, position, channel, CHANNELS, TAPS))
        * KEY**-0.5
    )
    k = _unit(
        _convolve_token(
            partials, at, taps, history, position, channel + KEY_HEADS * KEY, CHANNELS, TAPS
        )
    )
    write, log_decay = _gates(
        partials, at + CHANNELS + HEADS * VALUE, head >= 0, rates, time_bias, head, HEADS
    )

    block, line = tl.arange(0, VALUE // LINES)[:, None], tl.arange(0, LINES)
    n = block * LINES + line[None, :]
    channels = 2 * KEY_HEADS * KEY + head * VALUE + n
    values = _convolve_token(partials, at, taps, history, position, channels, CHANNELS, TAPS)
    gate = _open(load_product(partials, at + CHANNELS + head * VALUE + n, n >= 0), SIGMOID_GATE)
    gate *= norm_tensor(norm, arena, adapters, token, site, SCALE, n, n >= 0)
    y = tl.zeros((VALUE // LINES, LINES), tl.float32)
    for index in range(VALUE // LINES):
        places = states + page + (head * VALUE + index * LINES + line[:, None]) * KEY + d[None, :]
        state = tl.load(places, position > 0, 0.0) * tl.exp(log_decay)
        v = tl.sum(tl.where(block == index, values, 0.0), 0)
        state += (write * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
        tl.store(places, state)
        y = tl.where(block == index, tl.sum(state * q[None, :], 1)[None, :], y)
    tl.store(
        out + (token * HEADS + head) * VALUE + n, y * tl.rsqrt(tl.sum(y * y) / VALUE + eps) * gate
    )


@triton.jit
def _convolve_chunk(
    partials, taps, history, item, n, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    m = tl.arange(0, CHUNK)[:, None]
    y = tl.zeros((CHUNK, n.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        in_span = item.offset + m >= back
        x = load_product(
            partials, (item.token.to(tl.int64) + m - back) * WIDTH + n, in_span & (m < item.size)
        )
        if history is not None and back > 0:  # noqa: SIM102 (this one is decided when compiling)
            if item.offset < back:
                position = item.position + m - back
                x += tl.load(
                    history + (position + TAPS) % TAPS * CHANNELS + n,
                    ~in_span & (position >= 0),
                    0.0,
                )
        y += x * tl.load(taps + (TAPS - 1 - back) * CHANNELS + n)
    return activation(y, "silu")


@triton.jit
def convolve(
    mixed, partials, items, histories, page_stride, page_table, table_width, taps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """One head of queries, keys or values for one chunk."""
    ALL: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, item = tl.program_id(0) % ALL, load_item(items, tl.program_id(0) // ALL, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE + 2 * HEADS
    history = histories
    if histories is not None:
        history += tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
    m = tl.arange(0, CHUNK)[:, None]
    target = mixed + (item.token.to(tl.int64) + m) * CHANNELS
    if head < 2 * KEY_HEADS:
        d = head * KEY + tl.arange(0, KEY)[None, :]
        unit = _unit(
            _convolve_chunk(partials, taps, history, item, d, CHANNELS, WIDTH, TAPS, CHUNK)
        )
        tl.store(target + d, unit * tl.where(head < KEY_HEADS, KEY**-0.5, 1.0), m < item.size)
    else:
        n = 2 * KEY_HEADS * KEY + (head - 2 * KEY_HEADS) * VALUE + tl.arange(0, VALUE)[None, :]
        values = _convolve_chunk(partials, taps, history, item, n, CHANNELS, WIDTH, TAPS, CHUNK)
        tl.store(target + n, values, m < item.size)


@triton.jit
def solve(
    matrices, log_decays, mixed, partials, items, rates, time_bias,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """For one head of one chunk: what turns surprises into writes, what turns writes into outputs,
    and the decay.
    """
    head, item = tl.program_id(0) % HEADS, load_item(items, tl.program_id(0) // HEADS, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    m = tl.arange(0, CHUNK)
    i, j, tokens, real = m[:, None], m[None, :], item.token.to(tl.int64) + m, m < item.size
    at = (tokens + 1) * (CHANNELS + HEADS * VALUE + 2 * HEADS) - 2 * HEADS
    write, log_decay = _gates(partials, at, real, rates, time_bias, head, HEADS)
    since_start = tl.cumsum(log_decay, 0)
    tl.store(log_decays + tokens * HEADS + head, since_start, real)
    between = tl.where(
        i >= j, tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0)), 0.0
    )
    queries = (
        mixed
        + tokens[:, None] * CHANNELS
        + head // (HEADS // KEY_HEADS) * KEY
        + tl.arange(0, KEY)[None, :]
    )
    q, k = (
        tl.load(queries, real[:, None], 0.0),
        tl.load(queries + KEY_HEADS * KEY, real[:, None], 0.0),
    )
    target = matrices + (tokens[:, None] * HEADS + head) * 2 * CHUNK + j
    tl.store(
        target + CHUNK, tl.dot(q, tl.trans(k), input_precision="ieee") * between, real[:, None]
    )

    # The inverse of 1 + lower, from that of its diagonal blocks, doubling their size. A power
    # series would cancel.
    lower = tl.where(
        i > j, tl.dot(k, tl.trans(k), input_precision="ieee") * between * write[:, None], 0.0
    )
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    size = 2
    while size < CHUNK:
        corners = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
        size *= 2
    tl.store(target, inverse * write[None, :], real[:, None])


@triton.jit
def _remember(
    history, partials, item, n, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr
):
    for back in tl.static_range(1, TAPS):
        if item.size >= back:
            x = load_product(
                partials, (item.token.to(tl.int64) + item.size - back) * WIDTH + n, n >= 0
            )
            tl.store(history + (item.position + item.size - back) % TAPS * CHANNELS + n, x)


@triton.jit(do_not_specialize=["site"])
def scan(
    out, matrices, log_decays, mixed, partials, items, states, histories, page_stride, page_table,
    table_width,
    norm, arena, adapters, site, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    TAPS: tl.constexpr, SIGMOID_GATE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One value head of one whole span."""
    head, item = tl.program_id(0) % HEADS, load_item(items, tl.program_id(0) // HEADS, CHUNK_ITEM)
    if item.size == 0:
        return
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE + 2 * HEADS
    m, d, n = tl.arange(0, CHUNK), tl.arange(0, KEY), tl.arange(0, VALUE)
    query_at, value_at = (
        head // (HEADS // KEY_HEADS) * KEY + d,
        2 * KEY_HEADS * KEY + head * VALUE + n,
    )
    state = tl.zeros((KEY, VALUE), tl.float32)
    if states is not None:
        page = tl.load(page_table + item.row * table_width).to(tl.int64) * page_stride
        places = states + page + (head * VALUE + n[None, :]) * KEY + d[:, None]
        state = tl.load(places, item.position > 0, 0.0)
        _remember(histories + page, partials, item, query_at, CHANNELS, WIDTH, TAPS)
        _remember(
            histories + page, partials, item, query_at + KEY_HEADS * KEY, CHANNELS, WIDTH, TAPS
        )
        _remember(histories + page, partials, item, value_at, CHANNELS, WIDTH, TAPS)
    gain = norm_tensor(norm, arena, adapters, item.token, site, SCALE, n, n >= 0)
    for start in range(0, item.size, CHUNK):
        token, real = item.token.to(tl.int64) + start, (start + m < item.size)[:, None]
        rows = mixed + token * CHANNELS + m[:, None] * CHANNELS
        q = tl.load(rows + query_at[None, :], real, 0.0)
        k = tl.load(rows + KEY_HEADS * KEY + query_at[None, :], real, 0.0)
        v = tl.load(rows + value_at[None, :], real, 0.0)
        own = (
            matrices
            + (token * HEADS + head) * 2 * CHUNK
            + m[:, None] * HEADS * 2 * CHUNK
            + m[None, :]
        )
        since_start = tl.load(
            log_decays + token * HEADS + head + m * HEADS, start + m < item.size, 0.0
        )
        to_end = tl.min(since_start)

        rounded, decay = state.to(k.dtype), tl.exp(since_start)[:, None]
        surprise = v - decay * tl.dot(k, rounded, input_precision="ieee")
        written = tl.dot(tl.load(own, real, 0.0), surprise.to(k.dtype), input_precision="ieee")
        y = decay * tl.dot(q, rounded, input_precision="ieee")
        y = tl.dot(tl.load(own + CHUNK, real, 0.0), written.to(k.dtype), y, input_precision="ieee")
        lasting = (written * tl.exp(to_end - since_start)[:, None]).to(k.dtype)
        state = tl.dot(tl.trans(k), lasting, state * tl.exp(to_end), input_precision="ieee")

        gate = load_product(
            partials,
            token * WIDTH + CHANNELS + head * VALUE + (m[:, None] * WIDTH + n[None, :]),
            real,
        )
        y *= (
            tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / VALUE + eps)
            * gain[None, :]
            * _open(gate, SIGMOID_GATE)
        )
        tl.store(
            out + (token * HEADS + head) * VALUE + m[:, None] * HEADS * VALUE + n[None, :], y, real
        )
    if states is not None:
        tl.store(places, state)
