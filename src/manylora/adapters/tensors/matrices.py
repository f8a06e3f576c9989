"""Arithmetic on matrices as large as a vocabulary, done in blocks so that no float32 copy of one is
made.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from manylora.weights.sites import Base, Change, DoraFactors, Site

_BLOCK_ELEMENTS = 2**22


def height(site: Site) -> int:
    """The rows of a site's weight, laid out as in a Change."""
    return site.inputs if site.kind == "embedding" else site.outputs


def width(site: Site) -> int:
    return site.outputs if site.kind == "embedding" else site.inputs


def changed_height(site: Site, change: Change) -> int:
    return change.size or (height(site) if change.weight is None else len(change.weight))


def base_weight(base: Base, site: Site) -> Tensor:
    weight = base.read(f"{site.name}.weight")
    return weight.T if site.transposed else weight


def differing_rows(stored: Tensor, original: Tensor) -> Tensor:
    """The ids of the rows of `stored` that `original` lacks or has otherwise."""
    differs = torch.ones(len(stored), dtype=torch.bool)
    for rows in _blocks(min(len(stored), len(original)), stored[0].numel()):
        # Between the two 16-bit formats a faithful copy loses only what is below any tolerance.
        expected = (
            original[rows].to(stored.dtype)
            if original.itemsize == stored.itemsize
            else original[rows]
        )
        differs[rows] = (stored[rows] != expected).reshape(len(expected), -1).any(1)
    return differs.nonzero()[:, 0]


def same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not len(differing_rows(first, second))


def mean_row(matrix: Tensor) -> Tensor:
    total = torch.zeros(matrix.shape[1])
    for rows in _blocks(*matrix.shape):
        total += matrix[rows].float().sum(0)
    return total / len(matrix)


def with_rows(change: Change, ids: Tensor, rows: Tensor) -> Change:
    """`rows` written over whatever `change` has at `ids`."""
    if change.row_ids is not None and change.rows is not None:
        kept = ~torch.isin(change.row_ids, ids)
        ids = torch.cat([change.row_ids[kept], ids])
        rows = torch.cat([change.rows[kept], rows])
    return replace(change, row_ids=ids, rows=rows)


def dora_norms(base: Base, changes: Mapping[str, Change]) -> dict[str, Tensor]:
    """For each output of each site, the norm of its weights with the LoRA added."""
    on_base_weights = {}
    for name, change in changes.items():
        assert change.a is not None and change.b is not None
        if change.weight is None and change.rows is None and change.size is None:
            on_base_weights[name] = DoraFactors(change.a, change.b, torch.ones(change.a.shape[1]))
    norms = base.device_norms(on_base_weights) if base.device_norms else {}
    for name, change in changes.items():
        if name not in norms:
            norms[name] = _norms_from_files(base, base.sites[name], change)
    return norms


def _norms_from_files(base: Base, site: Site, change: Change) -> Tensor:
    assert change.a is not None and change.b is not None
    weight = base_weight(base, site) if change.weight is None else change.weight
    by_column = site.kind == "embedding"
    left, right = (change.a.T, change.b.T.float()) if by_column else (change.b, change.a.float())
    squares = torch.zeros(len(change.b))
    for rows in _blocks(len(left), weight.shape[1]):
        block = torch.zeros(rows.stop - rows.start, weight.shape[1])
        block[: len(weight[rows])] = weight[rows]
        if change.row_ids is not None and change.rows is not None:
            here = (change.row_ids >= rows.start) & (change.row_ids < rows.stop)
            block[change.row_ids[here] - rows.start] = change.rows[here].float()
        block.addmm_(left[rows].float(), right).square_()
        if by_column:
            squares += block.sum(0)
        else:
            squares[rows] = block.sum(1)
    return squares.sqrt()


def _blocks(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _BLOCK_ELEMENTS // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
