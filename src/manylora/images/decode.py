"""From an image's file, or an object in Python, to the pixels that a person sees."""

import contextlib
import hashlib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from manylora.errors import RequestError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP")
"""What browsers show. Pillow's other readers stay out of reach: one of them runs Ghostscript."""
_MAX_SIDE = 65535
"""JPEG's own limit. Resizing a longer strip would take memory out of proportion to its pixels."""
_START_OF_SCAN = b"\xff\xda\x00"
_MAX_SCANS = 100
"""Encoders write about ten. Each passes over all of a JPEG's pixels, however few its bytes."""
_TRANSPOSITIONS = MappingProxyType(
    {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }
)
"""What makes an image upright, by its EXIF orientation."""
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class OpenedImage:
    """An image whose header has been read and checked."""

    source: bytes | Image.Image
    size: tuple[int, int]
    """Its width and height when upright."""
    orientation: int
    file_hash: bytes | None


class ImageDecoder:
    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._loading = threading.Lock()
        """Several prompts may share a caller's image, which reads its file at its first use."""

    def open(self, source: Any) -> OpenedImage:
        """Open a file's bytes, a PIL image or an array, without decoding a file's pixels."""
        with self._errors():
            if isinstance(source, bytes):
                with Image.open(io.BytesIO(source), formats=FORMATS) as image:
                    self._check_size(*image.size)
                    if image.format in ("JPEG", "MPO"):
                        _check_scans(source)
                    return _opened(source, image, hashlib.sha256(source).digest())
            if not isinstance(source, Image.Image):
                source = _from_array(source)
            self._check_size(*source.size)
            with self._loading:
                source.load()
                return _opened(source, source, None)

    def decode(self, opened: OpenedImage) -> Image.Image:
        """The image upright, in RGB and on white. Of an animation, the first frame."""
        with self._errors():
            image = opened.source
            if isinstance(image, bytes):
                image = Image.open(io.BytesIO(image), formats=FORMATS)
                image.load()
            image = _to_rgb(image)
            if opened.orientation in _TRANSPOSITIONS:
                image = image.transpose(_TRANSPOSITIONS[opened.orientation])
            return image

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise self._too_many_pixels(f"{width} by {height}")
        if min(width, height) < 1 or max(width, height) > _MAX_SIDE:
            raise RequestError(
                f"It is {width} by {height} pixels; a side must have 1 to {_MAX_SIDE:,}."
            )

    def _too_many_pixels(self, size: str) -> RequestError:
        return RequestError(
            f"It has too many pixels: {size}, and the limit is {self._max_pixels:,}. Shrink it, or "
            "raise --max-image-pixels."
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise self._too_many_pixels("more than Pillow opens") from None
        except UnidentifiedImageError:
            raise RequestError(
                "It is not a JPEG, PNG, WebP, GIF, AVIF or BMP file, or its start is damaged. "
                "Convert HEIC, TIFF, SVG or PDF to one of those."
            ) from None
        except Exception as error:  # Pillow's readers raise many types
            raise RequestError(
                f"Its file is damaged or cut off ({error!s:.100}). Send the whole of it."
            ) from None


def _check_scans(jpeg: bytes) -> None:
    if jpeg.count(_START_OF_SCAN) > _MAX_SCANS:
        raise RequestError(f"It is a JPEG of over {_MAX_SCANS} progressive scans. Save it again.")


def _opened(
    source: bytes | Image.Image, image: Image.Image, file_hash: bytes | None
) -> OpenedImage:
    orientation = _orientation(image)
    width, height = image.size
    size = (height, width) if orientation in _SIDEWAYS else (width, height)
    return OpenedImage(source, size, orientation, file_hash)


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method decodes the file to look behind the pixels, where browsers do not look.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose metadata is damaged
        return 1


def _from_array(source: Any) -> Image.Image:
    if hasattr(source, "__array__"):
        array = np.asarray(source)
        if array.ndim == 3 and array.shape[2] not in (1, 3, 4):  # channels first, as in PyTorch
            array = np.moveaxis(array, 0, 2)
        if array.ndim == 3 and array.shape[2] == 1:
            array = array[:, :, 0]
        if array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,)):
            return Image.fromarray(array)
    raise RequestError(
        f"It is a {type(source).__name__} that holds no picture. Give a PIL image, an array of "
        "uint8 pixels, a file's bytes or a URL; embeddings are not supported."
    )


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _from_sixteen_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode == "RGB":
        return image
    return image.convert("RGB")


def _from_sixteen_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip the levels at 255, which leaves nearly all of the picture white."""
    levels = np.asarray(image)
    grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
