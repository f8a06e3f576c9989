"""Elementary functions of float32 vectors, to about 1e-7. A NaN stays one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manylora.kernels.native.values import Value

_LN2_HIGH = 0.693359375
"""It has few bits, so that its product with an exponent is exact."""
_LOWEST_EXPONENT = -87.0
_ROUNDER = 1.5 * 2**23
"""Adding this leaves a number's nearest integer in the lowest bits."""
_ERFC_SLOPE = 0.3275911
_ERFC = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""Abramowitz and Stegun, 7.1.26."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def absolute(x: Value) -> Value:
    return (x.bits() & 0x7FFFFFFF).from_bits()


def exp(x: Value) -> Value:
    """Results too small for a normal float32 are zero, and those too large are about 1e38."""
    bounded = x.at_least(_LOWEST_EXPONENT).at_most(88.0)
    shifted = bounded * math.log2(math.e) + _ROUNDER
    twos = shifted - _ROUNDER
    rest = bounded - twos * _LN2_HIGH - twos * (math.log(2) - _LN2_HIGH)
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    power_of_two = ((shifted.bits() + 127) << 23).from_bits()
    return (x < _LOWEST_EXPONENT).choose(0.0, series * power_of_two)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(x * -1.0))


def silu(x: Value) -> Value:
    return x / (1.0 + exp(x * -1.0))


def tanh(x: Value) -> Value:
    # Near zero, the quotient would lose its digits.
    near_zero = x * _polynomial(x * x, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return (absolute(x) < 0.25).choose(near_zero, 2.0 * sigmoid(2.0 * x) - 1.0)


def normal_cdf(x: Value) -> Value:
    t = 1.0 / (1.0 + absolute(x) * (_ERFC_SLOPE / math.sqrt(2)))
    tail = _polynomial(t, [each / 2 for each in _ERFC]) * exp(x * x * -0.5)
    return (x < 0.0).choose(tail, 1.0 - tail)
