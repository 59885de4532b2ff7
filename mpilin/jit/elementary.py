"""Vectorisable exp and log for kernels, accurate to a few ulps. Loops over the C library's do not vectorise."""

import math

import numpy as np

from mpilin.jit.compile import exact_inline, inline
from mpilin.jit.intrinsics import cast_to_bits, cast_to_float

_LN2 = math.log(2)
_LN2_HIGH = math.floor(_LN2 * 2**32) / 2**32  # truncated to 32 bits, so that its integer multiples are exact
_LN2_LOW = 1.9082149292705877e-10
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(23, 0, -2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_MANTISSA_BITS = 52


@inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate at `x` the polynomial with an even number of `coefficients`, highest degree first.

    Two independent Horner chains halve the latency.
    """
    odd = even = 0.0
    for index in range(0, len(coefficients), 2):
        odd = odd * (x * x) + coefficients[index]
        even = even * (x * x) + coefficients[index + 1]
    return odd * x + even


@exact_inline
def exp(x: float) -> float:
    """Return e**x, or 0 for `x` < -708 and infinity for `x` > 709."""
    exponent = np.floor(min(max(x, -708.0), 709.0) * (1 / _LN2) + 0.5)
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    result = _evaluate_polynomial(_EXP_SERIES, remainder) * cast_to_float((np.int64(exponent) + 1023) << _MANTISSA_BITS)
    return 0.0 if x < -708.0 else math.inf if x > 709.0 else result


@exact_inline
def _compute_log_near_one(ratio: float) -> float:
    """Return log((1 + ratio) / (1 - ratio)), for |ratio| < 0.172."""
    return ratio * _evaluate_polynomial(_ATANH_SERIES, ratio * ratio)


@exact_inline
def log(x: float) -> float:
    """Return the natural logarithm of a finite `x` >= 0. At 0 it returns about -709, so that x * log(x) is 0."""
    exponent = (cast_to_bits(x) - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = cast_to_float(cast_to_bits(x) - (exponent << _MANTISSA_BITS))
    return exponent * _LN2 + _compute_log_near_one((mantissa - 1) / (mantissa + 1))


@exact_inline
def log1p(x: float) -> float:
    """Return log(1 + x), for 0 <= `x` <= 1."""
    should_halve = x > 0.41
    return (_LN2 if should_halve else 0.0) + _compute_log_near_one(
        (x - 1 if should_halve else x) / (x + (3.0 if should_halve else 2.0))
    )
