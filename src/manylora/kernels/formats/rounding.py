"""Quantizing a matrix to the nearest codes, with no calibration."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.kernels.formats.quantized import TABLES, Kind, QuantizedMatrix

E4M3_MAX = 448.0
_TINY = 1e-30
_BLOCK = 64
_NESTED_BLOCK = 256
_PIECE_WEIGHTS = 2**20
"""A matrix is rounded in pieces of this size, whose float32 copies stay in a CPU's cache."""


def to_fp8(weight: Tensor, rounds_inputs: bool = True) -> QuantizedMatrix:
    """One scale for each output."""
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=_TINY) / E4M3_MAX
    codes = (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedMatrix(
        "e4m3",
        codes,
        scales,
        torch.zeros(weight.shape[1], dtype=torch.long),
        rounds_inputs=rounds_inputs,
    )


def to_groups(weight: Tensor, kind: Kind, size: int) -> QuantizedMatrix:
    """Symmetric, with one scale for every `size` inputs."""
    inputs = weight.shape[1]
    blocks = F.pad(weight.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=_TINY)
    if kind == "e4m3":
        scales = largest / E4M3_MAX
        zeros = None
        codes = (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif kind in TABLES:
        scales = largest / max(TABLES[kind])
        zeros = None
        codes = _nearest(blocks / scales, torch.tensor(TABLES[kind]))
    else:
        middle = 8 if kind == "int4" else 128
        scales = largest / (middle - 1)
        zeros = torch.full_like(largest[..., 0], middle, dtype=torch.uint8)
        codes = (blocks / scales + middle).round().to(torch.uint8)
    return QuantizedMatrix(
        kind, codes.flatten(1)[:, :inputs], scales[..., 0], torch.arange(inputs) // size, zeros
    )


def to_integers(weight: Tensor, bits: int, size: int) -> QuantizedMatrix:
    """One scale in bfloat16 for every `size` inputs.

    There is one more negative code than positive ones, so the sign of a scale gives that code to
    the group's largest magnitude.
    """
    outputs, inputs = weight.shape
    middle = 2 ** (bits - 1)
    codes = weight.new_empty((outputs, inputs), dtype=torch.uint8)
    scales = weight.new_empty((outputs, math.ceil(inputs / size)), dtype=torch.float32)
    step = max(1, _PIECE_WEIGHTS // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        blocks = F.pad(weight[rows].float(), (0, -inputs % size)).unflatten(1, (-1, size))
        lowest = blocks.amin(2)
        highest = blocks.amax(2)
        extremes = torch.where(highest > -lowest, highest, lowest)
        scales[rows] = (extremes / -middle).bfloat16()
        steps = (blocks / scales[rows, :, None]).nan_to_num_(0).round_()
        codes[rows] = steps.clamp_(-middle, middle - 1).add_(middle).flatten(1)[:, :inputs]
    zeros = torch.full_like(scales, middle, dtype=torch.uint8)
    kind: Kind = "int8" if bits == 8 else "int4"
    return QuantizedMatrix(kind, codes, scales, torch.arange(inputs) // size, zeros)


def to_bitsandbytes(weight: Tensor, kind: Kind = "nf4", double: bool = True) -> QuantizedMatrix:
    """The codes and the scales that bitsandbytes gives.

    With `double`, the scales are rounded to 8 bits in turn.
    """
    codes, scales = _in_blocks(weight.flatten(), torch.tensor(TABLES[kind]), _BLOCK)
    if double:
        table = _dynamic_table().to(weight.device)
        mean = scales.mean()
        stored, nested = _in_blocks(scales - mean, table, _NESTED_BLOCK)
        scales = from_nested(stored, table, nested, _NESTED_BLOCK, mean)
    return from_blocks(kind, codes.view(weight.shape), scales, _BLOCK)


def from_nested(
    stored: Tensor, table: Tensor, scales: Tensor, block: int, offset: float | Tensor
) -> Tensor:
    return table[stored.int()] * scales.repeat_interleave(block)[: len(stored)] + offset


def from_blocks(kind: Kind, codes: Tensor, scales: Tensor, block: int) -> QuantizedMatrix:
    """bitsandbytes' blocks run on from one row into the next."""
    outputs, inputs = codes.shape
    size = math.gcd(inputs, block)
    scales = scales.repeat_interleave(block // size)[: codes.numel() // size].view(outputs, -1)
    return QuantizedMatrix(kind, codes, scales, torch.arange(inputs) // size)


def _in_blocks(values: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    blocks = F.pad(values.float(), (0, -len(values) % block)).view(-1, block)
    largest = blocks.abs().amax(1)
    # Dividing would now and then round to the other side of a midpoint than the library does.
    codes = _nearest(blocks * largest.clamp(min=_TINY).reciprocal()[:, None], table)
    return codes.flatten()[: len(values)], largest


def _nearest(values: Tensor, table: Tensor) -> Tensor:
    ordered, order = table.to(values.device).sort(stable=True)
    places = torch.bucketize(values.contiguous(), (ordered[:-1] + ordered[1:]) / 2, out_int32=True)
    return order.to(torch.uint8)[places]


def _dynamic_table() -> Tensor:
    """bitsandbytes' 8-bit type: seven decades up to 1, each divided evenly and twice as finely as
    the one below.
    """
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    sizes = torch.cat(
        [10.0 ** (decade - 6) * ((at[:-1] + at[1:]) / 2) for decade, at in enumerate(edges)]
    )
    return torch.cat([-sizes.flip(0), torch.zeros(1), sizes, torch.ones(1)])
