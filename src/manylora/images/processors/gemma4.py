"""Gemma 4: an image keeps its shape, and is scaled up or down to fill a number of tokens."""

import math
from typing import Literal

import numpy as np
from PIL import Image

from manylora.errors import RequestError
from manylora.images.processors.base import (
    Arrays,
    Deviation,
    Expansion,
    ImageProcessor,
    Mean,
    Size,
    Small,
    whole_cells,
)


class Gemma4Processor(ImageProcessor, frozen=True, kw_only=True):
    type_prefixes = ("Gemma4",)
    fixed = ("patch_size", "pooling_kernel_size")

    image_token: str = "<|image|>"
    boi_token: str = "<|image>"
    eoi_token: str = "<image|>"
    do_normalize: bool = False
    image_mean: Mean = (0.0, 0.0, 0.0)
    image_std: Deviation = (1.0, 1.0, 1.0)
    patch_size: Small = 16
    pooling_kernel_size: Small = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def expand(self, size: Size) -> Expansion:
        count = math.prod(self._resized(size)) // self._cell**2
        text = self.boi_token + self.image_token * count + self.eoi_token
        return Expansion(text, [[count]], self.max_soft_tokens * self._cell**2)

    def prepare(self, image: Image.Image) -> list[Arrays]:
        image = self._resize(image, self._resized(image.size))
        patch = self._input_patch
        rows = image.height // patch
        columns = image.width // patch
        count = rows * columns
        capacity = self.max_soft_tokens * (self._cell // patch) ** 2

        patches = np.zeros((1, capacity, 3 * patch**2), np.uint8)
        grid = np.asarray(image).reshape(rows, patch, columns, patch, 3)
        patches[0, :count] = grid.swapaxes(1, 2).reshape(count, -1)
        positions = np.full((1, capacity, 2), -1, np.int64)
        positions[0, :count, 0] = np.arange(count) % columns
        positions[0, :count, 1] = np.arange(count) // columns
        return [{"pixel_values": patches, "image_position_ids": positions}]

    @property
    def _cell(self) -> int:
        """The side of the square that becomes one token."""
        return self.patch_size * self.pooling_kernel_size

    @property
    def _input_patch(self) -> int:
        return self.patch_size

    def _resized(self, size: Size) -> Size:
        cell = self._cell
        width, height = size
        most_pixels = self.max_soft_tokens * cell**2
        if not self.do_resize:
            if width * height > most_pixels:
                raise RequestError(
                    f"With do_resize off, it may have {most_pixels:,} pixels at most."
                )
            return whole_cells(size, cell)
        factor = math.sqrt(most_pixels / (width * height))
        columns = math.floor(factor * width / cell)
        rows = math.floor(factor * height / cell)
        if rows == 0:
            rows = 1
            columns = min(width // height, self.max_soft_tokens)
        elif columns == 0:
            columns = 1
            rows = min(height // width, self.max_soft_tokens)
        return columns * cell, rows * cell


class Gemma4UnifiedProcessor(Gemma4Processor, frozen=True, kw_only=True):
    """The 12B model has no encoder to pool patches, so each token's whole square is one patch."""

    @property
    def _input_patch(self) -> int:
        return self._cell
