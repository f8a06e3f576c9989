"""The size to which an adapter's images are shrunk before its processor gets them."""

import math
from typing import Annotated, NamedTuple

import msgspec
from PIL import Image

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


class Shrinking(NamedTuple):
    size: tuple[int, int]
    resample: Image.Resampling


class SizeLimit(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An adapter's image_limit.json.

    Sides are rounded and filtered as Unsloth does, and areas as LLaMA-Factory does, so that an
    adapter gets the pixels that it was trained on.
    """

    max_width: _Count | None = None
    max_height: _Count | None = None
    max_pixels: _Count | None = None

    def steps(self, size: tuple[int, int]) -> list[Shrinking]:
        """The resizes that bring an image of this width and height within the limit."""
        steps = []
        width, height = size
        for axis, most in enumerate((self.max_width, self.max_height)):
            side = (width, height)[axis]
            if most and side > most:
                width = max((width * most + side // 2) // side, 1)
                height = max((height * most + side // 2) // side, 1)
        if (width, height) != size:
            steps.append(Shrinking((width, height), Image.Resampling.LANCZOS))
        if self.max_pixels and width * height > self.max_pixels:
            factor = math.sqrt(self.max_pixels / (width * height))
            width = max(int(width * factor), 1)
            height = max(int(height * factor), 1)
            steps.append(Shrinking((width, height), Image.Resampling.BICUBIC))
        return steps


LOW_DETAIL = SizeLimit(max_width=512, max_height=512)
"""What OpenAI's `detail: "low"` stands for."""
