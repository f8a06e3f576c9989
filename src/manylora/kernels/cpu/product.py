"""The kernel that multiplies by a matrix in `Panels`, and adds each token's LoRA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from manylora.kernels.cpu import lora
from manylora.kernels.cpu.tile import HEIGHTS, PANEL, accumulate, plain_reader
from manylora.kernels.formats import TABLES

if TYPE_CHECKING:
    from manylora.kernels.cpu.tile import PanelReader
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Lanes, Pointer, Value

_BLOCK_ROWS = 96
_CHUNK_INPUTS = 512
"""A block of rows passes over this much of a panel at a time, so that both stay in the cache."""
_CODED_ROWS = 4
"""With more rows, codes are expanded to floats once, and not again for each tile."""
_PREFETCH_BYTES = 4096
_LINE_BYTES = 64


def multiply(
    b: Builder,
    x: Pointer,
    y: Pointer,
    bias: Pointer | None,
    tokens: Value,
    matrix: Any,
    ordered_x: Pointer,
    adapters: Any,
    sites: Any,
) -> None:
    """y = x W^T + bias + LoRA. `ordered_x` has x's columns in the order of the matrix's."""
    sums = b.scratch(_BLOCK_ROWS * PANEL)
    panels = matrix.outputs.ceil_div(PANEL)
    blocks = tokens.ceil_div(_BLOCK_ROWS)
    block_rows = tokens.ceil_div(blocks * HEIGHTS[0]) * HEIGHTS[0]
    for task in b.tasks(blocks * panels):
        panel = task % panels
        first_row = task // panels * block_rows
        rows = (tokens - first_row).at_most(block_rows)
        for index in b.range(0, rows * PANEL, b.lanes):
            sums[b.at(index)] = 0.0
        own_x = ordered_x + first_row * matrix.columns
        for start in b.range(0, matrix.columns, _CHUNK_INPUTS):
            _Chunk(b, matrix, panel, start).multiply(own_x, rows, sums)

        first = panel * PANEL
        for lanes in b.vectors((matrix.outputs - first).at_most(PANEL)):
            offset = 0.0 if bias is None else (bias + first)[lanes]
            factor = 1.0 if matrix.row_scales is None else (matrix.row_scales + first)[lanes]
            for row in b.range(0, rows):
                target = y + ((first_row + row) * matrix.outputs + first)
                target[lanes] = (sums + row * PANEL)[lanes] * factor + offset

    if adapters:
        # These small tasks keep a thread busy while another finishes its last panel.
        lora.shrink(b, x, matrix.inputs, adapters, sites)
        b.barrier()
        lora.expand(b, y, matrix.outputs, adapters, sites)


class _Chunk:
    """Some inputs of one panel."""

    def __init__(self, b: Builder, matrix: Any, panel: Value, start: Value) -> None:
        self._b = b
        self._matrix = matrix
        self._panel = panel
        self._start = start
        self._stop = (start + _CHUNK_INPUTS).at_most(matrix.columns)
        self._per_byte = max(1, 8 // matrix.bits)
        self._codes = matrix.codes + panel * (matrix.columns // self._per_byte * PANEL)
        self._input_bytes = PANEL * matrix.bits // 8

    def multiply(self, x: Pointer, rows: Value, sums: Pointer) -> None:
        b = self._b
        if self._matrix.scales is None:
            read = plain_reader(b, self._codes, self._start, self._stop)
            self._in_tiles(x, rows, sums, read, HEIGHTS)
            return
        with b.when(rows <= _CODED_ROWS):
            self._in_tiles(x, rows, sums, self._decode, range(_CODED_ROWS, 0, -1))
        with b.when(rows > _CODED_ROWS):
            floats = b.scratch(_CHUNK_INPUTS * PANEL) + self._start * -PANEL
            columns = [b.at(column) for column in range(0, PANEL, b.lanes)]
            for index, weights in self._decode(columns):
                for lanes, weight in zip(columns, weights, strict=True):
                    (floats + index * PANEL)[lanes] = weight
            read = plain_reader(b, floats, self._start, self._stop)
            self._in_tiles(x, rows, sums, read, HEIGHTS)

    def _in_tiles(
        self, x: Pointer, rows: Value, sums: Pointer, read: PanelReader, heights: Sequence[int]
    ) -> None:
        """Memory is read ahead meanwhile. If there are several tiles, each fetches its share of
        the next chunk.
        """
        b = self._b
        tiles = rows.ceil_div(heights[0])
        count = self._stop - self._start
        pace = b.integer(self._input_bytes).ceil_div(tiles)
        lead = (rows <= _CODED_ROWS).choose(_PREFETCH_BYTES, count * self._input_bytes)
        ahead = self._codes.view(torch.uint8) + (self._start * self._input_bytes + lead)
        for tile in b.tiles(rows, heights):
            share = ahead + (tile[0] // heights[0] * count - self._start) * pace
            accumulate(
                b,
                [sums + row * PANEL for row in tile],
                [x + row * self._matrix.columns for row in tile],
                partial(self._prefetching, read, share, pace),
            )

    def _prefetching(
        self, read: PanelReader, ahead: Pointer, pace: Value, columns: Sequence[Lanes]
    ) -> Iterator[tuple[Value, list[Value]]]:
        for number, (index, weights) in enumerate(read(columns)):
            if number == 0:  # of the inputs that share a byte
                for line in range(0, self._input_bytes * self._per_byte, _LINE_BYTES):
                    (ahead + (index * pace + line)).prefetch()
            yield index, weights

    def _decode(self, columns: Sequence[Lanes]) -> Iterator[tuple[Value, list[Value]]]:
        """The `PanelReader` of quantized matrices."""
        b = self._b
        matrix = self._matrix
        for group in b.range(matrix.groups[self._start], matrix.groups[self._stop - 1] + 1):
            place = (self._panel * matrix.num_groups + group) * PANEL
            (matrix.scales + (place + 16 * PANEL)).prefetch()
            scales = [(matrix.scales + place)[lanes] for lanes in columns]
            if matrix.zeros is not None:
                offsets = [
                    (matrix.zeros + place)[lanes].to_float() * scale
                    for lanes, scale in zip(columns, scales, strict=True)
                ]
            start = matrix.bounds[group].at_least(self._start) // self._per_byte
            stop = matrix.bounds[group + 1].at_most(self._stop) // self._per_byte
            for line in b.range(start, stop):
                stored = [(self._codes + line * PANEL)[lanes] for lanes in columns]
                for part in range(self._per_byte):
                    weights = [
                        self._value(codes, part) * scale
                        for codes, scale in zip(stored, scales, strict=True)
                    ]
                    if matrix.zeros is not None:
                        weights = [
                            weight - offset for weight, offset in zip(weights, offsets, strict=True)
                        ]
                    yield line * self._per_byte + part, weights

    def _value(self, stored: Value, part: int) -> Value:
        """Return what one of a byte's codes stands for, before its scale and its zero point."""
        b = self._b
        matrix = self._matrix
        if matrix.kind == "e4m3":
            return stored
        if matrix.bits == 8:
            return stored.to_float()
        codes = stored >> (part * matrix.bits)
        if matrix.kind in TABLES:
            return b.look_up(TABLES[matrix.kind], codes)
        levels = 2**matrix.bits
        middle = levels // 2 if matrix.zeros is None else 0
        if b.lanes == 16:  # one instruction in place of three
            return b.look_up([float(code % levels - middle) for code in range(16)], codes)
        return ((codes & (levels - 1)) - middle).to_float()
