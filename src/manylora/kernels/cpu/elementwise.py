"""Norms and activations, each in one call."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manylora.kernels.interface import Activation, NormWeights
from manylora.kernels.native.functions import normal_cdf, sigmoid, silu
from manylora.kernels.native.launch import launch

if TYPE_CHECKING:
    from manylora.kernels.native.builder import Builder
    from manylora.kernels.native.values import Pointer, Value


def norm(x: Tensor, residual: Tensor | None, weights: NormWeights) -> tuple[Tensor, Tensor]:
    """Return the norm of x + residual over the last dimension, and that sum."""
    x = x.contiguous()
    shape = x.shape
    width = shape[-1]
    assert width == weights.weight.numel()
    total = x
    if residual is not None:
        assert residual.shape == shape
        residual = residual.contiguous()
        total = torch.empty_like(x)
    out = torch.empty_like(x)
    count = x.numel()
    launch(
        _norm,
        count,
        x=x,
        residual=residual,
        total=total,
        out=out,
        weight=weights.weight,
        bias=weights.bias,
        rows=count // width,
        width=width,
        eps=float(weights.eps),
        centered=weights.centered,
    )
    return out, total


def _norm(
    b: Builder,
    x: Pointer,
    residual: Pointer | None,
    total: Pointer,
    out: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    rows: Value,
    width: Value,
    eps: Value,
    centered: bool,
) -> None:
    for row in b.tasks(rows):
        first = row * width
        values = total + first
        if residual is not None:
            for lanes in b.vectors(width):
                values[lanes] = (x + first)[lanes] + (residual + first)[lanes]

        mean = b.vector(0.0)
        if centered:
            sums = b.accumulator()
            for lanes in b.vectors(width):
                sums += values[lanes]
            mean = b.vector(sums.sum() / width.to_float())
        squares = b.accumulator()
        for lanes in b.vectors(width):
            deviation = values[lanes] - mean
            if lanes.mask is not None:
                deviation = lanes.mask.choose(deviation, 0.0)
            squares += deviation * deviation
        scale = 1.0 / (squares.sum() / width.to_float() + eps).sqrt()

        for lanes in b.vectors(width):
            normed = (values[lanes] - mean) * scale * weight[lanes]
            if bias is not None:
                normed += bias[lanes]
            (out + first)[lanes] = normed


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """If `gated`, the first half of each row is activated, and multiplies the second."""
    rows, width = x.shape
    if gated:
        width //= 2
    out = x.new_empty((rows, width))
    launch(
        _activate,
        rows * width,
        x=x.contiguous(),
        out=out,
        rows=rows,
        width=width,
        activation=activation,
        gated=gated,
    )
    return out


def _activate(
    b: Builder,
    x: Pointer,
    out: Pointer,
    rows: Value,
    width: Value,
    activation: Activation,
    gated: bool,
) -> None:
    for row in b.tasks(rows):
        values = x + row * width * (2 if gated else 1)
        for lanes in b.vectors(width):
            result = _activated(values[lanes], activation)
            if gated:
                result *= (values + width)[lanes]
            (out + row * width)[lanes] = result


def _activated(x: Value, activation: str) -> Value:
    match activation:
        case "silu":
            return silu(x)
        case "gelu":
            return x * normal_cdf(x)
        case "gelu_tanh":
            return x * sigmoid((x + 0.044715 * x * x * x) * math.sqrt(8 / math.pi))
        case "quick_gelu":
            return x * sigmoid(1.702 * x)
        case "relu":
            return x.at_least(0.0)
        case "relu2":
            return x.at_least(0.0) * x.at_least(0.0)
    raise NotImplementedError(activation)
