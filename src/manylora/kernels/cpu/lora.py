"""LoRA batched across adapters, straight from the arena.

Adapters that lie alike and evenly spaced are one strided tensor, so one batched product serves them
all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.kernels.table import BLOCK, Field, Resident

_PADDED_ROWS = 8
"""Up to this many rows, reading the adapter is the cost, so padding to the neighbours' row count is
free.
"""
_MANY_ROWS = 32
"""Adding into some of y's columns goes adapter by adapter.

From this many rows each, that beats another pass over y.
"""


class _Stack(NamedTuple):
    """Parts of one layer whose A lie end to end, so that one product shrinks for them all."""

    a: Tensor
    ranks: list[int]
    b: list[tuple[int, Tensor]]
    """By the part's number."""


@dataclass(frozen=True)
class AdapterRun:
    first: Resident
    adapters: int
    stride: int
    rows: slice
    each: int
    """Rows for each adapter, after padding."""
    padding: tuple[Tensor, Tensor] | None
    """Which row fills each padded place, and which places are real."""
    stacks: dict[int, list[_Stack]]
    """By a layer's first site.

    Making a view costs as much as a small product, so they outlive the step.
    """


def find_runs(groups: Sequence[tuple[Resident, slice]]) -> list[AdapterRun]:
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


def _describe(run: list[tuple[Resident, slice]]) -> AdapterRun:
    first = run[0][0]
    counts = [rows.stop - rows.start for _, rows in run]
    each = max(counts)
    padding = None
    if min(counts) < each:
        source = [
            min(rows.start + place, rows.stop - 1) for _, rows in run for place in range(each)
        ]
        real = [
            index * each + place for index, count in enumerate(counts) for place in range(count)
        ]
        padding = (
            torch.tensor(source, device=first.arena.device),
            torch.tensor(real, device=first.arena.device),
        )
    stride = (run[1][0].start - first.start) * BLOCK if len(run) > 1 else 0
    if (len(run), stride) not in first.views:
        first.views.clear()
    stacks = first.views.setdefault((len(run), stride), {})
    return AdapterRun(
        first, len(run), stride, slice(run[0][1].start, run[-1][1].stop), each, padding, stacks
    )


def add_lora(run: AdapterRun, first_site: int, widths: Sequence[int], x: Tensor, y: Tensor) -> None:
    """Add the run's update to y, whose columns belong to one site after another."""
    stacks = run.stacks.get(first_site)
    if stacks is None:
        stacks = run.stacks[first_site] = list(_stacks(run, first_site, widths, x.shape[1]))
    if not stacks:
        return
    x = (
        _own_rows(run, x)
        if run.padding is None
        else x.index_select(0, run.padding[0]).view(run.adapters, run.each, -1)
    )
    targets = _split(_own_rows(run, y) if run.padding is None else y[run.rows], widths)
    for a, ranks, parts in stacks:
        for (part, b), low in zip(
            parts, _split(x.mm(a) if run.adapters == 1 else x.bmm(a), ranks), strict=True
        ):
            target = targets[part]
            if run.adapters == 1:
                target.addmm_(low, b)
            elif run.padding is not None:
                target.add_(torch.bmm(low, b).flatten(0, 1).index_select(0, run.padding[1]))
            elif len(widths) == 1 or run.each >= _MANY_ROWS:
                target.baddbmm_(low, b)
            else:
                target.add_(torch.bmm(low, b))


def _own_rows(run: AdapterRun, x: Tensor) -> Tensor:
    x = x if run.rows.stop - run.rows.start == x.shape[0] else x[run.rows]
    return x if run.adapters == 1 else x.view(run.adapters, run.each, -1)


def _split(x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return x.split_with_sizes(widths, -1) if len(widths) > 1 else (x,)


def _stacks(
    run: AdapterRun, first_site: int, widths: Sequence[int], inputs: int
) -> Iterator[_Stack]:
    def view(block: int, rows: int, columns: int) -> Tensor:
        start = (run.first.start + block) * BLOCK
        each = run.first.arena.as_strided(
            (run.adapters, rows, columns), (run.stride, columns, 1), start
        )
        return each if run.adapters > 1 else each[0]

    entries = [run.first.entry(first_site + part) for part in range(len(widths))]
    touching: list[list[int]] = []
    end = None
    for part, entry in enumerate(entries):
        if entry[Field.RANK]:
            if entry[Field.A] * BLOCK != end:
                touching.append([])
            touching[-1].append(part)
            end = entry[Field.A] * BLOCK + entry[Field.RANK] * inputs
    for parts in touching:
        ranks = [entries[part][Field.RANK] for part in parts]
        b = [
            (part, view(entries[part][Field.B], entries[part][Field.RANK], widths[part]))
            for part in parts
        ]
        yield _Stack(view(entries[parts[0]][Field.A], sum(ranks), inputs).mT, ranks, b)
