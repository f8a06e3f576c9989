"""The base product. On a CPU, oneDNN with weights in its own order is up to three times as fast as
F.linear.

The exception is a small matrix on an Intel processor, where MKL is faster if the matrix is stored
transposed.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALL_WEIGHTS = 2**21


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


@functools.cache
def _mkl_is_at_home() -> bool:
    processors = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and processors.exists()
        and "GenuineIntel" in processors.read_text()
    )


def arrange(weight: Tensor) -> Tensor:
    """The weight in the order that `linear` reads fastest. It may be good for nothing else."""
    if not _suits_onednn(weight):
        return weight
    if weight.numel() <= _SMALL_WEIGHTS and _mkl_is_at_home():
        return weight.T.contiguous().T
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn or (weight.is_contiguous() and _suits_onednn(weight)):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def in_float32(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight).float()
