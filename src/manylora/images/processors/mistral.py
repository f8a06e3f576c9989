"""Mistral 3: an image is only ever shrunk, and each row of its tokens is ended by another."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from PIL import Image

from manylora.images.processors.base import (
    CLIP_MEAN,
    CLIP_STD,
    Arrays,
    Deviation,
    Expansion,
    ImageProcessor,
    Mean,
    Settings,
    Side,
    Size,
    Small,
    channels_first,
    take_nested,
    whole_cells,
)


class PixtralProcessor(ImageProcessor, frozen=True, kw_only=True):
    type_prefixes = ("Pixtral",)
    fixed = ("patch_size", "spatial_merge_size")

    image_token: str = "[IMG]"
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"
    image_mean: Mean = CLIP_MEAN
    image_std: Deviation = CLIP_STD
    do_center_crop: Literal[False] = False
    patch_size: Small = 16
    spatial_merge_size: Small = 1
    longest_edge: Side = 1024

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        return {
            "patch_size": (config.get("vision_config") or {}).get("patch_size"),
            "spatial_merge_size": config.get("spatial_merge_size"),
        }

    @classmethod
    def flatten(cls, settings: Settings) -> Settings:
        if isinstance(settings.get("patch_size"), dict):
            sides = {"height": "patch_size", "width": "patch_size"}
            settings = take_nested(settings, "patch_size", sides)
        return take_nested(settings, "size", {"longest_edge": "longest_edge"})

    def expand(self, size: Size) -> Expansion:
        width, height = self._resized(size)
        columns = width // self._cell
        rows = height // self._cell
        text = self.image_break_token.join([self.image_token * columns] * rows)
        return Expansion(text + self.image_end_token, [[columns] * rows], width * height)

    def prepare(self, image: Image.Image) -> list[Arrays]:
        image = self._resize(image, self._resized(image.size))
        sizes = np.array([[image.height, image.width]], np.int64)
        return [{"pixel_values": channels_first(image)[np.newaxis], "image_sizes": sizes}]

    @property
    def _cell(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def _resized(self, size: Size) -> Size:
        cell = self._cell
        if not self.do_resize:
            return whole_cells(size, cell)
        width, height = size
        excess = max(size) / self.longest_edge
        if excess > 1:
            width = max(math.floor(width / excess), 1)
            height = max(math.floor(height / excess), 1)
        return math.ceil(width / cell) * cell, math.ceil(height / cell) * cell
