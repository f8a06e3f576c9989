"""LoRA straight from the arena's tables, at any mix of adapters and ranks.

`shrink` multiplies by A, and `expand` by B. Both work through a list of items, each a few rows that
share an adapter.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manylora.kernels.interface import Group, LinearWeights
from manylora.kernels.native.launch import launch
from manylora.kernels.native.record import Record
from manylora.kernels.table import BLOCK, ENTRY, Field, Resident

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value

NO_EXPERT = -1
_MAX_PARTS = 4
_ITEM_ROWS = 32
_ITEM_FIELDS = 4
_TASK_RANKS = 16
_TASK_COLUMNS = 512
"""Threads share an item by so many ranks of A, and so many columns of B."""


def list_adapters(runs: Sequence[tuple[Resident, slice, int]], rank: int) -> Record | None:
    """Describe runs of rows, each with its adapter and expert, for the kernels.

    `rank` is the largest that they have at the sites where this is used.
    """
    if not runs:
        return None
    items = []
    for adapter, rows, expert in runs:
        for first in range(rows.start, rows.stop, _ITEM_ROWS):
            items.append((adapter.start, first, min(_ITEM_ROWS, rows.stop - first), expert))
    tokens = max(rows.stop for _, rows, _ in runs)
    return Record(
        arena=runs[0][0].arena,
        items=torch.tensor(items),
        count=len(items),
        rank=rank,
        shrunk=torch.empty(tokens, _MAX_PARTS, rank, dtype=torch.float32),
    )


@functools.cache
def list_sites(first: int, widths: tuple[int, ...]) -> Record:
    """Describe the sites of a layer's parts, whose outputs lie side by side."""
    assert len(widths) <= _MAX_PARTS
    edges = torch.tensor([0, *widths]).cumsum(0)
    return Record(first=first, count=len(widths), edges=edges, widest=max(widths))


def add_lora(x: Tensor, y: Tensor, adapters: Record, sites: Record) -> None:
    """Adapt a base product that was made elsewhere, in place."""
    assert y.is_contiguous() and len(x) == len(y)
    launch(
        _adapt,
        _TASK_RANKS * (x.numel() + y.numel()),
        x=x.contiguous(),
        y=y,
        inputs=x.shape[1],
        outputs=y.shape[1],
        adapters=adapters,
        sites=sites,
    )


def add_head_lora(y: Tensor, x: Tensor, weights: LinearWeights, groups: Sequence[Group]) -> None:
    """The CPU's `AddLora`."""
    runs = [(adapter, slice(first, stop), NO_EXPERT) for adapter, first, stop in groups if adapter]
    rank = max((adapter.entry(weights.site)[Field.RANK] for adapter, _, _ in runs), default=0)
    adapters = list_adapters(runs, rank)
    if adapters:
        add_lora(x, y, adapters, list_sites(weights.site, weights.widths))


def _adapt(
    b: Builder, x: Pointer, y: Pointer, inputs: Value, outputs: Value, adapters: Any, sites: Any
) -> None:
    shrink(b, x, inputs, adapters, sites)
    b.barrier()
    expand(b, y, outputs, adapters, sites)


class _Item:
    """An item's rows, and what its adapter has for one part of the layer."""

    def __init__(self, b: Builder, number: Value, adapters: Any, sites: Any) -> None:
        fields = adapters.items + number // sites.count * _ITEM_FIELDS
        self.part = number % sites.count
        self.first_row = fields[1]
        self.rows = fields[2]
        self._adapters = adapters
        self._start = adapters.arena + fields[0] * BLOCK
        self.entry = self._start.view(torch.int32) + (sites.first + self.part) * ENTRY
        self.rank = b.variable(self.entry[Field.RANK])
        self.a_row = b.variable(b.integer(0))
        self.b_row = b.variable(b.integer(0))
        expert = fields[3]
        with b.when((expert > NO_EXPERT) & (self.rank > 0)):
            index = self.tensor(Field.INDEX).view(torch.int32) + expert * 3
            self.rank.set(index[0])
            self.a_row.set(index[1])
            self.b_row.set(index[2])

    def tensor(self, field: Field) -> Pointer:
        return self._start + self.entry[field] * BLOCK

    def shrunk(self, row: Value) -> Pointer:
        place = (self.first_row + row) * _MAX_PARTS + self.part
        return self._adapters.shrunk + place * self._adapters.rank


def shrink(b: Builder, x: Pointer, inputs: Value, adapters: Any, sites: Any) -> None:
    pieces = adapters.rank.ceil_div(_TASK_RANKS)
    tile_ranks = 4
    heights = (4, 2, 1) if b.processor.accumulators >= 16 else (2, 1)
    for task in b.tasks(adapters.count * sites.count * pieces):
        item = _Item(b, task // pieces, adapters, sites)
        a = item.tensor(Field.A) + item.a_row * inputs
        start = task % pieces * _TASK_RANKS
        stop = item.rank.at_most(start + _TASK_RANKS)
        for rows in b.tiles(item.rows, heights):
            own_x = [x + (item.first_row + row) * inputs for row in rows]
            for first in b.range(start, stop, tile_ranks):
                # Past the end, the last rank is computed again.
                ranks = [(first + offset).at_most(stop - 1) for offset in range(tile_ranks)]
                totals = [[b.accumulator() for _ in ranks] for _ in rows]
                for lanes in b.vectors(inputs):
                    weights = [(a + rank * inputs)[lanes] for rank in ranks]
                    for source, row_totals in zip(own_x, totals, strict=True):
                        values = source[lanes]
                        for total, weight in zip(row_totals, weights, strict=True):
                            total += values * weight
                for row, row_totals in zip(rows, totals, strict=True):
                    for rank, total in zip(ranks, row_totals, strict=True):
                        item.shrunk(row)[rank] = total.sum()


def expand(b: Builder, y: Pointer, outputs: Value, adapters: Any, sites: Any) -> None:
    """Apply each adapter's scale and bias to the base product in y, and add its LoRA."""
    pieces = sites.widest.ceil_div(_TASK_COLUMNS)
    tile_vectors = 4 if b.processor.accumulators >= 16 else 2
    for task in b.tasks(adapters.count * sites.count * pieces):
        item = _Item(b, task // pieces, adapters, sites)
        edge = sites.edges[item.part]
        width = sites.edges[item.part + 1] - edge
        start = task % pieces * _TASK_COLUMNS
        count = (width - start).at_most(_TASK_COLUMNS).at_least(0)
        own_y = y + (item.first_row * outputs + edge + start)

        for field in Field.SCALE, Field.BIAS:
            with b.when(item.entry[field] > 0):
                vector = item.tensor(field).view(torch.float32) + start
                for row in b.range(0, item.rows):
                    target = own_y + row * outputs
                    for lanes in b.vectors(count):
                        if field == Field.SCALE:
                            target[lanes] *= vector[lanes]
                        else:
                            target[lanes] += vector[lanes]

        factor = item.tensor(Field.B) + (item.b_row * width + start)
        with b.when(item.rank > 0):
            for rows in b.tiles(item.rows, (4, 2, 1)):
                shrunk = [item.shrunk(row) for row in rows]
                for columns in b.strips(count, tile_vectors):
                    totals = [[b.accumulator() for _ in columns] for _ in rows]
                    for rank in b.range(0, item.rank):
                        weights = [(factor + rank * width)[lanes] for lanes in columns]
                        for source, row_totals in zip(shrunk, totals, strict=True):
                            spread = b.vector(source[rank])
                            for total, weight in zip(row_totals, weights, strict=True):
                                total += spread * weight
                    for row, row_totals in zip(rows, totals, strict=True):
                        for lanes, total in zip(columns, row_totals, strict=True):
                            (own_y + row * outputs)[lanes] += total
