"""DoRA's norms, in one pass over a weight in the form in which it is served."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.quantized.dequantize import CHUNK, load_chunk_whole
from manylora.kernels.cuda.quantized.fp8 import Fp8
from manylora.kernels.cuda.quantized.packed import PackedWeight
from manylora.kernels.formats import Dense, Joined, Unrounded
from manylora.kernels.interface import Launch, Weight

_ROWS = tl.constexpr(32)
_RANKS = tl.constexpr(16)


class RowNorms:
    """Measures some rows of one weight."""

    def __init__(
        self, arguments: dict[str, Any], shape: torch.Size, rows: range, sources: Tensor | None
    ) -> None:
        self.outputs = len(rows)
        self.inputs = shape[1]
        self._arguments = {
            "scales": None,
            "order": None,
            "GROUP": None,
            **arguments,
            "sources": sources,
            "first": rows.start,
            "count": len(rows),
            "outputs": shape[0],
            "inputs": shape[1],
        }

    @staticmethod
    def of(weight: Weight, rows: range, sources: Tensor | None) -> "RowNorms | None":
        """None if the kernel cannot read the weight.

        `sources` has each output's place among the rows, unless they are in order.
        """
        if isinstance(weight, Joined):
            for part in weight.parts:
                height = part.shape[0]
                if rows.start < height:
                    return RowNorms.of(part, rows, sources)
                rows = range(rows.start - height, rows.stop - height)
        arguments = _weight_arguments(weight)
        return RowNorms(arguments, weight.shape, rows, sources) if arguments else None

    def num_values(self, rank: int) -> int:
        """The length of the factors of that rank."""
        return rank * (self.inputs + self.outputs) + self.inputs

    def run(
        self, out: Tensor, out_start: int, factors: Tensor, start: int, rank: int, launch: Launch
    ) -> None:
        """Write the norms of W * columns + b a. From `start`, `factors` has a, b and columns."""
        launch(
            row_norms,
            grid=(triton.cdiv(self.outputs, _ROWS.value),),
            out=out,
            out_start=out_start,
            factors=factors,
            start=start,
            rank=rank,
            **self._arguments,
            num_stages=1,
        )


def _weight_arguments(weight: Weight) -> dict[str, Any] | None:
    if isinstance(weight, Dense | Unrounded) and weight.tensor.is_contiguous():
        return {"weight": weight.tensor, "KIND": None}
    if isinstance(weight, Fp8):
        kind = "blocks" if weight.in_blocks else "rows"
        return {"weight": weight.codes, "scales": weight.scales, "KIND": kind}
    if not isinstance(weight, PackedWeight):
        return None
    if weight.order is not None and len(weight.order) != weight.shape[1]:
        return None  # its padding cannot be told from its first input
    return {
        "weight": weight.words,
        "scales": weight.scales,
        "order": weight.order,
        "KIND": weight.kind,
        "GROUP": weight.group,
    }


@triton.jit
def _load_weights(
    weight, scales, n, chunk, outputs, inputs,
    DTYPE: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    if GROUP is not None:
        values = load_chunk_whole(weight, scales, n, chunk, outputs, DTYPE, KIND, GROUP)
    else:
        k = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        values = tl.load(weight + n.to(tl.int64)[:, None] * inputs + k, k < inputs, 0.0)
    values = values.to(tl.float32)
    if KIND == "blocks":
        values *= tl.load(scales + chunk * outputs + n)[:, None]
    elif KIND == "rows":
        values *= tl.load(scales + n)[:, None]
    return values


@triton.jit(do_not_specialize=["out_start", "start", "rank", "first", "count", "outputs"])
def row_norms(
    out, out_start, factors, start, rank, weight, scales, order, sources, first, count, outputs,
    inputs, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """KIND is that of a packed weight, what FP8's scales cover, or None for a plain weight."""
    a = factors + start
    b = a + rank * inputs
    columns = b + rank * count
    place = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    n = place % count
    rows = first + (n if sources is None else tl.load(sources + n))
    squares = tl.zeros((_ROWS, CHUNK), tl.float32)
    for chunk in range(tl.cdiv(inputs, CHUNK)):
        k = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        inside = k < inputs
        if order is not None:
            k = tl.load(order + k, inside, 0)
        total = _load_weights(
            weight, scales, rows, chunk, outputs, inputs, factors.dtype.element_ty, KIND, GROUP
        )
        total *= tl.load(columns + k, inside, 0.0)
        for low in range(0, rank, _RANKS):
            r = low + tl.arange(0, _RANKS)
            left = tl.load(b + n[:, None] * rank + r[None, :], (r < rank)[None, :], 0.0)
            right = tl.load(a + r[:, None] * inputs + k, (r < rank)[:, None] & inside, 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        squares += total * total
    tl.store(out + out_start + place, tl.sqrt_rn(tl.sum(squares, 1)), place < count)
