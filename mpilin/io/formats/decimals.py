"""Correctly rounded conversion of decimal text to float64, for use inside kernels.

Up to 19 digits form an integer mantissa. If it and the power of ten are both exact in float64, one multiplication or
division rounds correctly. Otherwise the mantissa is multiplied by the power's leading 64 bits, which brackets the true
product; if both ends of the bracket round to the same float, so does every value between them. The remaining cases,
about one long number in 500, are returned as `UNDECIDED` for the caller to convert.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import leading_zeros

from mpilin.jit.compile import exact_inline
from mpilin.jit.intrinsics import cast_to_float

PARSED = 0
UNDECIDED = 1
PARSE_FAILED = 2

_MAX_POWER = 280  # largest absolute decimal exponent handled; every result within it is a normal float
_EXACT_POWERS = np.array([float(10**power) for power in range(23)])
_POWER_SHIFTS = np.floor(np.arange(-_MAX_POWER, _MAX_POWER + 1) * np.log2(10)).astype(np.int64) - 63
_POWER_MANTISSAS = np.array(
    [
        int(Fraction(10) ** (index - _MAX_POWER) / Fraction(2) ** int(shift))
        for index, shift in enumerate(_POWER_SHIFTS)
    ],
    np.uint64,
)
_PLUS, _MINUS, _POINT, _ZERO, _E = b"+-.0e"


@exact_inline
def to_digit(byte: Any) -> Any:
    """Return the value of the ASCII digit `byte`, or more than 9 for any other character."""
    return uint64(byte) - uint64(_ZERO)


@exact_inline
def _multiply_high(left: Any, right: Any) -> Any:
    """Return the high 64 bits of the 128-bit product of `left` and `right`."""
    half_bits = uint64(32)
    low_mask = uint64(0xFFFFFFFF)
    first_cross_term = (left >> half_bits) * (right & low_mask) + (
        ((left & low_mask) * (right & low_mask)) >> half_bits
    )
    second_cross_term = (left & low_mask) * (right >> half_bits) + (first_cross_term & low_mask)
    return (
        (left >> half_bits) * (right >> half_bits) + (first_cross_term >> half_bits) + (second_cross_term >> half_bits)
    )


@exact_inline
def _scale_mantissa(mantissa: Any, power: int, is_truncated: bool) -> float:
    """Return `mantissa * 10**power`, or NaN if the rounding is undecided. `is_truncated` means digits were dropped."""
    if mantissa <= uint64(1 << 53) and -22 <= power <= 22:
        return (
            float(np.int64(mantissa)) / _EXACT_POWERS[-power]
            if power < 0
            else float(np.int64(mantissa)) * _EXACT_POWERS[power]
        )
    if mantissa == 0:
        return 0.0
    if not -_MAX_POWER <= power <= _MAX_POWER:
        return np.nan
    zero_count = uint64(leading_zeros(mantissa))
    lower_bound = _multiply_high(mantissa << zero_count, _POWER_MANTISSAS[power + _MAX_POWER])
    if float(lower_bound) != float(lower_bound + uint64(18 if is_truncated else 2)):
        return np.nan
    return float(lower_bound) * cast_to_float(
        (_POWER_SHIFTS[power + _MAX_POWER] + 64 - np.int64(zero_count) + 1023) << 52
    )


@exact_inline
def _parse_digits(text: np.ndarray, position: Any, mantissa: Any) -> tuple[Any, Any]:
    while to_digit(text[position]) <= uint64(9):
        mantissa = mantissa * uint64(10) + to_digit(text[position])
        position += uint64(1)
    return mantissa, position


@exact_inline
def _parse_leading_digits(text: np.ndarray, start: Any, stop: Any) -> tuple[Any, int]:
    """Return the first 19 significant digits of `text[start:stop]` as an integer, and the number of digits dropped."""
    mantissa = uint64(0)
    dropped_count = 0
    for position in range(start, stop):
        if text[position] != _POINT:
            if mantissa < uint64(10**18):
                mantissa = mantissa * uint64(10) + to_digit(text[position])
            else:
                dropped_count += 1
    return mantissa, dropped_count


@exact_inline
def read_decimal(text: np.ndarray, origin: Any) -> tuple[float, Any, int]:
    """Parse the number at `text[origin]`, and return `(value, end_position, status)`.

    `status` is `PARSED`, `UNDECIDED` or `PARSE_FAILED`. `text` must end with a line terminator.
    """
    one = uint64(1)
    is_negative = text[origin] == _MINUS
    start = origin + uint64(is_negative | (text[origin] == _PLUS))
    mantissa, position = _parse_digits(text, start, uint64(0))
    digit_count = np.int64(position - start)
    power = 0
    dropped_count = 0
    if text[position] == _POINT:
        fraction_start = position + one
        mantissa, position = _parse_digits(text, fraction_start, mantissa)
        power = -int(np.int64(position - fraction_start))
        digit_count -= power
    if digit_count > 19:
        mantissa, dropped_count = _parse_leading_digits(text, start, position)
    has_digits = digit_count > 0
    if has_digits and text[position] | 32 == _E:
        position += one
        sign = -1 if text[position] == _MINUS else 1
        position += uint64((sign < 0) | (text[position] == _PLUS))
        has_digits = to_digit(text[position]) <= uint64(9)
        exponent = 0
        while to_digit(text[position]) <= uint64(9):
            exponent = min(exponent * 10 + int(np.int64(to_digit(text[position]))), 1 << 40)
            position += one
        power += sign * exponent
    if not has_digits:
        return 0.0, position, PARSE_FAILED
    value = _scale_mantissa(mantissa, power + dropped_count, dropped_count > 0)
    return -value if is_negative else value, position, PARSED if value == value else UNDECIDED
