"""How the CPU holds a matrix: as it was stored, in panels of 64 outputs, input by input.

One copy serves a single token, a long prompt and an embedding's lookups.
"""

import contextlib
import math
import mmap
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.cpu.product import multiply
from manylora.kernels.cpu.tile import PANEL
from manylora.kernels.formats import Kind, Matrix, QuantizedMatrix
from manylora.kernels.interface import Launch
from manylora.kernels.native.launch import launch as launch_native
from manylora.kernels.native.record import Constant, Record

_HUGE_PAGE = 2**21
_MAPPED_OUTPUTS = 2**23
"""From this size glibc maps each output anew, and would fault it in by small pages."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Panels:
    shape: torch.Size
    dtype: torch.dtype
    """The model's."""
    codes: Tensor
    """[panels, columns, PANEL]. Codes under 8 bits share a byte with the next columns'."""
    bits: int
    kind: Kind | None = None
    """None for plain floats, which have none of the fields below."""
    scales: Tensor | None = None
    """[panels, groups, PANEL]"""
    zeros: Tensor | None = None
    """As `scales`. None if every integer's zero point is its middle code."""
    row_scales: Tensor | None = None
    """[outputs]: a further factor."""
    groups: Tensor | None = None
    """The group of each column, in ascending order."""
    order: Tensor | None = None
    """The input that each column stands for, if they are not the same. -1 marks padding."""

    def matmul(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        launch: Launch | None = None,
        *,
        adapters: Record | None = None,
        sites: Record | None = None,
    ) -> Tensor:
        """Return x W^T + bias in x's dtype, with the LoRA of `adapters` at `sites`."""
        outputs, inputs = self.shape
        tokens, width = x.shape
        assert width == inputs
        dtype = x.dtype
        if dtype is not torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        if tokens * outputs < _MAPPED_OUTPUTS:
            y = x.new_empty((tokens, outputs))
        else:
            y = _allocate((tokens, outputs), torch.float32)
        if tokens:
            launch_native(
                multiply,
                tokens * outputs * inputs,
                x=x,
                y=y,
                bias=bias,
                tokens=tokens,
                matrix=self._record,
                ordered_x=x if self.order is None else x.index_select(1, self.order.clamp(min=0)),
                adapters=adapters,
                sites=sites,
            )
        return y if dtype is torch.float32 else y.to(dtype)

    def dense(self) -> Tensor:
        return self[torch.arange(self.shape[0])]

    def __getitem__(self, index: Tensor) -> Tensor:
        """Return these outputs' weights, in the model's dtype."""
        place = (index // PANEL, slice(None), index % PANEL)
        codes = self.codes[place]
        if self.kind is None:
            return codes.to(self.dtype)
        assert self.scales is not None and self.groups is not None
        scales = self.scales[place].float()
        if self.row_scales is not None:
            scales *= self.row_scales[index, None]
        zeros = None
        if self.zeros is not None:
            zeros = self.zeros[place]
        elif self.kind in ("int4", "int8"):
            zeros = torch.full_like(scales, 2 ** (self.bits - 1), dtype=torch.uint8)
        if codes.dtype == torch.int8:
            codes = codes.view(torch.uint8) ^ 128
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)
        codes = (codes.view(torch.uint8)[..., None] >> shifts) & (2**self.bits - 1)
        values = QuantizedMatrix(self.kind, codes.flatten(1), scales, self.groups, zeros).values()
        if self.order is not None:
            values = values[:, self.order.argsort()[-self.shape[1] :]]
        return values.to(self.dtype)

    @cached_property
    def _record(self) -> Record:
        columns = self.shape[1]
        num_groups = 0
        bounds = None
        if self.groups is not None and self.scales is not None:
            columns = len(self.groups)
            num_groups = self.scales.shape[1]
            bounds = torch.searchsorted(self.groups, torch.arange(num_groups + 1))
        return Record(
            outputs=self.shape[0],
            inputs=self.shape[1],
            columns=columns,
            codes=self.codes,
            bits=Constant(self.bits),
            kind=self.kind,
            scales=self.scales,
            zeros=self.zeros,
            row_scales=self.row_scales,
            groups=self.groups,
            num_groups=num_groups,
            bounds=bounds,
        )


def pack_table(matrix: Matrix, dtype: torch.dtype) -> Panels:
    if isinstance(matrix, QuantizedMatrix):
        return pack_quantized(matrix, dtype)
    return pack_plain(matrix, dtype)


def pack_plain(weight: Tensor, dtype: torch.dtype) -> Panels:
    """The weight keeps its own dtype."""
    bits = 8 * weight.dtype.itemsize
    return Panels(shape=weight.shape, dtype=dtype, codes=_in_panels(weight), bits=bits)


def pack_quantized(matrix: QuantizedMatrix, dtype: torch.dtype) -> Panels:
    shape = matrix.shape
    bits = _bits(matrix)
    order = _column_order(matrix.groups, 8 // bits)
    if order is not None:
        matrix = matrix.columns(order)

    zeros = matrix.zeros
    if zeros is not None and (zeros == 2 ** (bits - 1)).all():
        zeros = None
    codes = matrix.codes
    if matrix.kind == "e4m3":
        codes = codes.view(torch.float8_e4m3fn)
    elif bits == 8 and zeros is None:
        codes = (codes ^ 128).view(torch.int8)
    elif bits < 8:
        parts = codes.unflatten(1, (-1, 8 // bits)).unbind(2)
        codes = parts[0].clone()
        for number, part in enumerate(parts[1:], 1):
            codes |= part << (number * bits)

    scales = matrix.scales
    if matrix.row_scales is not None:
        scales = (scales / matrix.row_scales[:, None]).bfloat16()
    return Panels(
        shape=shape,
        dtype=dtype,
        codes=_in_panels(codes),
        bits=bits,
        kind=matrix.kind,
        scales=_in_panels(_narrowest(scales)),
        zeros=None if zeros is None else _in_panels(zeros),
        row_scales=matrix.row_scales,
        groups=matrix.groups.int(),
        order=order,
    )


def _bits(matrix: QuantizedMatrix) -> int:
    if matrix.kind in ("e4m3", "int8"):
        return 8
    if matrix.zeros is not None and max(matrix.codes.max(), matrix.zeros.max()) < 4:
        return 2
    return 4


def _column_order(groups: Tensor, per_byte: int) -> Tensor | None:
    """Sort the inputs by group, and pad each group to whole bytes. None if they are so already."""
    padding = -groups.bincount() % per_byte
    if not padding.any() and (groups.diff() >= 0).all():
        return None
    padded = torch.cat([groups, torch.repeat_interleave(padding)])
    order = padded.argsort(stable=True)
    return order.masked_fill(order >= len(groups), -1)


def _narrowest(scales: Tensor) -> Tensor:
    """Return the scales in 16 bits, if that loses nothing."""
    for dtype in torch.bfloat16, torch.float16:
        narrow = scales.to(dtype)
        if torch.equal(narrow.float(), scales.float()):
            return narrow
    return scales


def _in_panels(matrix: Tensor) -> Tensor:
    """Turn [outputs, columns] into [panels, columns, PANEL], padded with zeros."""
    outputs, columns = matrix.shape
    panels = _allocate((math.ceil(outputs / PANEL), columns, PANEL), matrix.dtype)
    if outputs % PANEL:
        matrix = F.pad(matrix, (0, 0, 0, -outputs % PANEL))
    return panels.copy_(matrix.unflatten(0, (-1, PANEL)).mT)


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor in huge pages, which are faster to fill and to read through."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype)
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
