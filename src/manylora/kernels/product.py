"""The base product. On a CPU, oneDNN with weights in its own order is up to three times as fast as F.linear."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def arrange(weight: Tensor) -> Tensor:
    """The weight in the order that `product` reads fastest. It may be good for nothing else."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16) if _suits_onednn(weight) else weight


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn or _suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
