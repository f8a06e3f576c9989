"""Cutting images into patches, and the patches' positions.

A feature is made of a square cell of patches. Attention does not depend on their order, so every
tower here keeps each cell's patches together, and merging them is then only a view.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.layers import Embedding, Linear
from manylora.models.towers.tower import TowerCall
from manylora.weights.sites import Site


class PatchLinear(Linear):
    """A convolution whose stride is its size, which is a linear layer over flattened patches."""

    def __init__(self, patch_shape: tuple[int, ...], outputs: int, *, bias: bool) -> None:
        super().__init__(prod(patch_shape), outputs, bias=bias, is_linear_module=False)
        self._stored_shape = (outputs, *patch_shape)

    def sites(self, path: str) -> Sequence[Site]:
        return [replace(site, stored_shape=self._stored_shape) for site in super().sites(path)]


class StackedTables(Embedding):
    """Embeddings that are stored with two leading dimensions, and looked up as one table."""

    def __init__(self, outer: int, inner: int, width: int) -> None:
        super().__init__(outer * inner, width)
        self._stored_shape = (outer, inner, width)

    def sites(self, path: str) -> Sequence[Site]:
        return [replace(site, stored_shape=self._stored_shape) for site in super().sites(path)]


def cut_patches(pixels: Tensor, patch: int, merge: int) -> Tensor:
    """Turn [tiles, colours, height, width] into a row for each patch, cell by cell."""
    tiles, colours, height, width = pixels.shape
    cell = patch * merge
    rows = height // cell
    columns = width // cell
    whole_cells = pixels[:, :, : rows * cell, : columns * cell]
    cells = whole_cells.reshape(tiles, colours, rows, merge, patch, columns, merge, patch)
    return cells.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, colours * patch * patch)


def patch_positions(rows: int, columns: int, merge: int) -> np.ndarray:
    """Return the row and the column of each patch of a grid, cell by cell, as [patches, 2]."""
    grid = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def rotary_frequencies(config: Any, count: int) -> np.ndarray:
    """Return `count` frequencies, from 1 down toward the inverse of the config's theta."""
    parameters = getattr(config, "rope_parameters", None) or {}
    theta = parameters.get("rope_theta", 10000.0)
    return (theta ** -(np.arange(count) / count)).astype(np.float32)


def axial_angles(call: TowerCall, positions: np.ndarray, frequencies: np.ndarray) -> Tensor:
    """Return the patches' rotary table, in which each of two axes turns half of the pairs.

    `frequencies` has a row for each axis, or one for both.
    """
    by_axis = call.upload(positions.astype(np.float32))[:, :, None] * call.upload(frequencies)
    angles = by_axis.flatten(1)
    return torch.stack([angles.cos(), angles.sin()], 1)
