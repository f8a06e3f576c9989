"""One image's way to the engine, in two steps that both block.

Planning reads only the header, so that a prompt is measured, and refused, before any decoding.
"""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from manylora.errors import RequestError
from manylora.images.decode import ImageDecoder, OpenedImage
from manylora.images.limit import Shrinking, SizeLimit
from manylora.images.processors.base import Arrays, Expansion, ImageProcessor


class TowerInput(NamedTuple):
    identity: bytes
    arrays: Arrays


@dataclass(frozen=True, eq=False)
class ImagePlan:
    opened: OpenedImage
    shrinkings: tuple[Shrinking, ...]
    processor: ImageProcessor
    expansion: Expansion

    @property
    def pixels(self) -> int:
        """The most that the image has at either end of its way."""
        width, height = self.opened.size
        return max(width * height, self.expansion.pixels)

    @property
    def cache_key(self) -> Hashable | None:
        """None for an object in Python, which may change."""
        if self.opened.file_hash is None:
            return None
        return self.opened.file_hash, self.shrinkings, self.processor


def plan_image(
    opened: OpenedImage, limits: Sequence[SizeLimit], processor: ImageProcessor, max_tokens: int
) -> ImagePlan:
    size = opened.size
    shrinkings = []
    for limit in limits:
        for shrinking in limit.steps(size):
            shrinkings.append(shrinking)
            size = shrinking.size
    expansion = processor.expand(size)
    tokens = max(map(sum, expansion.runs))
    if tokens > max_tokens:
        raise RequestError(
            f"At {size[0]} by {size[1]} pixels it becomes {tokens:,} tokens, and the limit is "
            f"{max_tokens:,}. Shrink it, lower its size with mm_processor_kwargs or the adapter's "
            "image_limit.json, or raise --max-image-tokens."
        )
    return ImagePlan(opened, tuple(shrinkings), processor, expansion)


def shrunk_image(plan: ImagePlan, decoder: ImageDecoder) -> Image.Image:
    """What the processor gets."""
    image = decoder.decode(plan.opened)
    if image.size != plan.opened.size:
        raise RequestError("Its pixels are not of the size that its header gives. Save it again.")
    for size, resample in plan.shrinkings:
        image = image.resize(size, resample)
    return image


def prepare_image(plan: ImagePlan, decoder: ImageDecoder) -> list[TowerInput]:
    colours = plan.processor.scale_and_shift()
    inputs = plan.processor.prepare(shrunk_image(plan, decoder))
    return [TowerInput(_identity(arrays, colours), arrays) for arrays in inputs]


def _identity(arrays: Arrays, colours: object) -> bytes:
    """A hash of just what the tower gets, so that equal results share its work."""
    digest = hashlib.sha256(repr(colours).encode())
    for name, array in arrays.items():
        digest.update(f"{name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
