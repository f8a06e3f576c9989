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
    factors: dict[int, tuple[Tensor, Tensor] | None]
    """Each site's A and B. Making a view costs as much as a small product, so they outlive the step."""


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
    if (len(run), stride) not in first.views:
        first.views.clear()
    factors = first.views.setdefault((len(run), stride), {})
    return Run(first, len(run), stride, slice(run[0][1].start, run[-1][1].stop), each, padding, factors)


def add_lora(run: Run, first_site: int, widths: Sequence[int], x: Tensor, y: Tensor) -> None:
    """Add the run's update to y, whose columns belong to one site after another."""
    whole, inputs = x, x.shape[1]
    if run.rows.stop - run.rows.start < len(x):
        x, y = x[run.rows], y[run.rows]
    if run.adapters > 1:
        x = (x if run.padding is None else whole.index_select(0, run.padding[0])).reshape(run.adapters, run.each, -1)
    for site, target in enumerate(y.split_with_sizes(widths, 1) if len(widths) > 1 else (y,), first_site):
        if site not in run.factors:
            run.factors[site] = _factors(run, site, inputs, target.shape[1])
        if not (factors := run.factors[site]):
            continue
        if run.adapters == 1:
            target.addmm_(torch.mm(x, factors[0]), factors[1])
        else:
            delta = torch.bmm(torch.bmm(x, factors[0]), factors[1]).flatten(0, 1)
            target.add_(delta if run.padding is None else delta.index_select(0, run.padding[1]))


def _factors(run: Run, site: int, inputs: int, width: int) -> tuple[Tensor, Tensor] | None:
    entry = run.first.entry(site)
    if not (rank := entry[Field.RANK]):
        return None
    arena, start = run.first.arena, run.first.start
    a = arena.as_strided((run.adapters, inputs, rank), (run.stride, 1, inputs), (start + entry[Field.A]) * BLOCK)
    b = arena.as_strided((run.adapters, rank, width), (run.stride, width, 1), (start + entry[Field.B]) * BLOCK)
    return (a, b) if run.adapters > 1 else (a[0], b[0])
