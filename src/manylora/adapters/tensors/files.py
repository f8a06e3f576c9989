"""Tensors from the bytes of a weights file.

They may be views of those bytes: never write to one.
"""

import io
import itertools
import json
import math
import operator
import zipfile
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.documents import MAX_DOCUMENT_BYTES

SUFFIXES = (".safetensors", ".bin", ".pt")
_DTYPES = MappingProxyType(
    {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }
)
_COMPUTABLE = (torch.float32, torch.float16, torch.bfloat16)
_UNGATHERED = (
    "A DeepSpeed ZeRO-3 or FSDP run saves this when its shards are not gathered. Gather the "
    "weights (zero_to_fp32.py, or a full state dict) and save again."
)


class _UnreadableError(Exception):
    pass


class _StoredTensor(NamedTuple):
    """Where a tensor lies in a safetensors file."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


def find_file(files: Mapping[str, bytes], stem: str) -> str | None:
    return next((stem + suffix for suffix in SUFFIXES if stem + suffix in files), None)


def read_tensors(name: str, data: bytes, diagnostics: Diagnostics) -> dict[str, Tensor] | None:
    """None if the file, or any tensor's shape, is refused."""
    try:
        if data[:64].startswith(b"version https://git-lfs"):
            raise _UnreadableError("a Git LFS pointer, not the weights. Run `git lfs pull`.")
        tensors, runs = (
            _view_safetensors(data) if name.endswith(".safetensors") else (_unpickle(data), [])
        )
        if not tensors:
            raise _UnreadableError(f"empty: it holds no tensors. {_UNGATHERED}")
    except _UnreadableError as error:
        diagnostics.refuse(name, str(error))
        return None
    empty = [key for key, tensor in tensors.items() if not tensor.numel()]
    # Tinker writes an empty w3 for experts that have no gate. `take_experts` checks that.
    empty = [key for key in empty if ".experts.w3.lora_" not in key]
    if empty:
        for key in empty:
            diagnostics.refuse(key, f"empty, with no elements. {_UNGATHERED}")
        return None
    if runs and all(run.dtype in _COMPUTABLE and is_finite(run) for run in runs):
        return tensors
    tensors = {key: _computable(tensor) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        if not is_finite(tensor):
            diagnostics.refuse(
                key,
                "holds non-finite values (NaN or Inf): training diverged. Use an earlier "
                "checkpoint.",
            )
    return tensors


def is_finite(tensor: Tensor) -> bool:
    """The sum needs no temporary, and is finite unless an element is not or it overflows."""
    return math.isfinite(tensor.sum()) or all(map(math.isfinite, tensor.aminmax()))


def _computable(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float64:
        return tensor.float()
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _view_safetensors(data: bytes) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The tensors, and each run of neighbours of one dtype as a whole, which is far quicker to
    check than its parts.

    The safetensors library would copy every tensor while holding the GIL, which stalls the step
    loop.
    """
    tensors = {}
    runs = []
    strides = cache(_strides)
    try:
        spans = _read_header(data)
        memory = _as_writable(data)
        for dtype, group in itertools.groupby(spans, lambda span: span.dtype):
            neighbours = list(group)
            first = neighbours[0].start
            run = _view(memory[first : neighbours[-1].end], first, dtype)
            runs.append(run)
            for key, _, shape, start, _ in neighbours:
                tensors[key] = run.as_strided(
                    shape, strides(shape), (start - first) // dtype.itemsize
                )
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise _UnreadableError(
            f"cut off or damaged ({error!s:.300}). Copy or download it again."
        ) from None
    return tensors, runs


def _read_header(data: bytes) -> list[_StoredTensor]:
    """In the order of the file, which they fill exactly."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), MAX_DOCUMENT_BYTES):
        raise ValueError(f"no whole header in its {len(data)} bytes")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    spans = []
    position = start
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = _DTYPES[entry["dtype"]]
        shape = tuple(map(operator.index, entry["shape"]))
        end = position + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [position - start, end - start] or (shape and min(shape) < 0):
            raise ValueError(f"the offsets of {key[:200]} do not fit its shape")
        if end > len(data):
            raise ValueError(f"it ends at byte {len(data)}, before the end of {key[:200]}")
        spans.append(_StoredTensor(key, dtype, shape, position, end))
        position = end
    if position != len(data):
        raise ValueError(f"{len(data) - position} bytes follow its last tensor")
    return spans


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1][: len(shape)]


def _as_writable(data: bytes) -> memoryview:
    """The same memory. torch has no read-only tensors, and warns of each process's first read-only
    buffer.
    """
    address = np.frombuffer(data, np.uint8).ctypes.data
    interface = {"data": (address, False), "shape": (len(data),), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(owner=data, __array_interface__=interface)).data


def _view(span: memoryview, position: int, dtype: torch.dtype) -> Tensor:
    if not span:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(span) if position % dtype.itemsize else span, dtype=dtype)


def _unpickle(data: bytes) -> dict[str, Tensor]:
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(member.file_size for member in archive.infolist()) > len(data):
                    raise ValueError("compressed, which torch.save never is")
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # torch.load has no error type of its own
        raise _UnreadableError(
            "cut off, damaged, or a pickle of more than tensors, which is never run "
            f"({type(error).__name__}). Copy it again, or save the adapter as safetensors."
        ) from None
    if not isinstance(state, dict) or not all(
        _is_stored(key, value, len(data)) for key, value in state.items()
    ):
        raise _UnreadableError(
            "not a plain state dict of tensors. Save the adapter with PEFT's save_pretrained."
        )
    return {key: tensor.detach() for key, tensor in state.items()}


def _is_stored(key: object, value: object, file_bytes: int) -> bool:
    """A dense tensor whose values are in the file: strides of zero could claim any size."""
    return (
        isinstance(key, str)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and not (value.is_complex() or value.is_quantized or value.is_nested)
        and value.nbytes <= file_bytes
    )
