"""Images that a trainer has already processed, in the `features` of vLLM's token route."""

import hashlib
import math
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from manylora.errors import RequestError
from manylora.images.processors.base import Arrays, ImageProcessor
from manylora.images.processors.qwen import QwenProcessor
from manylora.protocol import ImageSupport, PromptImage

_CURE = "Send the files in content_parts instead."


class _Placeholder(msgspec.Struct):
    offset: int
    length: int


class _Features(msgspec.Struct):
    """Its `mm_hashes` are not read: a client's word must not decide what is served from a cache."""

    mm_placeholders: dict[str, list[_Placeholder]]
    kwargs_data: dict[str, list[str]]


class _Field(msgspec.Struct):
    data: tuple[str, list[int], msgspec.msgpack.Ext]
    """A tensor's dtype, shape and bytes."""


def read_features(
    features: Mapping[str, Any],
    token_ids: Sequence[int],
    processor: ImageProcessor,
    support: ImageSupport,
) -> list[PromptImage]:
    try:
        if not isinstance(processor, QwenProcessor):
            raise ValueError("they are read for Qwen's models only")
        given = msgspec.convert(features, _Features)
        if any(items for kind, items in given.mm_placeholders.items() if kind != "image"):
            raise ValueError("audio and video are not supported")
        placeholders = given.mm_placeholders.get("image", [])
        items = given.kwargs_data.get("image", [])
        if len(placeholders) != len(items):
            raise ValueError("each of mm_placeholders needs its tensors in kwargs_data")
        images = []
        end = 0
        for placeholder, item in zip(placeholders, items, strict=True):
            data = b64decode(item, validate=True)
            arrays = _qwen_arrays(data, processor, support.max_tokens)
            count = len(arrays["pixel_values"]) // processor.merge_size**2
            start = placeholder.offset
            tokens = list(token_ids[start : start + count])
            if start < end or placeholder.length != count or tokens != [support.token_id] * count:
                raise ValueError(f"the {count} tokens of an image are not at offset {start}")
            end = start + count
            identity = hashlib.sha256(data).digest()
            images.append(PromptImage(identity=identity, ranges=((start, end),), arrays=arrays))
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(
            f"features cannot be used: {error!s:.300}. {_CURE}", "features"
        ) from None
    return images


def _qwen_arrays(data: bytes, processor: QwenProcessor, max_tokens: int) -> Arrays:
    fields = msgspec.msgpack.decode(data, type=dict[str, _Field])
    if fields.keys() != {"pixel_values", "image_grid_thw"}:
        raise ValueError("an image must have pixel_values and image_grid_thw, and nothing else")
    grid = _array(fields["image_grid_thw"]).astype(np.int64).reshape(1, 3)
    frames, rows, columns = grid[0].tolist()
    merge = processor.merge_size
    if frames != 1 or min(rows, columns) < 1 or rows % merge or columns % merge:
        raise ValueError(f"image_grid_thw is {grid[0].tolist()}, which is no image's grid")
    if rows * columns > max_tokens * merge**2:
        raise ValueError(f"an image has more than the {max_tokens:,} tokens of --max-image-tokens")
    pixels = _array(fields["pixel_values"]).astype(np.float32, copy=False)
    shape = (rows * columns, 3 * processor.temporal_patch_size * processor.patch_size**2)
    if pixels.shape != shape or not np.isfinite(pixels).all():
        raise ValueError(f"pixel_values must be {shape[0]} by {shape[1]} finite numbers")
    return {"pixel_values": pixels, "image_grid_thw": grid}


def _array(field: _Field) -> np.ndarray:
    dtype, shape, raw = field.data
    data = memoryview(raw.data)
    array: np.ndarray
    if dtype == "bfloat16":  # the upper half of a float32
        array = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif dtype in ("float32", "float16", "int64", "int32"):
        array = np.frombuffer(data, dtype).copy()
    else:
        raise ValueError(f"a tensor has the dtype {dtype!r:.50}")
    if array.size != math.prod(shape):
        raise ValueError("a tensor's bytes do not fit its shape")
    return array.reshape(shape)
