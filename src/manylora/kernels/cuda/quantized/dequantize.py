"""Packed weights, turned into numbers in registers on their way into a product.

A row's inputs lie in chunks of 128, and a chunk is four tiles of 32. Word t of a chunk has the
codes of column t in all its tiles, so that a tile is a shift and a mask away, with no shuffle.
Words have 16 bits, like the numbers that they become, so Triton loads them straight into the layout
of the product's left operand.

    words   int16 [chunks, outputs, 32]; for 8-bit codes, [2 * chunks, outputs, 32]
    scales  float32 [groups, outputs]; an integer's zero point replaces the last eight bits

A group is one, two or four tiles, or half of one. In that case `scales` is [tiles, outputs], and
each of its integers holds two scales: in the model's dtype for 4-bit floats, and otherwise in
float32.
"""

import math

import torch
import triton
import triton.language as tl

from manylora.kernels.cuda import e4m3
from manylora.kernels.formats import TABLES

CHUNK = tl.constexpr(128)
TILE = tl.constexpr(32)
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def _both_halves(value: float, dtype: torch.dtype) -> str:
    return hex(0x10001 * int(torch.tensor(value, dtype=dtype).view(torch.uint16)))


def _lanes_value(kind: str, dtype: torch.dtype) -> list[str]:
    """PTX that puts the value of the code `lane % 16` in `own`."""
    pairs = torch.tensor(TABLES[kind], dtype=dtype).view(torch.uint32).tolist()
    lines = ["mov.u32 a, %laneid", "bfe.u32 b, a, 1, 3", "mov.b32 own, 0"]
    for index, pair in enumerate(pairs):
        lines += [f"setp.eq.u32 found, b, {index}", f"selp.b32 own, {pair:#x}, own, found"]
    return [*lines, "and.b32 a, a, 1", "shl.b32 a, a, 4", "shr.u32 own, own, a"]


def _shift_left(target: str, bits: int) -> str:
    if bits < 0:
        return f"shr.u32 {target}, $1, {-bits}"
    return f"shl.b32 {target}, $1, {bits}"


def _e2m1_value(dtype: torch.dtype, tile: int, fma: str) -> list[str]:
    """PTX that moves each code's bits to their places in a float, and mends the exponent's bias."""
    info = torch.finfo(dtype)
    last_bit = round(-math.log2(info.eps)) - 1
    return [
        _shift_left("a", last_bit - 4 * tile),
        f"and.b32 a, a, {0x70007 << last_bit:#x}",
        _shift_left("b", 12 - 4 * tile),
        "lop3.b32 a, b, 0x80008000, a, 0xea",
        f"mov.b32 own, {_both_halves(1 / info.smallest_normal, dtype)}",
        "mov.b32 b, 0x80008000",
        f"{fma} a, a, own, b",
    ]


def _assembly(kind: str, dtype: torch.dtype, tile: int) -> str:
    """PTX from two words ($1), their scales ($2) and their offsets ($3) to the two weights of a
    tile ($0).
    """
    fma = "fma.rn.bf16x2" if dtype == torch.bfloat16 else "fma.rn.f16x2"
    # In the last bits of a power of two whose last bit is worth 1, a code is a number already.
    if kind == "int4":
        lines = [
            f"shr.u32 a, $1, {4 * tile}",
            f"lop3.b32 a, a, 0xf000f, {_both_halves(1 / torch.finfo(dtype).eps, dtype)}, 0xea",
            f"mov.b32 b, {_both_halves(1, dtype)}",
            f"{fma} a, a, b, $3",
        ]
    elif kind == "e2m1":
        lines = _e2m1_value(dtype, tile, fma)
    else:  # each lane of the warp holds the value of one code, and the others fetch it from there
        lines = _lanes_value(kind, dtype)
        for half, shift in ("a", 4 * tile), ("b", 16 + 4 * tile):
            lines += [
                f"shr.u32 {half}, $1, {shift}",
                f"shfl.sync.idx.b32 {half}, own, {half}, 31, 0xffffffff",
            ]
        lines.append("prmt.b32 a, a, b, 0x5410")
    lines += ["mov.b32 b, 0x80008000", f"{fma} $0, a, $2, b"]
    return f"{{ .reg .b32 a, b, own; .reg .pred found; {'; '.join(lines)}; }}"


_TABLES = tl.constexpr(dict(TABLES))
_PTX = tl.constexpr(
    {
        (kind, dtype == torch.bfloat16): [_assembly(kind, dtype, tile) for tile in range(4)]
        for kind in ("int4", *TABLES)
        for dtype in (torch.bfloat16, torch.float16)
    }
)


@triton.constexpr_function
def _ptx(kind, dtype, tile):
    return _PTX.value[kind, dtype.is_bf16()][tile]


@triton.constexpr_function
def _value(kind, code):
    return _TABLES.value[kind][code]


@triton.jit
def _weights(words, scales, DTYPE: tl.constexpr, KIND: tl.constexpr, INDEX: tl.constexpr):
    """Tile INDEX of a chunk."""
    zeros = tl.zeros_like(scales)
    if KIND == "int4" or KIND == "int8":
        bits = scales.to(tl.int32, bitcast=True)
        scales, zeros = (bits & -256).to(tl.float32, bitcast=True), (bits & 255).to(tl.float32)
    if KIND == "e4m3":
        out = (e4m3.decode(words >> INDEX % 2 * 8).to(tl.float32) * scales).to(DTYPE)
    elif KIND == "int8":
        out = ((((words >> INDEX % 2 * 8) & 255).to(tl.float32) - zeros) * scales).to(DTYPE)
    elif tl.float32 != DTYPE:
        offsets = -zeros - (128 if tl.bfloat16 == DTYPE else 1024)
        operands = [words, scales.to(DTYPE), offsets.to(DTYPE)]
        out = tl.inline_asm_elementwise(
            _ptx(KIND, DTYPE, INDEX), "=r,r,r,r", operands, operands[1].dtype, True, 2
        )
    else:
        codes = (words >> 4 * INDEX) & 15
        values = codes.to(tl.float32) - zeros
        if KIND != "int4":
            for code in tl.static_range(16):
                values = tl.where(codes == code, _value(KIND, code), values)
        out = values * scales
    return out


@triton.constexpr_function
def part_width(group):
    """The columns of a tile that share a scale, and so are expanded together."""
    return min(group, TILE.value)


@triton.jit
def _load_scales(scales, DTYPE: tl.constexpr, GROUP: tl.constexpr, PART: tl.constexpr):
    stored = tl.load(scales)
    if GROUP >= TILE:
        out = stored
    elif stored.dtype == tl.int32:
        out = (stored >> 16 * PART).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        out = (stored >> 32 * PART).to(tl.int32).to(tl.float32, bitcast=True)
    return out[:, None]


@triton.jit
def load_chunk(
    words, scales, n, chunk, outputs, DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
    PART: tl.constexpr,
):  # fmt: skip
    """The four tiles of a chunk, for the rows n.

    If a tile has two groups, only each one's half number PART.
    """
    WIDTH: tl.constexpr = part_width(GROUP)
    plane = outputs.to(tl.int64) * TILE
    at = words + n.to(tl.int64)[:, None] * TILE + PART * WIDTH + tl.arange(0, WIDTH)[None, :]
    if KIND == "e4m3" or KIND == "int8":
        first, second = tl.load(at + 2 * chunk * plane), tl.load(at + (2 * chunk + 1) * plane)
    else:
        first = tl.load(at + chunk * plane)
        second = first
    TILES: tl.constexpr = GROUP // WIDTH  # that share a row of `scales`
    own = scales + chunk * (4 // TILES) * outputs + n
    scale0 = _load_scales(own, DTYPE, GROUP, PART)
    scale1 = _load_scales(own + outputs, DTYPE, GROUP, PART) if TILES == 1 else scale0
    scale2 = _load_scales(own + 2 // TILES * outputs, DTYPE, GROUP, PART) if TILES < 4 else scale0
    scale3 = _load_scales(own + 3 * outputs, DTYPE, GROUP, PART) if TILES == 1 else scale2
    return (
        _weights(first, scale0, DTYPE, KIND, 0),
        _weights(first, scale1, DTYPE, KIND, 1),
        _weights(second, scale2, DTYPE, KIND, 2),
        _weights(second, scale3, DTYPE, KIND, 3),
    )


@triton.jit
def _side_by_side(left, right):
    """This moves nothing: it only renames registers."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def load_chunk_whole(
    words, scales, n, chunk, outputs, DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr
):
    """The weights of a chunk, for the rows n."""
    a, b, c, d = load_chunk(words, scales, n, chunk, outputs, DTYPE, KIND, GROUP, 0)
    if GROUP < TILE:
        rest = load_chunk(words, scales, n, chunk, outputs, DTYPE, KIND, GROUP, 1)
        a = _side_by_side(a, rest[0])
        b = _side_by_side(b, rest[1])
        c = _side_by_side(c, rest[2])
        d = _side_by_side(d, rest[3])
    return _side_by_side(_side_by_side(a, b), _side_by_side(c, d))


@triton.jit
def multiply(
    rows, real, words, scales, n, first, stop, inputs, outputs, KIND: tl.constexpr,
    GROUP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """W[n] x^T in float32, over the chunks from first to stop.

    `rows` point at x's, and n must be within W.
    """
    total = tl.zeros((n.shape[0], rows.shape[0]), tl.float32)
    WIDTH: tl.constexpr = part_width(GROUP)
    for chunk in tl.range(first, stop, num_stages=STAGES):
        for part in tl.static_range(TILE // WIDTH):
            tiles = load_chunk(
                words, scales, n, chunk, outputs, rows.dtype.element_ty, KIND, GROUP, part
            )
            for index in tl.static_range(4):
                k = chunk * CHUNK + index * TILE + part * WIDTH + tl.arange(0, WIDTH)[:, None]
                x = tl.load(rows[None, :] + k, real[None, :] & (k < inputs), 0.0)
                total = tl.dot(tiles[index], x, total, input_precision="ieee")
    return total


@triton.jit
def multiply_whole_chunks(
    x, row, real, words, scales, n, first, stop, inputs, outputs,
    DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """As `multiply`, with one product for each chunk, which suits Hopper's warpgroups.

    x is a tensor descriptor whose tile starts at `row`. If `row` is None, it points at the rows.
    """
    total = tl.zeros((n.shape[0], real.shape[0]), tl.float32)
    tl.assume(first < stop)  # a path around the loop makes ptxas wait for every instruction
    for chunk in tl.range(first, stop, num_stages=STAGES):
        weights = load_chunk_whole(words, scales, n, chunk, outputs, DTYPE, KIND, GROUP)
        if row is None:
            k = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
            xs = tl.load(x[None, :] + k, real[None, :] & (k < inputs), 0.0)
        else:
            xs = x.load([row, chunk * CHUNK]).T
        total = _finished(tl.dot(weights, xs, total, input_precision="ieee"))
    return total


@triton.jit
def _finished(total):
    """Makes the loop wait for its product.

    Triton 3.6 would otherwise expand the next chunk into registers that the product still reads.
    """
    if _COMPILED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total
