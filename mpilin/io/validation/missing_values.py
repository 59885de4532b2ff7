"""Missing-value markers in vectors: empty text, NaN, or a reserved 64-bit integer."""

import numpy as np

from mpilin.io.validation.array_checks import cast_to_64_bits

# Integers use sentinels because a cast to float, for NaN, would lose the digits of large values.
_INTEGER_SENTINELS = {
    "i": np.iinfo(np.int64).min,
    "u": np.iinfo(np.uint64).max,
}


def mark_missing(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `values` marked as missing where `mask` is True, in a dtype that does not depend on `mask`."""
    values = cast_to_64_bits(values) if values.dtype.kind in "biu" else values.copy()
    values[mask] = "" if values.dtype.kind == "U" else _INTEGER_SENTINELS.get(values.dtype.kind, np.nan)
    return values


def is_missing(values: np.ndarray) -> np.ndarray:
    """Return the mask of the `values` that equal their dtype's missing-value marker."""
    if values.dtype.kind in _INTEGER_SENTINELS and values.itemsize == 8:
        return values == _INTEGER_SENTINELS[values.dtype.kind]
    return values == "" if values.dtype.kind == "U" else values != values


def fill_with_zero(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `values` with 0 (or "0" for text) where `mask` is True, without copying if `mask` is all False."""
    return np.where(mask, values.dtype.type(0), values) if mask.any() else values
