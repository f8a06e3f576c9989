"""The CPU's LoRA against the definition, however it batches adapters and stacks their parts."""

import numpy as np
import pytest
import torch

from manylora.kernels import table
from manylora.kernels.cpu import CpuKernels
from manylora.kernels.formats import Dense
from manylora.kernels.interface import Group, LinearWeights, Spans
from manylora.kernels.table import BLOCK, Field, Layout, Resident

INPUTS = 64


@pytest.mark.parametrize(
    "counts", [(1, 2, 2, 2), (1, 1, 3, 2), (3, 40, 40, 40), (2, 9, 40, 1)], ids=str
)
@pytest.mark.parametrize("ranks", [(4,), (4, 8, 2), (4, 0, 2), (3, 2, 5), (0, 0, 0)], ids=str)
def test_each_row_gets_its_own_adapter(counts, ranks):
    torch.manual_seed(0)
    widths, spans = (
        (24, 8, 16)[: len(ranks)],
        Spans(np.arange(4), np.zeros(4, int), np.array(counts), []),
    )
    x, weight = torch.randn(sum(counts), INPUTS), torch.randn(sum(widths), INPUTS)
    expected, arena = x @ weight.T, torch.full((100 * BLOCK,), torch.nan)
    spans.groups.append(Group(None, 0, 1))
    for index in 1, 2, 3:
        rows, entries = slice(*spans.bounds[index : index + 2]), {}
        for site, (rank, part) in enumerate(zip(ranks, expected.split(widths, 1), strict=True)):
            a, b = torch.randn(rank, INPUTS), torch.randn(rank, part.shape[1])
            part[rows] += x[rows] @ a.T @ b
            entries[site] = {Field.RANK: rank, Field.A: a, Field.B: b} if rank else {}
        buffer, placed, _ = table.pack(entries, {}, len(ranks), torch.float32)
        arena[20 * index * BLOCK :][: len(buffer)] = buffer
        layout = Layout(
            table=placed, key=placed.tobytes(), rank=8, extras=False, attachments={}, settings=None
        )
        spans.groups.append(Group(Resident(arena, 20 * index, layout), index, index + 1))

    for _ in range(2):  # the second step finds the first one's views
        kernels = CpuKernels(spans, torch.from_numpy(spans.positions))
        ours = kernels.linear(x, LinearWeights(Dense(weight), None, 0, widths)).total()
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)
