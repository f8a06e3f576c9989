"""LinearLauncher in FP8, on cards from Ada on.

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
"""Beyond this, on Hopper, PyTorch's product is the faster.

In small steps it is no faster than one in 16 bits.
"""
LONGEST_ROW = 2**15
"""One program rounds a row."""


class Fp8Activations(NamedTuple):
    codes: Tensor
    scales: Tensor

    @staticmethod
    def empty_like(x: Tensor) -> "Fp8Activations":
        return Fp8Activations(
            x.new_empty(x.shape, dtype=torch.float8_e4m3fn),
            x.new_empty(len(x), 1, dtype=torch.float32),
        )

    @staticmethod
    def of(x: Tensor, launch: Launch) -> "Fp8Activations":
        rounded, columns = Fp8Activations.empty_like(x), triton.next_power_of_2(x.shape[1])
        launch(
            round_rows,
            (len(x),),
            x.contiguous(),
            *rounded,
            x.shape[1],
            columns,
            num_warps=row_warps(columns),
        )
        return rounded


class WithFp8Copy(Tensor):
    """A kernel's output, together with the same values in FP8. That saves the next product a
    launch.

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

    def multiply(self, x: Fp8Activations, bias: Tensor | None, launch: Launch = launch) -> Tensor:
        if self.plans(len(x.codes)):
            return self.plan(x, bias).product(launch).total()
        return torch._scaled_mm(
            x.codes, self.codes.T, x.scales, self.scales, bias, out_dtype=self.dtype
        )

    def plans(self, tokens: int) -> bool:
        in_blocks = len(self.scales) > 1
        return (
            tokens <= _MOST_TOKENS
            or self.device_info.capability != 90
            or self.dtype != torch.bfloat16
            or in_blocks
        )

    def plan(self, x: Fp8Activations, bias: Tensor | None) -> MatmulPlan:
        arguments = *x, self.codes, self.scales, bias, len(self.scales) > 1
        tiles = tiling.choose(self.tilings, len(x.codes))
        return MatmulPlan(
            fp8_product,
            arguments,
            x.codes,
            self.shape[0],
            self.dtype,
            tiles,
            self.device_info.processors,
        )

    def dense(self) -> Tensor:
        groups = torch.arange(self.shape[1]) // tiling.STEP * (len(self.scales) > 1)
        return (
            QuantizedMatrix("e4m3", self.codes.view(torch.uint8), self.scales.T, groups)
            .values()
            .to(self.dtype)
        )


def pack(codes: QuantizedMatrix, dtype: torch.dtype, device_info: DeviceInfo) -> Fp8 | None:
    """None if this matrix must multiply in 16 bits."""
    outputs, inputs = codes.shape
    in_blocks = codes.scales.shape[1] > 1
    suits = codes.rounds_inputs and device_info.has_fp8 and dtype.itemsize == 2
    if not suits or outputs % 16 or inputs % 16 or inputs > LONGEST_ROW:
        return None
    if in_blocks and not torch.equal(codes.groups, torch.arange(inputs) // tiling.STEP):
        return None
    return Fp8(
        dtype=dtype,
        codes=codes.codes.contiguous().view(torch.float8_e4m3fn),
        scales=codes.scales.T.flatten().contiguous().view(-1, outputs),
        device_info=device_info,
        tilings=_TILINGS,
    )


def row_warps(width: int) -> int:
    """For a program that holds a whole row."""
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
