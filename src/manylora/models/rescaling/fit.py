"""Fits rounded = rows * original * columns, where the scales of the columns are given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

HALF_PRECISION = 2**-7
"""The most that casts between 16-bit types change a value by, as a share of it."""


class RowFit(NamedTuple):
    scales: Tensor
    """One for each row. 1 for a row of zeros."""
    error: float
    """What is left unexplained, as a share of a row's length: about 0.1 for 4 bits, and 1 for
    another model.
    """
    noise: float
    """How far from 1 rounding and clipping alone may take the scales, as `spread` measures it."""


def fit_rows(rounded: Tensor, original: Tensor, columns: Tensor) -> RowFit:
    """Find each row's scale by least squares. Columns whose scale is NaN take no part."""
    if columns.isnan().any():
        rounded = rounded * ~columns.isnan()
        columns = columns.nan_to_num(0.0)
    expected = original * columns
    scales = torch.linalg.vecdot(rounded, expected) / torch.linalg.vecdot(expected, expected)
    scales = torch.where(scales.isfinite() & (scales > 0), scales, 1.0)
    lengths = rounded.norm(dim=-1)
    errors = (rounded - scales[..., None] * expected).norm(dim=-1) / lengths
    error = float(torch.where(lengths > 0, errors, 0.0).square().mean().sqrt())
    noise = error / 4 + 2 * error / math.sqrt(rounded.shape[-1]) + HALF_PRECISION / 2
    return RowFit(scales, error, noise)


def spread(scales: Tensor) -> float:
    """The typical distance of the scales from 1, as a share."""
    return float(scales.nan_to_num(1.0).log().square().mean().sqrt())


def is_cast_of(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=HALF_PRECISION, atol=1e-6)
