"""How many bytes and pixels the images of one request may have."""

from manylora.errors import RequestError

LARGEST_IMAGES = 4
"""A request's images may together be as large as this many of the largest allowed."""


class ImageBudget:
    """Counts one request's images. It is used on the event loop only."""

    def __init__(self, max_image_bytes: int, max_image_pixels: int) -> None:
        self._max_bytes = LARGEST_IMAGES * max_image_bytes
        self._max_pixels = LARGEST_IMAGES * max_image_pixels
        self._bytes = 0
        self._pixels = 0

    def spend_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._max_bytes:
            raise RequestError(
                f"The request's images have over {self._max_bytes:,} bytes in all. Send fewer or "
                "smaller ones, or raise --max-image-bytes."
            )

    def spend_pixels(self, count: int) -> None:
        self._pixels += count
        if self._pixels > self._max_pixels:
            raise RequestError(
                f"The request's images have over {self._max_pixels:,} pixels in all, as sent or "
                "as the model takes them. Send fewer or smaller ones, or raise --max-image-pixels."
            )
