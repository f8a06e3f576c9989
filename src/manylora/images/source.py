"""An image as a request gives it, in the forms of OpenAI, Anthropic, vLLM and transformers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from manylora.errors import RequestError

IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
"""The types of a content part that holds an image."""
_MEMBERS = ("image_url", "image_pil", "image", "url")


class ImageSource(NamedTuple):
    data: Any
    """A URL, a file's bytes, a PIL image or an array. None if the part held none of them."""
    low_detail: bool = False
    processor_kwargs: Mapping[str, Any] | None = None
    """Those of its own prompt, which take the place of the call's."""
    origin: str = "the image"
    """What errors call it, such as "image 0 of message 3"."""


def read_image_part(part: Mapping[str, Any], param: str) -> ImageSource:
    transformations = part.get("transformations")
    if isinstance(transformations, Mapping) and transformations.get("oversized_image") == "error":
        raise RequestError(
            'oversized_image cannot be "error", since the model resizes every image; leave it out.',
            param,
        )
    data = next((part[name] for name in _MEMBERS if part.get(name) is not None), None)
    detail = part.get("detail")
    if isinstance(data, Mapping):
        detail = data.get("detail", detail)
        data = data.get("url")
    elif isinstance(part.get("source"), Mapping):
        data = _anthropic_url(part["source"])
    elif isinstance(part.get("base64"), str):
        data = f"data:;base64,{part['base64']}"
    elif isinstance(part.get("path"), str | os.PathLike):
        data = Path(part["path"])
    return image_source(data)._replace(low_detail=detail == "low")


def image_source(data: Any, origin: str = "the image") -> ImageSource:
    if isinstance(data, Path):
        data = data.absolute().as_uri()
    elif isinstance(data, bytearray | memoryview):
        data = bytes(data)
    return ImageSource(data, origin=origin)


def _anthropic_url(source: Mapping[str, Any]) -> Any:
    if isinstance(source.get("data"), str):
        return f"data:;base64,{source['data']}"
    return source.get("url")
