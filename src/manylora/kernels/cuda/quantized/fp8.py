"""Matrix products in FP8, on cards from Ada on.

Each token has a scale of its own, and is rounded alike in a step of any size, so no request changes
another's rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_map_only

from manylora.kernels.cuda import e4m3, overlap, tiling
from manylora.kernels.cuda.tiling import MatmulPlan, Tiling, find_tile, finish
from manylora.kernels.cuda.workspace import DeviceInfo
from manylora.kernels.formats import QuantizedMatrix
from manylora.kernels.interface import Launch, launch

_TILINGS = (
    Tiling(16, 64, 4, 8, 1),
    Tiling(32, 64, 4, 6, 1),
    Tiling(64, 64, 4, 6, 1),
    Tiling(128, 128, 8, 3, 1),
)
_MOST_TOKENS = 64
"""Beyond this many tokens, PyTorch's product is faster than ours on Hopper.

In smaller steps it is no faster than a product in 16 bits.
"""
LONGEST_ROW = 2**15
"""The most inputs of an FP8 product, since one program rounds a whole row."""


class Fp8Activations(NamedTuple):
    """A product's input in e4m3, with a scale for each token."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def empty_like(x: Tensor) -> "Fp8Activations":
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(len(x), 1, dtype=torch.float32)
        return Fp8Activations(codes, scales)

    @staticmethod
    def of(x: Tensor, launch: Launch) -> "Fp8Activations":
        rounded = Fp8Activations.empty_like(x)
        columns = triton.next_power_of_2(x.shape[1])
        launch(
            round_rows,
            grid=(len(x),),
            x=x.contiguous(),
            codes=rounded.codes,
            scales=rounded.scales,
            width=x.shape[1],
            COLUMNS=columns,
            num_warps=row_warps(columns),
        )
        return rounded


class WithFp8Copy(Tensor):
    """A kernel's output together with its values in FP8, which save the next product a launch.

    Models use it as any tensor. Every PyTorch operation on it drops the copy, since the operation
    may change the values or give out a view of them. So only a linear layer that is handed it
    untouched sees the copy.
    """

    tensor: Tensor
    rounded: Fp8Activations | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._drop_copy, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _drop_copy(self) -> Tensor:
        self.rounded = None
        return self.tensor


def with_fp8_copy(tensor: Tensor, codes: Tensor | None, scales: Tensor | None) -> Tensor:
    """The tensor with that copy, or the tensor itself if no copy was made."""
    if codes is None or scales is None:
        return tensor
    both = tensor.as_subclass(WithFp8Copy)
    both.tensor = tensor
    both.rounded = Fp8Activations(codes, scales)
    return both


def split_fp8_copy(x: Tensor) -> tuple[Tensor, Fp8Activations | None]:
    """The plain tensor, and its copy in FP8 if it still has one."""
    if isinstance(x, WithFp8Copy):
        return x.tensor, x.rounded
    return x, None


@dataclass(frozen=True, kw_only=True)
class Fp8:
    """A weight in e4m3 that multiplies with activations in e4m3."""

    dtype: torch.dtype
    codes: Tensor
    scales: Tensor
    """[1, outputs], or a row for every 128 inputs."""
    device_info: DeviceInfo
    tilings: Sequence[Tiling]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        return self.multiply(Fp8Activations.of(x, launch), bias, launch)

    @property
    def in_blocks(self) -> bool:
        return len(self.scales) > 1

    def multiply(self, x: Fp8Activations, bias: Tensor | None, launch: Launch = launch) -> Tensor:
        if self.uses_own_kernel(len(x.codes)):
            return self.plan(x, bias).product(launch).total()
        return torch._scaled_mm(
            x.codes, self.codes.T, x.scales, self.scales, bias, out_dtype=self.dtype
        )

    def uses_own_kernel(self, tokens: int) -> bool:
        """PyTorch's product serves only large steps on Hopper, in bfloat16, without blocks."""
        if self.in_blocks or self.device_info.capability != 90 or self.dtype != torch.bfloat16:
            return True
        return tokens <= _MOST_TOKENS

    def plan(self, x: Fp8Activations, bias: Tensor | None) -> MatmulPlan:
        arguments = {
            "x": x.codes,
            "x_scales": x.scales,
            "codes": self.codes,
            "scales": self.scales,
            "bias": bias,
            "IN_BLOCKS": self.in_blocks,
        }
        tiles = tiling.choose(self.tilings, len(x.codes))
        processors = self.device_info.processors
        return MatmulPlan(
            fp8_product, arguments, x.codes, self.shape[0], self.dtype, tiles, processors
        )

    def dense(self) -> Tensor:
        values = self.codes.to(self.dtype)  # scaled in place, as a stack of experts is large
        group_size = tiling.STEP if self.in_blocks else self.shape[1]
        for group, columns in enumerate(values.split(group_size, 1)):
            columns.mul_(self.scales[group, :, None])
        return values


def pack(matrix: QuantizedMatrix, dtype: torch.dtype, device_info: DeviceInfo) -> Fp8 | None:
    """The matrix as an FP8 weight, or None if it must multiply in 16 bits."""
    if not matrix.rounds_inputs or not device_info.has_fp8 or dtype.itemsize != 2:
        return None
    outputs, inputs = matrix.shape
    if outputs % 16 or inputs % 16 or inputs > LONGEST_ROW:
        return None
    in_blocks = matrix.scales.shape[1] > 1
    if in_blocks and not torch.equal(matrix.groups, torch.arange(inputs) // tiling.STEP):
        return None
    return Fp8(
        dtype=dtype,
        codes=matrix.codes.contiguous().view(torch.float8_e4m3fn),
        scales=matrix.scales.T.flatten().contiguous().view(-1, outputs),
        device_info=device_info,
        tilings=_TILINGS,
    )


def row_warps(width: int) -> int:
    """The warps of a program that holds a whole row of that width."""
    return min(16, max(1, triton.next_power_of_2(width) // 512))


@overlap.waits
@triton.jit
def round_rows(x, codes, scales, width, COLUMNS: tl.constexpr):
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    overlap.wait_then_admit()
    e4m3.store_rounded(
        codes, scales, tl.load(x + token * width + n, n < width, 0.0), token, n, width
    )


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def fp8_product(
    partials, tokens, inputs, outputs, x, x_scales, codes, scales, bias, IN_BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, of which Hopper wants 64 rows, so a tile can have as few as
    16 tokens.
    """
    row, column, first, stop = find_tile(tokens, inputs, outputs, ROWS, COLUMNS, STEP)
    m, n = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    within, real = n % outputs, m < tokens
    weights, rows = (
        codes + within.to(tl.int64)[:, None] * inputs,
        x + m.to(tl.int64)[None, :] * inputs,
    )
    overlap.follow()
    gains = tl.load(x_scales + m, real, 0.0)[None, :]
    if not IN_BLOCKS:
        gains *= tl.load(scales + within)[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    # So named, it also fetches the blocks' scales ahead.
    for step in tl.range(first, stop, num_stages=STAGES):
        k = step * STEP + tl.arange(0, STEP)
        w = tl.load(weights + k[None, :], (k < inputs)[None, :], 0.0)
        xs = tl.load(rows + k[:, None], real[None, :] & (k < inputs)[:, None], 0.0)
        if IN_BLOCKS:
            total += tl.dot(w, xs) * tl.load(scales + step * outputs + within)[:, None]
        else:  # Hopper's own FP8 sums drop bits, so they move to float32 often
            total = tl.dot(w, xs, total, max_num_imprecise_acc=128)
    finish(partials, total * gains, bias, m, n, tokens, outputs)
