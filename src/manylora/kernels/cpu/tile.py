"""The innermost loop of a matrix product: a few rows times a panel of 64 columns, in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Lanes, Number, Pointer, Value

    PanelReader = Callable[[Sequence[Lanes]], Iterator[tuple[Value, list[Value]]]]
    """Loops over a panel's inputs, and yields each one's number and its weights in some columns."""

PANEL = 64
HEIGHTS = (6, 4, 2, 1)
"""The rows of a tile. Six fill the registers, and each further height takes time to compile."""


def plain_reader(b: Builder, panel: Pointer, start: Number, stop: Number) -> PanelReader:
    """Read floats that lie as [inputs, PANEL]."""

    def read(columns: Sequence[Lanes]) -> Iterator[tuple[Value, list[Value]]]:
        for index in b.range(start, stop):
            weights = panel + index * PANEL
            yield index, [weights[lanes] for lanes in columns]

    return read


def accumulate(
    b: Builder,
    sums: Sequence[Pointer],
    rows: Sequence[Pointer],
    read: PanelReader,
    stride: Number = 1,
    used: Number = PANEL,
) -> None:
    """Add each row's product with a panel to its `sums`. A row's inputs are `stride` apart.

    Columns past the `used` ones may be left out. For that, such a tile is half as wide.
    """
    width = PANEL if isinstance(used, int) else PANEL // 2
    while len(sums) * width > b.processor.accumulators * b.lanes:
        width //= 2
    for first in b.range(0, used, width):
        columns = [b.at(first + offset) for offset in range(0, width, b.lanes)]
        totals = [[b.variable(row[lanes]) for lanes in columns] for row in sums]
        for index, weights in read(columns):
            for row, row_totals in zip(rows, totals, strict=True):
                spread = b.vector(row[index * stride])
                for total, weight in zip(row_totals, weights, strict=True):
                    total += spread * weight
        for row_sums, row_totals in zip(sums, totals, strict=True):
            for lanes, total in zip(columns, row_totals, strict=True):
                row_sums[lanes] = total
