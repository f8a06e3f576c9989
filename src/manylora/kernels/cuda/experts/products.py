"""The base model's part: the experts' products as one grouped launch, their gate, and each token's
weighted sum.

Every tensor between them has a row for each pair. `update` holds the adapters' part, in the rows of
those tokens whose entry in `adapters` is not 0.
"""

import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3, overlap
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
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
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
        owners = tl.load(adapters + pair // TOP, real, 0)
        lows = shrunk + pair[:, None] * (1 + GATED) * ranks
        total, up = add_expansion(
            total, up, lows, ranks, owners, arena, site, expert, n, WIDTH, GATED
        )
    total = _with_bias(total, bias, rows)
    if GATED:
        total = _gated(total, _with_bias(up, bias, rows + WIDTH), KIND, CLAMP)
    elif KIND is not None:
        total = activation(total, KIND)
    tl.store(out + pair[:, None] * WIDTH + n[None, :], total, real[:, None] & (n < WIDTH)[None, :])


@triton.jit
def _within(index, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Whether each index is below SIZE. The test compiles away if tiles fit exactly."""
    return (index < SIZE) | (SIZE % TILE == 0)


@triton.jit
def _add_block(
    total, xs, weight, scales, row, start, inside,
    INPUTS: tl.constexpr, STEP: tl.constexpr, DESCRIBED: tl.constexpr,
):  # fmt: skip
    """Hopper's own FP8 sums drop bits, so each block's moves to float32 as it is scaled."""
    n = tl.arange(0, total.shape[0])
    if DESCRIBED:
        w = weight.load([row, start])
    else:
        k = start + tl.arange(0, STEP)[None, :]
        at = weight + row.to(tl.int64) * INPUTS + (n[:, None] * INPUTS + k)
        w = tl.load(at, inside[:, None] & _within(k, INPUTS, STEP), 0.0)
    return total + tl.dot(w, xs) * tl.load(scales + row + n, inside, 0.0)[:, None]


@triton.jit
def _store_fp8_tile(targets, total, bias, first, n, inside, real):
    if bias is not None:
        total += tl.load(bias + first + n, inside, 0.0)[:, None]
    tl.store(targets[None, :] + n[:, None], total, real[None, :] & inside[:, None])


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def multiply_fp8(
    out, x, x_scales, weight, scales, bias, counts, pairs, tokens,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, IN_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    IN_HALVES: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    """out = x W^T + bias, with x and W in FP8. W is a tensor descriptor if IN_HALVES.

    The weights are the left operand, of which Hopper wants 64 rows, so a tile can have few pairs.
    """
    SPAN: tl.constexpr = COLUMNS * (1 + IN_HALVES)
    ACROSS: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN // REPEATS
    overlap.follow()
    expert, start = find_tile(counts, tl.program_id(0) // ACROSS, EXPERTS, PADDED, ROWS)
    if expert >= EXPERTS:
        return
    pair, real = load_tile(counts, pairs, tokens, expert, start, ROWS)
    source = pair // TOP if BY_TOKEN else pair
    first = expert * OUTPUTS
    for repeat in tl.range(0, REPEATS, flatten=REPEATS > 1, num_stages=STAGES):
        column = (tl.program_id(0) % ACROSS * REPEATS + repeat) * SPAN
        row = first + column
        n = column + tl.arange(0, COLUMNS)
        inside = _within(n, OUTPUTS, SPAN)
        next_inside = _within(n + COLUMNS, OUTPUTS, SPAN)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        second = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in tl.range(0, (INPUTS + STEP - 1) // STEP, num_stages=STAGES):
            k = step * STEP + tl.arange(0, STEP)[:, None]
            xs = tl.load(
                x + source[None, :] * INPUTS + k, real[None, :] & _within(k, INPUTS, STEP), 0.0
            )
            own = scales + step * (EXPERTS * OUTPUTS * IN_BLOCKS)
            total = _add_block(
                total, xs, weight, own, row, step * STEP, inside, INPUTS, STEP, IN_HALVES
            )
            if IN_HALVES:
                second = _add_block(
                    second, xs, weight, own, row + COLUMNS, step * STEP, next_inside, INPUTS, STEP,
                    True,
                )  # fmt: skip
        gains = tl.load(x_scales + source)[None, :]
        targets = out + pair * OUTPUTS
        _store_fp8_tile(targets, total * gains, bias, first, n, inside, real)
        if IN_HALVES:
            _store_fp8_tile(targets, second * gains, bias, first, n + COLUMNS, next_inside, real)


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def multiply_packed(
    out, x, words, scales, bias, counts, pairs, tokens, inputs, all_outputs,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP: tl.constexpr, BY_TOKEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr, WHOLE: tl.constexpr,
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
    rows = expert * OUTPUTS + n % OUTPUTS
    chunks = tl.cdiv(inputs, dequantize.CHUNK)
    if WHOLE:
        total = dequantize.multiply_whole_chunks(
            source, None, real, words, scales, rows, 0, chunks, inputs, all_outputs,
            x.dtype.element_ty, KIND, GROUP, STAGES,
        )  # fmt: skip
    else:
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
    out, codes, scales, y, update, adapters,
    TOP: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr,
    CLAMP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """What `multiply` does with KIND, for other weights or an update that was computed beside it.

    With `codes`, it also writes the result in FP8, and COLUMNS must cover a row.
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
    if codes is not None:
        e4m3.store_rounded(codes, scales, result, pair, n, WIDTH)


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
