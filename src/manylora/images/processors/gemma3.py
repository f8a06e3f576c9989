"""Gemma 3: an image is squeezed into a square, and may be followed by crops of itself."""

import math
from collections.abc import Mapping
from typing import Any, Literal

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
    Small,
    channels_first,
    take_nested,
)

_Box = tuple[int, int, int, int]


class Gemma3Processor(ImageProcessor, frozen=True, kw_only=True):
    type_prefixes = ("Gemma3", "Siglip")
    fixed = ("width", "height", "image_seq_length")
    only_by_keyword = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    image_token: str = "<image_soft_token>"
    boi_token: str = "<start_of_image>"
    eoi_token: str = "<end_of_image>"
    do_resize: Literal[True] = True
    resample: Resample = Image.Resampling.BILINEAR.value
    width: Side = 224
    height: Side = 224
    image_seq_length: Side = 256
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Side = 256
    pan_and_scan_max_num_crops: Small = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        side = (config.get("vision_config") or {}).get("image_size")
        return {
            "width": side,
            "height": side,
            "image_seq_length": config.get("mm_tokens_per_image"),
        }

    @classmethod
    def flatten(cls, settings: Settings) -> Settings:
        return take_nested(settings, "size", {"width": "width", "height": "height"})

    @property
    def placeholder(self) -> str:
        return self.boi_token

    def expand(self, size: Size) -> Expansion:
        features = self.image_token * self.image_seq_length
        text = f"\n\n{self.boi_token}{features}{self.eoi_token}\n\n"
        crops = len(self._crops(size))
        if crops:  # the words that the model was trained with
            text = (
                f"Here is the original image {text} and here are some crops to help you see better "
                + " ".join([text] * crops)
            )
        runs = [[self.image_seq_length] for _ in range(1 + crops)]
        return Expansion(text, runs, len(runs) * self.width * self.height)

    def prepare(self, image: Image.Image) -> list[Arrays]:
        inputs = []
        for view in (image, *map(image.crop, self._crops(image.size))):
            pixels = channels_first(self._resize(view, (self.width, self.height)))
            inputs.append({"pixel_values": pixels[np.newaxis]})
        return inputs

    def _crops(self, size: Size) -> list[_Box]:
        """Nearly square pieces along the longer side."""
        short, long = sorted(size)
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
        count = min(max(count, 2), self.pan_and_scan_max_num_crops)
        step = math.ceil(long / count)
        if min(step, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        if size[0] >= size[1]:
            return [(start, 0, stop, short) for start, stop in spans]
        return [(0, start, short, stop) for start, stop in spans]
