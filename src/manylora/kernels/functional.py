"""Operations that need no step, in PyTorch on any device: for the CPU's kernels, and for pooled
rows.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.interface import Activation, NormWeights

ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
        "relu": F.relu,
        "relu2": lambda x: F.relu(x).square_(),
    }
)


def to_cache(x: Tensor, cache: Tensor) -> Tensor:
    """See `AttentionWeights.caches_fp8`."""
    if cache.dtype != torch.uint8:
        return x
    largest = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)


def from_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x).to(dtype)


def rotate(heads: Tensor, angles: Tensor) -> None:
    """Rotate [tokens, heads, size] in place, by each token's row of a rotary table."""
    pairs = angles.shape[2]
    cos = angles[:, None, 0]
    sin = angles[:, None, 1]
    low = heads[..., :pairs]
    high = heads[..., pairs : 2 * pairs]
    turned = torch.addcmul(low * cos, high, sin, value=-1)
    high.mul_(cos).addcmul_(low, sin)
    low.copy_(turned)


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, norm: NormWeights) -> Tensor:
    if norm.centered:
        return F.layer_norm(x.float(), weight.shape, weight, bias, norm.eps).to(x.dtype)
    return torch.rms_norm(x.float(), weight.shape, weight, norm.eps).to(x.dtype)
