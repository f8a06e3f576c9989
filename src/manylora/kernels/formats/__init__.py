"""How a weight matrix is held: whole, or as codes and scales.

The forms that only a GPU reads are in `kernels.cuda`.
"""

from manylora.kernels.formats.dense import Dense, Joined, Unrounded
from manylora.kernels.formats.quantized import (
    TABLES,
    Kind,
    Matrix,
    QuantizedMatrix,
    e2m1_blocks,
    nibbles,
)

__all__ = [
    "TABLES",
    "Dense",
    "Joined",
    "Kind",
    "Matrix",
    "QuantizedMatrix",
    "Unrounded",
    "e2m1_blocks",
    "nibbles",
]
