"""Spare rows after a product's input, so that every tile of it lies in memory.

A tensor descriptor is slow to give zeros for rows past its end: half a tile of them costs a product
more than the tokens would. So it covers the spare rows, whose results are never stored.
"""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from manylora.kernels.cuda.lists import divide_up

_TALLEST_TILE = 128
"""The most rows in any tiling of `dense` and `packed`."""


def new_input(like: Tensor, tokens: int, *sizes: int) -> Tensor:
    """Return an empty tensor with spare rows, for a kernel whose output a product may read."""
    rows = divide_up(tokens, _TALLEST_TILE) * _TALLEST_TILE
    return like.new_empty(rows, *sizes)[:tokens]


def describe(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Return a descriptor of a contiguous x and any spare rows, for tiles of that size."""
    tokens, width = x.shape
    stored = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
    covered = min(divide_up(tokens, rows) * rows, stored // width)
    return TensorDescriptor(x, [covered, width], [width, 1], [rows, columns])
