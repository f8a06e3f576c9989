"""Weights that stay in 4 or 8 bits and multiply in 16. Large steps expand one matrix at a time, and
call cuBLAS.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda import overlap, tiling
from manylora.kernels.cuda.padding import describe
from manylora.kernels.cuda.quantized.dequantize import (
    CHUNK,
    TILE,
    load_chunk,
    multiply,
    multiply_whole_chunks,
    part_width,
)
from manylora.kernels.cuda.tiling import MatmulPlan, Tiling, find_tile, finish
from manylora.kernels.cuda.workspace import DeviceInfo
from manylora.kernels.formats import TABLES, Kind, QuantizedMatrix
from manylora.kernels.interface import Launch, launch

_TILINGS = (
    Tiling(8, 64, 2, 4, 4, 512),
    Tiling(16, 64, 2, 4, 4, 512),
    Tiling(32, 128, 4, 3, 4, 512),
    Tiling(64, 128, 8, 3, 2, 512),
)
_HOPPER_TILINGS = (
    # Two or more programs fit on a multiprocessor, so that one expands while another multiplies.
    Tiling(8, 64, 2, 4, 4, 512),
    Tiling(16, 128, 4, 4, 4, 512),
    Tiling(32, 128, 4, 4, 4, 512),
    Tiling(64, 128, 4, 3, 3, 512),
    Tiling(128, 64, 4, 3, 2, 512),
)
_FLOAT32_TILINGS = (Tiling(16, 32, 4, 2, 4, 128),)
_MOST_TOKENS = 256
_MOST_TOKENS_ON_HOPPER = 512
"""In a larger step it is faster to expand the matrix first."""
_WARPGROUP = 4
_FEWEST_DESCRIBED_ROWS = 32
"""A smaller tile of x loads faster through pointers than through a tensor descriptor."""
_EXPANDED_ROWS = 32
_GROUP_SIZES = (128, 64, 32, 16)
_HALF_TILE = TILE.value // 2


@dataclass(frozen=True, kw_only=True)
class PackedWeight:
    """A weight that stays in 4 or 8 bits. The module `dequantize` describes its layout."""

    shape: torch.Size
    dtype: torch.dtype
    kind: Kind
    group: int
    """The inputs that share a scale: 16, 32, 64 or 128."""
    words: Tensor
    scales: Tensor
    order: Tensor | None
    """The input of each column, if sorting and padding the groups has moved any."""
    processors: int
    tilings: Sequence[Tiling]
    has_warpgroups: bool
    """Whether four warps multiply as one, as on Hopper in 16 bits."""

    @property
    def chunks(self) -> int:
        return len(self.scales) * max(self.group, TILE.value) // CHUNK.value

    def takes_whole_chunks(self, tiles: Tiling) -> bool:
        return self.has_warpgroups and tiles.warps >= _WARPGROUP

    def gather(self, x: Tensor) -> Tensor:
        """x with its columns in the order in which the kernels read them."""
        if self.order is None:
            return x.contiguous()
        return x.index_select(1, self.order)

    def matmul(self, x: Tensor, bias: Tensor | None = None, launch: Launch = launch) -> Tensor:
        plan = self.plan(x, bias)
        if plan:
            return plan.product(launch).total()
        return F.linear(self.gather(x), self._expand(launch), bias)

    def plan(self, x: Tensor, bias: Tensor | None) -> MatmulPlan | None:
        if len(x) > (_MOST_TOKENS_ON_HOPPER if self.has_warpgroups else _MOST_TOKENS):
            return None
        x = self.gather(x)
        tiles = tiling.choose(self.tilings, len(x))
        is_whole = self.takes_whole_chunks(tiles)
        is_aligned = x.shape[1] % 8 == 0 and x.data_ptr() % 16 == 0
        is_described = is_whole and is_aligned and tiles.rows >= _FEWEST_DESCRIBED_ROWS
        arguments = {
            "x": describe(x, tiles.rows, CHUNK.value) if is_described else x,
            "words": self.words,
            "scales": self.scales,
            "bias": bias,
            "KIND": self.kind,
            "GROUP": self.group,
            "WHOLE": is_whole,
            "DESCRIBED": is_described,
        }
        return MatmulPlan(
            packed_product, arguments, x, self.shape[0], self.dtype, tiles, self.processors
        )

    def dense(self) -> Tensor:
        columns = self._expand(launch)
        if self.order is None:
            return columns
        return columns.new_zeros(self.shape).index_add_(1, self.order, columns)

    def _expand(self, launch: Launch) -> Tensor:
        """The values in the model's dtype, with the columns in the kernels' order."""
        outputs, inputs = self.shape
        if self.order is not None:
            inputs = len(self.order)
        out = self.words.new_empty(outputs, inputs, dtype=self.dtype)
        launch(
            unpack,
            grid=(triton.cdiv(outputs, _EXPANDED_ROWS), self.chunks),
            out=out,
            words=self.words,
            scales=self.scales,
            inputs=inputs,
            outputs=outputs,
            KIND=self.kind,
            GROUP=self.group,
            ROWS=_EXPANDED_ROWS,
        )
        return out


def pack(
    matrix: QuantizedMatrix, dtype: torch.dtype, device_info: DeviceInfo
) -> PackedWeight | None:
    """The matrix in the kernels' layout, or None if its groups are too small to fill tiles."""
    shape = matrix.shape
    inputs = shape[1]
    order = _order(matrix.groups.numpy())
    if len(order) >= 2 * inputs and matrix.scales.shape[1] > 1:
        return None
    is_sorted = np.array_equal(order[:inputs], np.arange(inputs))
    stays_in_place = is_sorted and len(order) - inputs < TILE.value
    padded = np.pad(order, (0, -len(order) % CHUNK.value), constant_values=-1)
    if not stays_in_place or len(padded) > inputs:
        matrix = matrix.columns(torch.from_numpy(padded))
    stored_order = None
    if not stays_in_place:
        stored_order = torch.from_numpy(order).clamp(min=0).to(matrix.codes.device, torch.int32)
    group = _group_size(matrix.groups)
    has_warpgroups = device_info.capability == 90 and dtype.itemsize == 2
    tilings: Sequence[Tiling] = _TILINGS
    if has_warpgroups:
        tilings = _HOPPER_TILINGS
    elif dtype == torch.float32:
        tilings = _FLOAT32_TILINGS
    elif group == _HALF_TILE and 100 <= device_info.capability < 120:
        tilings = _TILINGS[:-1]  # the last would overflow Blackwell's tensor memory
    return PackedWeight(
        shape=shape,
        dtype=dtype,
        kind=matrix.kind,
        group=group,
        words=_words(matrix),
        scales=_scales(matrix, group, dtype).T.contiguous(),
        order=stored_order,
        processors=device_info.processors,
        tilings=tilings,
        has_warpgroups=has_warpgroups,
    )


def _group_size(groups: Tensor) -> int:
    """The largest size for which each run of that many columns lies in one group."""
    for size in _GROUP_SIZES[:-1]:
        if torch.equal(groups[::size].repeat_interleave(size), groups):
            return size
    return _GROUP_SIZES[-1]


def _words(matrix: QuantizedMatrix) -> Tensor:
    outputs = len(matrix)
    tiles = matrix.codes.reshape(outputs, -1, 2, TILE.value)
    if matrix.kind not in ("e4m3", "int8"):
        two_tiles_a_byte = tiles[:, :, 0] | tiles[:, :, 1] << 4
        tiles = two_tiles_a_byte.view(outputs, -1, 2, TILE.value)
    return tiles.permute(1, 0, 3, 2).contiguous().view(torch.int16).squeeze(3)


def _scales(matrix: QuantizedMatrix, group: int, dtype: torch.dtype) -> Tensor:
    """[outputs, runs]: the scale of each run of `group` columns, or of each pair of half tiles."""
    chosen = matrix.groups[::group].to(matrix.codes.device)
    scales = matrix.scales.index_select(1, chosen)
    if matrix.zeros is not None:
        # The scale is rounded to 24 bits, and the zero point takes the last eight.
        rounded_bits = (scales.view(torch.int32) + 128) & -256
        scales = (rounded_bits | matrix.zeros.index_select(1, chosen)).view(torch.float32)
    if group != _HALF_TILE:
        return scales
    if matrix.kind in TABLES:
        scales = scales.to(dtype)  # the kernel rounds them so in any case, and NVFP4 has many
    # Two scales make one integer, since Triton prefetches nothing of under 32 bits.
    return scales.contiguous().view(torch.int32 if scales.itemsize == 2 else torch.int64)


def _order(groups: np.ndarray) -> np.ndarray:
    """The inputs group by group, each group filled up with -1 to whole tiles, or to half of one if
    all are small.
    """
    counts = np.bincount(groups)
    padding = -counts % (TILE.value if counts.max() > _HALF_TILE else _HALF_TILE)
    inputs = np.argsort(groups, kind="stable")
    order = np.full((counts + padding).sum(), -1)
    order[np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups[inputs]]] = inputs
    return order


@overlap.waits
@triton.jit(do_not_specialize=["tokens"])
def packed_product(
    partials, tokens, inputs, outputs, x, words, scales, bias, KIND: tl.constexpr,
    GROUP: tl.constexpr, WHOLE: tl.constexpr, DESCRIBED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """x is a tensor descriptor if DESCRIBED."""
    tl.static_assert(STEP == CHUNK)
    row, column, first, stop = find_tile(tokens, inputs, outputs, ROWS, COLUMNS, STEP)
    m, n = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    overlap.follow()
    if WHOLE:
        source = x if DESCRIBED else x + m * inputs
        total = multiply_whole_chunks(
            source, row if DESCRIBED else None, m < tokens, words, scales, n % outputs, first, stop,
            inputs, outputs, partials.dtype.element_ty, KIND, GROUP, STAGES,
        )  # fmt: skip
    else:
        total = multiply(
            x + m * inputs, m < tokens, words, scales, n % outputs, first, stop,
            inputs, outputs, KIND, GROUP, STAGES,
        )  # fmt: skip
    finish(partials, total, bias, m, n, tokens, outputs)


@triton.jit
def unpack(
    out, words, scales, inputs, outputs, KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
):
    n, chunk = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    WIDTH: tl.constexpr = part_width(GROUP)
    for part in tl.static_range(TILE // WIDTH):
        tiles = load_chunk(
            words, scales, n % outputs, chunk, outputs, out.dtype.element_ty, KIND, GROUP, part
        )
        for index in tl.static_range(4):
            k = chunk * CHUNK + index * TILE + part * WIDTH + tl.arange(0, WIDTH)[None, :]
            tl.store(
                out + n.to(tl.int64)[:, None] * inputs + k,
                tiles[index],
                (n < outputs)[:, None] & (k < inputs),
            )
