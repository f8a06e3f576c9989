"""The sampling kernel: one program a row, and no sort. Cut-offs are found by bisection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.interface import Knob

_COLUMNS = 8192
_KNOBS = tl.constexpr(len(Knob))


@triton.jit
def _masses(row, start, width, peak, temperature, COLUMNS: tl.constexpr):
    """Each token's probability, relative to the likeliest."""
    n = start + tl.arange(0, COLUMNS)
    return tl.exp((tl.load(row + n, n < width, -float("inf")) - peak) / temperature)


@triton.jit
def _total(row, width, peak, temperature, floor, COLUMNS: tl.constexpr):
    total = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        mass = _masses(row, start, width, peak, temperature, COLUMNS)
        total += tl.where(mass >= floor, mass, 0.0)
    return tl.sum(total)


@triton.jit
def _lowest_kept(row, width, peak, temperature, floor, COLUMNS: tl.constexpr):
    lowest = tl.zeros((COLUMNS,), tl.float32) + peak
    for start in range(0, width, COLUMNS):
        n = start + tl.arange(0, COLUMNS)
        kept = _masses(row, start, width, peak, temperature, COLUMNS) >= floor
        lowest = tl.where(kept, tl.minimum(lowest, tl.load(row + n, n < width, 0.0)), lowest)
    return tl.min(lowest)


@triton.jit
def _cut_off(row, width, peak, temperature, low, need, BY_COUNT: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest floor, from `low` up, that keeps `need` tokens or that much mass."""
    high = tl.full((), 1.0, tl.float32)
    while low < high:
        # Positive floats order as their bits do, so this halves the range of exponents first.
        middle = ((low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True)) // 2).to(tl.float32, bitcast=True)
        kept = tl.zeros((COLUMNS,), tl.float32)
        above, below = kept + high, kept + low
        for start in range(0, width, COLUMNS):
            mass = _masses(row, start, width, peak, temperature, COLUMNS)
            over = mass > middle
            kept += tl.where(over, 1.0 if BY_COUNT else mass, 0.0)
            above, below = (
                tl.where(over, tl.minimum(above, mass), above),
                tl.where(over, below, tl.maximum(below, mass)),
            )
        if tl.sum(kept) >= need:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit(do_not_specialize=["width"])
def _sample(tokens, logits, knobs, width, COLUMNS: tl.constexpr):
    row, knob = logits + tl.program_id(0).to(tl.int64) * width, knobs + tl.program_id(0) * _KNOBS
    lane = tl.arange(0, COLUMNS)
    peaks, places = tl.full((COLUMNS,), -float("inf"), tl.float32), lane
    for start in range(0, width, COLUMNS):
        x = tl.load(row + start + lane, start + lane < width, -float("inf"))
        x = tl.where(x == x, x, float("inf"))
        peaks, places = tl.maximum(peaks, x), tl.where(x > peaks, start + lane, places)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, places, width))
    temperature, top_k, top_p = tl.load(knob), tl.load(knob + 1), tl.load(knob + 2)
    wants_lowest = tl.load(knob + 5)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        floor = tl.maximum(tl.load(knob + 3), 1e-37)
        if top_k > 0:
            floor = _cut_off(row, width, peak, temperature, floor, top_k, True, COLUMNS)
        if top_p < 1:
            need = top_p * _total(row, width, peak, temperature, floor, COLUMNS)
            floor = _cut_off(row, width, peak, temperature, floor, need, False, COLUMNS)
        if wants_lowest != 0:
            tl.store(knob + 5, _lowest_kept(row, width, peak, temperature, floor, COLUMNS))
        # If rounding leaves the draw past the end, the likeliest token stands.
        left = tl.load(knob + 4) * _total(row, width, peak, temperature, floor, COLUMNS)
        for start in range(0, width, COLUMNS):
            if left >= 0:
                mass = _masses(row, start, width, peak, temperature, COLUMNS)
                mass = tl.where(mass >= floor, mass, 0.0)
                block = tl.sum(mass)
                if left < block:
                    found = tl.min(tl.where((tl.cumsum(mass, 0) > left) & (mass > 0), start + lane, width))
                    token = tl.where(found < width, found, token)
                left -= block
    tl.store(tokens + tl.program_id(0), token)


def sample(logits: Tensor, knobs: Tensor, launch: Launch = launch) -> Tensor:
    """See the CPU's version."""
    tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    launch(_sample, (len(logits),), tokens, logits, knobs, logits.shape[1], _COLUMNS, num_warps=16)
    return tokens
