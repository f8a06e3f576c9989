"""LoRA batched across adapters, straight from the arena.

Adapters that lie alike and evenly spaced are one strided tensor, so one batched product serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.kernels.table import BLOCK, Field, Resident

_PADDED_ROWS = 8
"""Up to this many rows, reading the adapter is the cost, so padding to the neighbours' row count is free."""


@dataclass(frozen=True)
class Run:
    first: Resident
    adapters: int
    stride: int
    rows: slice
    each: int
    """Rows for each adapter, after padding."""
    padding: tuple[Tensor, Tensor] | None
    """Which row fills each padded place, and which places are real."""


def find_runs(groups: Sequence[tuple[Resident, slice]]) -> list[Run]:
    runs: list[list[tuple[Resident, slice]]] = []
    for group in groups:
        if runs and _continues(runs[-1], *group):
            runs[-1].append(group)
        else:
            runs.append([group])
    return [_describe(run) for run in runs]


def _continues(run: list[tuple[Resident, slice]], adapter: Resident, rows: slice) -> bool:
    last, last_rows = run[-1]
    counts = rows.stop - rows.start, last_rows.stop - last_rows.start
    gap = adapter.start - last.start
    return (
        adapter.layout.key == last.layout.key
        and rows.start == last_rows.stop
        and gap > 0
        and (len(run) == 1 or gap == last.start - run[-2][0].start)
        and (counts[0] == counts[1] or max(counts) <= _PADDED_ROWS)
    )


def _describe(run: list[tuple[Resident, slice]]) -> Run:
    first = run[0][0]
    counts = [rows.stop - rows.start for _, rows in run]
    each, padding = max(counts), None
    if min(counts) < each:
        source = [min(rows.start + place, rows.stop - 1) for _, rows in run for place in range(each)]
        real = [index * each + place for index, count in enumerate(counts) for place in range(count)]
        padding = torch.tensor(source, device=first.arena.device), torch.tensor(real, device=first.arena.device)
    stride = (run[1][0].start - first.start) * BLOCK if len(run) > 1 else 0
    return Run(first, len(run), stride, slice(run[0][1].start, run[-1][1].stop), each, padding)


def add_lora(run: Run, site: int, x: Tensor, y: Tensor, column: int, width: int) -> None:
    """Add the run's update at one site to `width` columns of y."""
    entry = run.first.entry(site)
    if not (rank := entry[Field.RANK]):
        return
    arena, start, inputs = run.first.arena, run.first.start, x.shape[1]
    a = arena.as_strided((run.adapters, rank, inputs), (run.stride, inputs, 1), (start + entry[Field.A]) * BLOCK)
    b = arena.as_strided((run.adapters, rank, width), (run.stride, width, 1), (start + entry[Field.B]) * BLOCK)
    target = y[run.rows, column : column + width]
    rows = x[run.rows] if run.padding is None else x.index_select(0, run.padding[0])
    rows = rows.reshape(run.adapters, run.each, inputs)
    low = torch.bmm(a, rows.mT).mT if run.each <= 2 else torch.bmm(rows, a.mT)  # the faster order for so few rows
    if run.adapters == 1:
        target.addmm_(low[0], b[0])
    else:
        delta = torch.bmm(low, b).view(-1, width)
        target.add_(delta if run.padding is None else delta.index_select(0, run.padding[1]))
