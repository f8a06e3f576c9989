"""From a checkpoint's matrices to the weight that a layer multiplies by, in whatever format they
are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.kernels.formats import Dense, Joined, Matrix, QuantizedMatrix
from manylora.kernels.interface import Table, Weight
from manylora.weights.checkpoint import Checkpoint
from manylora.weights.context import LoadContext
from manylora.weights.sharding import Width
from manylora.weights.sites import Site


def read_matrix(
    checkpoint: Checkpoint, site: Site, outputs: Width, inputs: Width, context: LoadContext
) -> Matrix:
    """This rank's share of a site's weight, as [outputs, inputs] on the device."""
    codes = checkpoint.codes(site, context.device)
    if codes is not None:
        return share(codes, outputs, inputs, context)
    width, dim = (inputs, 1) if inputs.divided else (outputs, 0)
    weight = width.take(checkpoint.weight(site), dim ^ site.transposed, context.ranks)
    return context.put_matrix(weight.T if site.transposed else weight)


def share(matrix: Matrix, outputs: Width, inputs: Width, context: LoadContext) -> Matrix:
    """This rank's share of a whole matrix.

    QuantizedMatrix keep their scales, so a cut may fall inside a group.
    """
    width, dim = (inputs, 1) if inputs.divided else (outputs, 0)
    if not isinstance(matrix, QuantizedMatrix):
        return context.put_matrix(width.take(matrix, dim, context.ranks))
    is_whole = context.ranks.size == 1 or not width.divided
    if is_whole and not width.order:
        return matrix
    index = width.take(torch.arange(1, width.whole + 1), 0, context.ranks) - 1  # padding becomes -1
    return matrix.columns(index) if dim else matrix.rows(index)


def make_weight(matrices: Sequence[Matrix], context: LoadContext, stacked: bool = False) -> Weight:
    """The matrices, one above the other.

    If `stacked`, as one weight in one format, which the experts' kernels can read.
    """
    runs = [[matrices[0]]]
    for matrix in matrices[1:]:
        if _are_alike(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    if len(runs) == 1:
        return _in_one_format(runs[0], context)
    if stacked or not context.matmul.pack:
        return _plain_weight(matrices, context)
    return Joined([_in_one_format(run, context) for run in runs])


def _are_alike(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, QuantizedMatrix) and isinstance(second, QuantizedMatrix):
        return first.is_like(second)
    return not isinstance(first, QuantizedMatrix) and not isinstance(second, QuantizedMatrix)


def _in_one_format(matrices: Sequence[Matrix], context: LoadContext) -> Weight:
    parts = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
    packed = None
    if parts and context.matmul.pack:
        packed = context.matmul.pack(QuantizedMatrix.join(parts), context.dtype)
    return packed or _plain_weight(matrices, context)


def make_table(matrix: Matrix, context: LoadContext) -> Tensor | Table:
    """An embedding's or a head's matrix, which the two may share."""
    if context.matmul.pack_table:
        return context.matmul.pack_table(matrix, context.dtype)
    return _expand([matrix], context)


def _plain_weight(matrices: Sequence[Matrix], context: LoadContext) -> Weight:
    tensor = _expand(matrices, context)
    if context.matmul.pack_plain:
        return context.matmul.pack_plain(tensor, context.dtype)
    return Dense(tensor.contiguous())


def _expand(matrices: Sequence[Matrix], context: LoadContext) -> Tensor:
    """The matrices, one above the other, as floats."""
    for matrix in matrices:
        if isinstance(matrix, QuantizedMatrix):
            context.expanded[matrix.kind] += matrix.shape.numel() * context.dtype.itemsize
    parts = [
        context.put(matrix.values()) if isinstance(matrix, QuantizedMatrix) else matrix
        for matrix in matrices
    ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
