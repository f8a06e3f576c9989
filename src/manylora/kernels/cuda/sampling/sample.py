"""The sampling kernel: one program a row, and no sort.

A cut-off is found by passes over the row, each of which tries one floor. A pass also leaves each
lane's nearest token to that floor in registers. Few tokens near the floor share a lane, so these
give a close guess for the next pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manylora.kernels.cuda.launch import Launch, launch
from manylora.kernels.interface import SamplingColumn

_COLUMNS = 8192
_SETTINGS = tl.constexpr(len(SamplingColumn))
_GUESSES = tl.constexpr(6)
"""After this many passes every other one bisects, which bounds the time of any row."""


@triton.jit
def _masses(row, start, width, peak, temperature, COLUMNS: tl.constexpr):
    """Each token's probability, relative to the likeliest."""
    n = start + tl.arange(0, COLUMNS)
    return tl.exp((tl.load(row + n, n < width, -float("inf")) - peak) / temperature)


@triton.jit
def _total(row, width, peak, temperature, floor, COLUMNS: tl.constexpr):
    """The mass from `floor` up, and each lane's largest."""
    total, largest = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, width, COLUMNS):
        mass = _masses(row, start, width, peak, temperature, COLUMNS)
        total, largest = total + tl.where(mass >= floor, mass, 0.0), tl.maximum(largest, mass)
    return tl.sum(total), largest


@triton.jit
def _lowest_kept(row, width, peak, temperature, floor, COLUMNS: tl.constexpr):
    lowest = tl.zeros((COLUMNS,), tl.float32) + peak
    for start in range(0, width, COLUMNS):
        n = start + tl.arange(0, COLUMNS)
        kept = _masses(row, start, width, peak, temperature, COLUMNS) >= floor
        lowest = tl.where(kept, tl.minimum(lowest, tl.load(row + n, n < width, 0.0)), lowest)
    return tl.min(lowest)


@triton.jit
def _weights(mass, chosen, BY_COUNT: tl.constexpr):
    return tl.where(chosen, 1.0 if BY_COUNT else mass, 0.0)


@triton.jit
def _bits(mass):
    """Positive floats order as their bits do, so halving a range of these halves the range of
    exponents first.
    """
    return mass.to(tl.int32, bitcast=True)


@triton.jit
def _guess(masses, rest, low, high, need, BY_COUNT: tl.constexpr):
    """The cut-off if each lane had only this one mass, and `rest` above it.

    It is out of range if none fits.
    """
    fits, too_high = _bits(low) - 1, _bits(high) + 2
    both = rest + _weights(masses, masses > 0, BY_COUNT)
    while fits + 1 < too_high:
        middle = (fits + too_high) // 2
        enough = tl.sum(tl.where(_bits(masses) >= middle, both, rest)) >= need
        fits, too_high = tl.where(enough, middle, fits), tl.where(enough, too_high, middle)
    return fits.to(tl.float32, bitcast=True)


@triton.jit
def _guess_by_tail(row, width, peak, temperature, low, tail, COLUMNS: tl.constexpr):
    """The cut-off that drops this much mass, going by a sample.

    What is dropped is small, so it samples well.
    """
    blocks = tl.cdiv(width, COLUMNS)
    masses = _masses(
        row, tl.arange(0, COLUMNS) // 32 % blocks * COLUMNS, width, peak, temperature, COLUMNS
    )
    need = tl.sum(_weights(masses, masses >= low, False)) - tail / blocks
    return _guess(masses, 0.0, low, tl.full((), 1.0, tl.float32), need, False)


@triton.jit
def _cut_off(
    row, width, peak, temperature, low, total, need, guess, BY_COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The highest floor, from `low` up, that keeps `need` tokens or that much mass; and how much it
    keeps.

    `total` is what `low` keeps. Guesses change only how many passes this takes, since every sum has
    the same order.
    """
    high, passes = tl.full((), 1.0, tl.float32), 0
    while low < high:
        middle = ((_bits(low) + _bits(high)) // 2).to(tl.float32, bitcast=True)
        trusted = (low <= guess) & (guess <= high) & ((passes < _GUESSES) | (passes % 2 == 1))
        floor = tl.where(trusted, guess, middle)
        over, reached = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        above, below = over + 2, over
        for start in range(0, width, COLUMNS):
            mass = _masses(row, start, width, peak, temperature, COLUMNS)
            over += _weights(mass, mass > floor, BY_COUNT)
            reached += _weights(mass, mass >= floor, BY_COUNT)
            above = tl.where(mass > floor, tl.minimum(above, mass), above)
            below = tl.where(mass >= floor, below, tl.maximum(below, mass))
        over_sum, reached_sum = tl.sum(over), tl.sum(reached)
        if over_sum >= need:
            low, total = tl.min(above), over_sum
            nearest, rest = (
                tl.where(above < 2, above, 0.0),
                over - _weights(above, above < 2, BY_COUNT),
            )
        else:
            high, nearest, rest = tl.max(below), below, reached
            if reached_sum >= need:
                low, total = floor, reached_sum
        if low < high:
            guess = _guess(nearest, rest, low, high, need, BY_COUNT)
        passes += 1
    return low, total


@triton.jit(do_not_specialize=["width"])
def _sample(tokens, logits, settings, width, COLUMNS: tl.constexpr):
    row, own_settings = (
        logits + tl.program_id(0).to(tl.int64) * width,
        settings + tl.program_id(0) * _SETTINGS,
    )
    lane = tl.arange(0, COLUMNS)
    peaks, places = tl.full((COLUMNS,), -float("inf"), tl.float32), lane
    for start in range(0, width, COLUMNS):
        x = tl.load(row + start + lane, start + lane < width, -float("inf"))
        x = tl.where(x == x, x, float("inf"))
        peaks, places = tl.maximum(peaks, x), tl.where(x > peaks, start + lane, places)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, places, width))
    temperature, top_k, top_p = (
        tl.load(own_settings),
        tl.load(own_settings + 1),
        tl.load(own_settings + 2),
    )
    wants_lowest = tl.load(own_settings + 5)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        floor, one = tl.maximum(tl.load(own_settings + 3), 1e-37), tl.full((), 1.0, tl.float32)
        if top_k > 0:
            guess = _guess(tl.exp((peaks - peak) / temperature), 0.0, floor, one, top_k, True)
            floor, _ = _cut_off(
                row, width, peak, temperature, floor, top_k, top_k, guess, True, COLUMNS
            )
        total, largest = _total(row, width, peak, temperature, floor, COLUMNS)
        if top_p < 1:
            need = top_p * total
            if tl.sum(_weights(largest, largest >= floor, False)) >= need:
                guess = _guess(largest, 0.0, floor, one, need, False)
            else:
                guess = _guess_by_tail(row, width, peak, temperature, floor, total - need, COLUMNS)
            floor, total = _cut_off(
                row, width, peak, temperature, floor, total, need, guess, False, COLUMNS
            )
        if wants_lowest != 0:
            tl.store(own_settings + 5, _lowest_kept(row, width, peak, temperature, floor, COLUMNS))
        # If rounding leaves the draw past the end, the likeliest token stands.
        left = tl.load(own_settings + 4) * total
        for start in range(0, width, COLUMNS):
            if left >= 0:
                mass = _masses(row, start, width, peak, temperature, COLUMNS)
                mass = tl.where(mass >= floor, mass, 0.0)
                block = tl.sum(mass)
                if left < block:
                    found = tl.min(
                        tl.where((tl.cumsum(mass, 0) > left) & (mass > 0), start + lane, width)
                    )
                    token = tl.where(found < width, found, token)
                left -= block
    tl.store(tokens + tl.program_id(0), token)


def sample(logits: Tensor, settings: Tensor, launch: Launch = launch) -> Tensor:
    """A token for each row of logits, by that row's settings: one value for each SamplingColumn."""
    tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    launch(
        _sample,
        grid=(len(logits),),
        tokens=tokens,
        logits=logits,
        settings=settings,
        width=logits.shape[1],
        COLUMNS=_COLUMNS,
        num_warps=16,
    )
    return tokens
