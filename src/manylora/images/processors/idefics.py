"""SmolVLM and Idefics 3: an image becomes square tiles, followed by a small view of the whole."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from manylora.images.processors.base import (
    Arrays,
    Expansion,
    ImageProcessor,
    Resample,
    Settings,
    Side,
    Size,
    channels_first,
    take_nested,
)

_MAX_EDGE = 4096
"""transformers never scales an image to more, whatever its settings say."""


class IdeficsProcessor(ImageProcessor, frozen=True, kw_only=True):
    type_prefixes = ("Idefics3", "SmolVLM")
    fixed = ("tile_size", "image_seq_len")

    image_token: str = "<image>"
    fake_image_token: str = "<fake_token_around_image>"
    global_image_token: str = "<global-img>"
    resample: Resample = Image.Resampling.LANCZOS.value
    do_image_splitting: bool = True
    longest_edge: Side = 4 * 364
    tile_size: Side = 364
    image_seq_len: Side = 169

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        vision = config.get("vision_config") or {}
        if not {"image_size", "patch_size"} <= vision.keys():
            return {}
        cells = vision["image_size"] // vision["patch_size"] // config.get("scale_factor", 2)
        return {"tile_size": vision["image_size"], "image_seq_len": cells**2}

    @classmethod
    def flatten(cls, settings: Settings) -> Settings:
        settings = take_nested(settings, "size", {"longest_edge": "longest_edge"})
        return take_nested(settings, "max_image_size", {"longest_edge": "tile_size"})

    def expand(self, size: Size) -> Expansion:
        columns, rows = self._grid(self._scaled(size))
        edge = self.fake_image_token
        features = self.image_token * self.image_seq_len
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{edge}<row_{row}_col_{column}>{features}"
            text += "\n"
        if rows:
            text += "\n"
        text += f"{edge}{self.global_image_token}{features}{edge}"
        tiles = rows * columns + 1
        return Expansion(text, [[self.image_seq_len] * tiles], tiles * self.tile_size**2)

    def prepare(self, image: Image.Image) -> list[Arrays]:
        image = self._resize(image, self._scaled(image.size))
        columns, rows = self._grid(image.size)
        side = self.tile_size
        tiles = []
        if rows:
            image = self._resize(image, (columns * side, rows * side))
            for top in range(0, image.height, side):
                for left in range(0, image.width, side):
                    tiles.append(image.crop((left, top, left + side, top + side)))
        tiles.append(self._resize(image, (side, side)))
        return [{"pixel_values": np.stack([channels_first(tile) for tile in tiles])[np.newaxis]}]

    def _scaled(self, size: Size) -> Size:
        if not self.do_resize:
            return size
        size = _with_longer_side(size, self.longest_edge, lambda side: max(side + side % 2, 1))
        if max(size) > _MAX_EDGE:
            size = _with_longer_side(size, _MAX_EDGE, lambda side: max(side, 1))
        return size

    def _grid(self, size: Size) -> tuple[int, int]:
        """The columns and rows of tiles for a scaled image. There are none if it fits in one."""
        side = self.tile_size
        if not self.do_image_splitting or max(size) <= side:
            return 0, 0

        def whole_tiles(length: int) -> int:
            return max(math.ceil(length / side), 1) * side

        width, height = _with_longer_side(size, whole_tiles(max(size)), whole_tiles)
        return width // side, height // side


def _with_longer_side(size: Size, longer: int, adjust: Callable[[int], int]) -> Size:
    """Scale a size. `adjust` gets the shorter side, rounded down."""
    aspect = size[0] / size[1]
    if aspect >= 1:
        return longer, adjust(int(longer / aspect))
    return adjust(int(longer * aspect)), longer
