"""The base model's part: the experts' products as one grouped launch, their gate, and each token's
weighted sum.

Every tensor between them has a row for each pair. `update` holds the adapters' part, in the rows of
those tokens whose entry in `adapters` is not 0.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import overlap
from manylora.kernels.cuda.experts.lora import add_expansion
from manylora.kernels.cuda.experts.routing import find_tile, load_tile
from manylora.kernels.cuda.quantized import dequantize
from manylora.kernels.cuda.values import activation, load_product


@triton.jit
def _gated(gate, up, KIND: tl.constexpr, CLAMP: tl.constexpr):
    if CLAMP is None:
        return activation(gate, KIND) * up
    else:
        gate = tl.where(gate > CLAMP[0], CLAMP[0], gate)
        up = tl.where(up > CLAMP[0], CLAMP[0], tl.where(up < -CLAMP[0], -CLAMP[0], up))
        return gate * tl.sigmoid(gate * CLAMP[1]) * (up + 1)


@triton.jit
def _load_weights(weight, rows, k, INPUTS: tl.constexpr, STEP: tl.constexpr):
    at = weight + rows[:, None] * INPUTS + k[None, :]
    return tl.load(at) if INPUTS % STEP == 0 else tl.load(at, (k < INPUTS)[None, :], 0.0)


@triton.jit
def _with_bias(total, bias, rows):
    return total if bias is None else total + tl.load(bias + rows)[None, :]


@overlap.waits
@triton.jit(do_not_specialize=["site", "tokens"])
def multiply(
    out, x, weight, bias, shrunk, arena, adapters, counts, pairs, site, tokens, ranks,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr,
    CLAMP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """out = x W^T + bias + shrunk B, with each pair's own expert.

    The activation KIND follows, in which the first half gates the second if GATED.
    x has a row for each token if BY_TOKEN.
    """
    WIDTH: tl.constexpr = OUTPUTS // (1 + GATED)
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    overlap.follow()
    expert, first = find_tile(counts, tl.program_id(0) // BLOCKS, EXPERTS, PADDED, ROWS)
    if expert >= EXPERTS:
        return
    pair, real = load_tile(counts, pairs, tokens, expert, first, ROWS)
    source = x + (pair // TOP if BY_TOKEN else pair)[:, None] * INPUTS
    n = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    rows = expert.to(tl.int64) * OUTPUTS + n % WIDTH
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, STEP):
        k = start + tl.arange(0, STEP)
        xs = tl.load(source + k[None, :], real[:, None] & (k < INPUTS)[None, :], 0.0)
        total = tl.dot(
            xs, _load_weights(weight, rows, k, INPUTS, STEP).T, total, input_precision="ieee"
        )
        if GATED:
            up = tl.dot(
                xs,
                _load_weights(weight, rows + WIDTH, k, INPUTS, STEP).T,
                up,
                input_precision="ieee",
            )

    if shrunk is not None:
        owners, lows = (
            tl.load(adapters + pair // TOP, real, 0),
            shrunk + pair[:, None] * (1 + GATED) * ranks,
        )
        total, up = add_expansion(
            total, up, lows, ranks, owners, arena, site, expert, n, WIDTH, GATED
        )
    total = _with_bias(total, bias, rows)
    if GATED:
        total = _gated(total, _with_bias(up, bias, rows + WIDTH), KIND, CLAMP)
    elif KIND is not None:
        total = activation(total, KIND)
    tl.store(out + pair[:, None] * WIDTH + n[None, :], total, real[:, None] & (n < WIDTH)[None, :])


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def multiply_packed(
    out, x, words, scales, bias, counts, pairs, tokens, inputs, all_outputs,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """out = x W^T + bias, for weights in 4 or 8 bits."""
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    overlap.follow()
    expert, first = find_tile(counts, tl.program_id(0) // BLOCKS, EXPERTS, PADDED, ROWS)
    if expert >= EXPERTS:
        return
    pair, real = load_tile(counts, pairs, tokens, expert, first, ROWS)
    source = x + (pair // TOP if BY_TOKEN else pair) * inputs
    n = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    rows, chunks = expert * OUTPUTS + n % OUTPUTS, tl.cdiv(inputs, dequantize.CHUNK)
    total = dequantize.multiply(
        source, real, words, scales, rows, 0, chunks, inputs, all_outputs, KIND, GROUP, STAGES
    )
    total = _with_bias(total.T, bias, rows)
    tl.store(
        out + pair[:, None] * OUTPUTS + n[None, :], total, real[:, None] & (n < OUTPUTS)[None, :]
    )


@overlap.waits
@triton.jit
def activate_pairs(
    out, y, update, adapters,
    TOP: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr,
    CLAMP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """What `multiply` does with KIND, for packed weights or an update that was computed beside the
    product.
    """
    pair = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = n < WIDTH
    at = pair * (1 + GATED) * WIDTH + n
    overlap.follow()
    first = tl.load(y + at, inside, 0.0).to(tl.float32)
    if update is not None:
        adapted = inside & (tl.load(adapters + pair // TOP) != 0)
        first += tl.load(update + at, adapted, 0.0)
    if GATED:
        second = tl.load(y + at + WIDTH, inside, 0.0).to(tl.float32)
        if update is not None:
            second += tl.load(update + at + WIDTH, adapted, 0.0)
        result = _gated(first, second, KIND, CLAMP)
    else:
        result = activation(first, KIND)
    tl.store(out + pair * WIDTH + n, result, inside)


@overlap.waits
@triton.jit
def combine(
    out, y, update, adapters, shares, rows, shared, logit,
    TOP: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A token's pairs by their shares, in the order of its choices, and the shared expert, by its
    logit's sigmoid if it has one.
    """
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = (n < WIDTH) & (tl.load(rows + token) >= 0)
    if update is not None:
        adapted = real & (tl.load(adapters + token) != 0)
    total = tl.zeros((COLUMNS,), tl.float32)
    overlap.follow()
    for choice in tl.static_range(TOP):
        at = (token * TOP + choice) * WIDTH + n
        value = tl.load(y + at, real, 0.0).to(tl.float32)
        if update is not None:
            value += tl.load(update + at, adapted, 0.0)
        total += value * tl.load(shares + token * TOP + choice)
    if shared is not None:
        value = load_product(shared, token * WIDTH + n, real)
        if logit is not None:
            value *= tl.sigmoid(load_product(logit, token + tl.zeros_like(n), real))
        total += value
    tl.store(out + token * WIDTH + n, total, n < WIDTH)
