"""Qwen2-VL and its successors: an image keeps its shape, and its area is kept within bounds."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from PIL import Image

from manylora.errors import RequestError
from manylora.images.processors.base import (
    CLIP_MEAN,
    CLIP_STD,
    Arrays,
    Deviation,
    Expansion,
    ImageProcessor,
    Mean,
    Settings,
    Size,
    Small,
    channels_first,
    take_nested,
    whole_cells,
)

_MAX_ASPECT = 200
"""transformers refuses a narrower image."""


class QwenProcessor(ImageProcessor, frozen=True, kw_only=True):
    type_prefixes = ("Qwen",)
    fixed = ("patch_size", "temporal_patch_size", "merge_size")

    image_token: str = "<|image_pad|>"
    image_mean: Mean = CLIP_MEAN
    image_std: Deviation = CLIP_STD
    patch_size: Small = 14
    temporal_patch_size: Small = 2
    merge_size: Small = 2
    min_pixels: Annotated[int, msgspec.Meta(ge=1, le=2**26)] = 56 * 56
    max_pixels: Annotated[int, msgspec.Meta(ge=1)] = 28 * 28 * 1280

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        vision = config.get("vision_config") or {}
        return {
            "patch_size": vision.get("patch_size"),
            "temporal_patch_size": vision.get("temporal_patch_size"),
            "merge_size": vision.get("spatial_merge_size"),
        }

    @classmethod
    def flatten(cls, settings: Settings) -> Settings:
        # Despite their names, the edges count pixels.
        fields = {
            "shortest_edge": "min_pixels",
            "longest_edge": "max_pixels",
            "min_pixels": "min_pixels",
            "max_pixels": "max_pixels",
        }
        return take_nested(settings, "size", fields)

    @property
    def marker(self) -> str:
        return f"<|vision_start|>{self.image_token}<|vision_end|>"

    def expand(self, size: Size) -> Expansion:
        pixels = math.prod(self._resized(size))
        count = pixels // (self.patch_size * self.merge_size) ** 2
        return Expansion(self.image_token * count, [[count]], pixels)

    def prepare(self, image: Image.Image) -> list[Arrays]:
        image = self._resize(image, self._resized(image.size))
        patch = self.patch_size
        merge = self.merge_size
        rows = image.height // patch
        columns = image.width // patch
        cells = channels_first(image).reshape(3, rows // merge, merge, patch, -1, merge, patch)
        # The patches that merge into one feature are neighbours in the list.
        patches = cells.transpose(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, 3, 1, -1)
        frames = patches.repeat(self.temporal_patch_size, axis=2)
        grid = np.array([[1, rows, columns]], np.int64)
        return [{"pixel_values": frames.reshape(rows * columns, -1), "image_grid_thw": grid}]

    def _resized(self, size: Size) -> Size:
        cell = self.patch_size * self.merge_size
        if not self.do_resize:
            return whole_cells(size, cell)
        width, height = size
        if max(size) > _MAX_ASPECT * min(size):
            raise RequestError(
                f"It is {width} by {height} pixels, and the model takes none that is over "
                f"{_MAX_ASPECT} times as long as it is wide. Crop or pad it."
            )
        columns = round(width / cell)
        rows = round(height / cell)
        area = columns * rows * cell**2
        if area > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            columns = max(math.floor(width / excess / cell), 1)
            rows = max(math.floor(height / excess / cell), 1)
        elif area < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            columns = math.ceil(width * growth / cell)
            rows = math.ceil(height * growth / cell)
        return columns * cell, rows * cell
